"""Building the parts of a run, or of a sweep's runs. Every function that takes the ranks is collective."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import xxhash

from lorapipe.config import Config, ConfigSource
from lorapipe.config.variants import Variant, variants_of
from lorapipe.core.batch import Position
from lorapipe.core.layout import Layout
from lorapipe.core.phases import phase
from lorapipe.dataloader import PLAN_VERSION, PipelineDataLoader, PreparedData, RowSet, prepare_data, print_summary
from lorapipe.dataloader.prompts import PromptEncoder
from lorapipe.distributed.context import RankContext
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine import Engine, LrSchedule, make_engines
from lorapipe.errors import DivergedError, UserError
from lorapipe.generation import Decoder, prove_decoding
from lorapipe.models import CausalLMPipe, ModelExport
from lorapipe.models.decoding.budget import CacheBudget
from lorapipe.planner import advise, make_loader
from lorapipe.planner.workload import SamplingLoad
from lorapipe.reporting import Reporter
from lorapipe.rewards.functions import RewardFunctions
from lorapipe.saver import (
    GO_ON_WITH_CHANGED_DATA,
    ExportedTokenizer,
    Resume,
    Saver,
    check_command,
    check_resume,
    find_resumes,
    has_diverged,
    name_variant_folders,
)
from lorapipe.trainer.evaluator import Evaluator
from lorapipe.trainer.memory import MemoryWatch
from lorapipe.trainer.metrics import MetricsReducer
from lorapipe.trainer.model_setup import announce_load, open_variants, pin_model, resolved_choices
from lorapipe.trainer.policy import Preparer
from lorapipe.trainer.reference_cache import Reference, compute_reference, warn_if_rows_go_alone
from lorapipe.trainer.rollouts import Rollouts, check_columns, open_rewards, reward_columns
from lorapipe.trainer.run import Run
from lorapipe.trainer.samples import SampleWriter
from lorapipe.trainer.start_adapter import StartAdapter
from lorapipe.trainer.step import TrainStep
from lorapipe.trainer.sweep import ALL_DIVERGED

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """All that one start of `lorapipe train` trains."""

    runs: list[Run]
    memory: MemoryWatch
    sweep_folders: list[Path]
    """Of all variants, also of those that diverged in an earlier start and so have no run now."""


def load_data(config: Config, ranks: Ranks, resumes: Mapping[str, Resume]) -> tuple[Config, Any, PreparedData]:
    """The config pinned to one commit of its model, the tokenizer, and the tokenized rows."""
    logger.info("Checking %s, and preparing the data.", config.model)
    config, tokenizer = pin_model(config, ranks, next((resume.commit for resume in resumes.values()), None))
    try:
        return config, tokenizer, prepare_data(config, tokenizer, ranks)
    except UserError as error:
        # An earlier lorapipe may have trained on rows that this one refuses.
        if any(resume.checkpoint for resume in resumes.values()) and not config.allow_changed_data:
            raise UserError(f"{error}\n{GO_ON_WITH_CHANGED_DATA}") from error
        raise


@contextmanager
def build_job(config: Config, source: ConfigSource, context: RankContext, *, quantiles: bool = True) -> Iterator[Job]:
    """The runs hold their folders until the block ends. No checkpoint is loaded yet: `train` does that."""
    ranks = context.ranks
    with open_rewards(config, context) as rewards, ExitStack() as open_runs:
        ranks.run_on_rank0(lambda: check_command(config.after_export))
        found = find_resumes(config, ranks)
        config, tokenizer, data = load_data(config, ranks, found)
        variants = _variants_to_train(config, found, data, ranks)
        check = partial(check_resume, ranks=ranks, data_fingerprint=data.fingerprint, plan_version=PLAN_VERSION)
        resumes = {each.name: check(found[each.name], each.config) for each in variants if each.name in found}
        check_columns(rewards, data.sets, ranks)
        shared = _load(config, variants, resumes, tokenizer, data, rewards, context)
        folders = ranks.run_on_rank0(lambda: name_variant_folders(config, found.values())) if config.sweep else {}
        runs = [
            open_runs.enter_context(
                _build_run(shared, each, source, resumes.get(each.name), folders.get(each.name), quantiles)
            )
            for each in variants
        ]
        runs[0].evaluator.warn_if_costly(shared.loader, runs[0].saver.total_steps)
        yield Job(runs, shared.memory, list(folders.values()))


def _variants_to_train(
    config: Config, resumes: Mapping[str, Resume], data: PreparedData, ranks: Ranks
) -> list[Variant]:
    """A sweep leaves out those that would only diverge again."""
    variants = []
    for variant in variants_of(config):
        resume = resumes.get(variant.name) if config.sweep else None
        if resume and ranks.run_on_rank0(partial(has_diverged, resume, variant.config, data.fingerprint)):
            logger.info("%s has diverged, and stays out.", variant.name)
        else:
            variants.append(variant)
    if not variants:
        raise DivergedError(ALL_DIVERGED)
    return variants


@dataclass(frozen=True)
class _Shared:
    """What is made once for all variants. The dicts are by the variant's name."""

    context: RankContext
    tokenizer: Any
    exported_tokenizer: ExportedTokenizer
    data: PreparedData
    loader: PipelineDataLoader
    eval_loaders: dict[str, PipelineDataLoader]
    prompts: PromptEncoder | None
    rewards: RewardFunctions | None
    budget: CacheBudget | None
    reference: Reference | None
    memory: MemoryWatch
    models: dict[str, CausalLMPipe]
    engines: dict[str, Engine]
    exports: dict[str, ModelExport]


def _load(
    config: Config,
    variants: list[Variant],
    resumes: Mapping[str, Resume],
    tokenizer: Any,
    data: PreparedData,
    rewards: RewardFunctions | None,
    context: RankContext,
) -> _Shared:
    """Plan the layout, load the weights, and score the reference."""
    ranks, names = context.ranks, [variant.name for variant in variants]
    prompts = PromptEncoder(config, tokenizer, data.sets) if config.sampled_tokens else None
    model_config, models, hardware = open_variants(config, names, resumes.values(), tokenizer, data, context)
    model = models[names[0]]
    with phase("Planning the stages and their memory"):
        advice = ranks.run_on_rank0(lambda: advise(model_config, model, data, hardware, len(tokenizer)))
    layout, budget = advice.layout, None
    if sampling := SamplingLoad.of(config, data):
        budget = prove_decoding(model, ranks)
        budget.check(layout, sampling.longest_row)
    loader, eval_loaders = make_loaders(config, model, data, layout)
    if ranks.is_main:
        print_summary(data, loader)
    # Made before the weights load, since they fetch all that an export takes from the base model.
    exports = {
        name: ModelExport(models[name], partial(lambda own: engines[own].weights(), name), ranks) for name in names
    }
    exported_tokenizer = ExportedTokenizer(config, tokenizer, ranks)
    announce_load(list(models.values()), layout)

    stage = hardware.stages_of_ranks(layout.stages, config.use_column_major_topology)[ranks.rank]
    context.name_stage(stage)
    memory = MemoryWatch(config, stage, advice.forecasts, model.device, ranks)
    with memory.explaining():
        made = make_engines([(each, each.config) for each in models.values()], layout, ranks, context.progress)
        engines = dict(zip(names, made, strict=True))
        # New adapters add nothing at first, so any variant is the reference of all.
        starts = dict.fromkeys(resumes[name].position if name in resumes else Position() for name in names)
        steps = chain.from_iterable(map(loader.steps, starts))
        reference = compute_reference(config, model, made[0], ranks, steps, eval_loaders.values(), data.context)
    warn_if_rows_go_alone(config, loader, data.context)
    return _Shared(
        context,
        tokenizer,
        exported_tokenizer,
        data,
        loader,
        eval_loaders,
        prompts,
        rewards,
        budget,
        reference,
        memory,
        models,
        engines,
        exports,
    )


@contextmanager
def _build_run(
    shared: _Shared, variant: Variant, source: ConfigSource, resume: Resume | None, folder: Path | None, quantiles: bool
) -> Iterator[Run]:
    """Only a variant of a sweep is given its `folder`."""
    config, model, engine = variant.config, shared.models[variant.name], shared.engines[variant.name]
    context, ranks, data, loader = shared.context, shared.context.ranks, shared.data, shared.loader
    start = resume.position if resume else Position()
    total_steps = loader.total_steps(start)
    with shared.memory.explaining():
        start_adapter = StartAdapter(engine, model.trainable_parameters()) if config.keeps_start_adapter else None
    rollouts = samples = None
    if shared.budget:
        decoder = Decoder(model, engine, shared.budget, context)
        if shared.prompts:
            columns = reward_columns(data.sets)
            rollouts = Rollouts(config, decoder, shared.prompts, shared.rewards, columns, total_steps, context)
        if data.sample_prompts:
            samples = SampleWriter(data.sample_prompts, decoder, shared.tokenizer, config.seed, context.stop_requested)
    start_model = start_adapter.in_place if start_adapter else None
    preparer = Preparer(config, engine, ranks, data.context, shared.reference, start_model, rollouts)
    reducer = MetricsReducer(engine, ranks, model.text_config.vocab_size, quantiles)
    lr_schedule = LrSchedule(config, total_steps, loader.steps_per_epoch)
    train_step = TrainStep(config, engine, ranks, lr_schedule, preparer, reducer, variant.label)
    evaluator = Evaluator(config, engine, shared.eval_loaders, preparer, reducer)
    with Saver(
        config,
        ranks,
        source=source,
        variant=variant,
        variant_folder=folder,
        state=start_adapter or engine,
        model=shared.exports[variant.name],
        tokenizer=shared.exported_tokenizer,
        stop_token_ids=data.stop_token_ids,
        data_fingerprint=data.fingerprint,
        eval_rows_fingerprint=_eval_rows_fingerprint(data),
        plan_version=PLAN_VERSION,
        resume=resume,
        total_steps=total_steps,
        stop_requested=context.stop_requested,
        heartbeat=context.progress,
        resolved=resolved_choices(model, engine.layout),
    ) as saver:
        reporter = Reporter(
            config,
            saver.folder,
            is_main=ranks.is_main,
            start_step=start.step,
            total_steps=total_steps,
            label=variant.label,
        )
        yield Run(config, loader, train_step, evaluator, saver, reporter, samples)


def make_loaders(
    config: Config, model: CausalLMPipe, data: PreparedData, layout: Layout
) -> tuple[PipelineDataLoader, dict[str, PipelineDataLoader]]:
    """The training loader, and each eval set's."""
    loader = make_loader(config, model, data.train, config.micro_batches_per_step(layout.replicas))
    return loader, make_eval_loaders(config, model, data.evals, layout)


def make_eval_loaders(
    config: Config, model: CausalLMPipe, evals: Mapping[str, RowSet], layout: Layout
) -> dict[str, PipelineDataLoader]:
    # Without a backward pass nothing piles up, so a long stretch costs no memory and keeps all stages busy.
    stretch = (config.eval_gradient_accumulation_steps or 16 * layout.stages) * layout.replicas
    return {name: make_loader(config, model, rows, stretch) for name, rows in evals.items()}


def _eval_rows_fingerprint(data: PreparedData) -> str:
    return xxhash.xxh3_128_hexdigest(b"/".join(rows.facts("digest").tobytes() for rows in data.evals.values()))
