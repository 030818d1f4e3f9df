"""Building a run's parts from its config. Every function that takes the ranks is collective."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
import xxhash

from lorapipe.config import Config, ConfigSource
from lorapipe.core.batch import Position
from lorapipe.core.dtypes import name_of_dtype
from lorapipe.core.layout import Layout
from lorapipe.core.phases import phase
from lorapipe.core.pretrained import fetch_tokenizer_files, find_commit
from lorapipe.dataloader import (
    PLAN_VERSION,
    PipelineDataLoader,
    PreparedData,
    RowSet,
    load_tokenizer,
    prepare_data,
    print_summary,
)
from lorapipe.dataloader.prompts import PromptEncoder
from lorapipe.distributed.context import RankContext
from lorapipe.distributed.links import BEFORE_TRAINING, check_links
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine import LrSchedule, make_engine, start_device
from lorapipe.errors import UserError
from lorapipe.generation import Decoder, prove_decoding
from lorapipe.models import CausalLMPipe, ModelExport, check_model, open_model
from lorapipe.planner import Hardware, advise, make_loader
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
    find_resume,
)
from lorapipe.trainer.evaluator import Evaluator
from lorapipe.trainer.memory import MemoryWatch
from lorapipe.trainer.metrics import MetricsReducer
from lorapipe.trainer.policy import Preparer
from lorapipe.trainer.reference_cache import compute_reference, warn_if_rows_go_alone
from lorapipe.trainer.rollouts import Rollouts, check_columns, open_rewards, reward_columns
from lorapipe.trainer.run import Run
from lorapipe.trainer.samples import SampleWriter
from lorapipe.trainer.start_adapter import StartAdapter
from lorapipe.trainer.step import TrainStep

logger = logging.getLogger(__name__)


def pin_model(config: Config, ranks: Ranks, begun_with: str | None = None) -> tuple[Config, Any]:
    """The config pinned to one commit of a model that has passed its proof, and the tokenizer."""
    with phase("Checking the model"):
        # A Hub branch may move at any time, and every file on every rank must come from one commit.
        commit = ranks.run_on_rank0(lambda: begun_with or find_commit(config.model, config.model_revision))
        config = config.pinned_to(commit)
        ranks.run_on_rank0(lambda: check_model(config))
    with phase("Loading the tokenizer"), ranks.sync_errors():
        name = config.tokenizer or config.model
        fetch_tokenizer_files(name, config.revision if name == config.model else None)
        tokenizer = load_tokenizer(config)
    return config, tokenizer


def load_data(config: Config, ranks: Ranks, resume: Resume | None = None) -> tuple[Config, Any, PreparedData]:
    """The config pinned to one commit of its model, the tokenizer, and the tokenized rows."""
    logger.info("Checking %s, and preparing the data.", config.model)
    config, tokenizer = pin_model(config, ranks, resume.commit if resume else None)
    try:
        return config, tokenizer, prepare_data(config, tokenizer, ranks)
    except UserError as error:
        # An earlier lorapipe may have trained on rows that this one refuses.
        if resume and resume.checkpoint and not config.allow_changed_data:
            raise UserError(f"{error}\n{GO_ON_WITH_CHANGED_DATA}") from error
        raise


@contextmanager
def build_run(config: Config, source: ConfigSource, context: RankContext, *, quantiles: bool = True) -> Iterator[Run]:
    """The run as it is before its first step, even if it is to resume. It holds its folder until the block ends."""
    with open_rewards(config, context) as rewards, _building(config, source, context, rewards, quantiles) as run:
        yield run


@contextmanager
def _building(
    config: Config, source: ConfigSource, context: RankContext, rewards: RewardFunctions | None, quantiles: bool
) -> Iterator[Run]:
    ranks = context.ranks
    ranks.run_on_rank0(lambda: check_command(config.after_export))
    resume = find_resume(config, ranks)
    config, tokenizer, data = load_data(config, ranks, resume)
    if resume:
        resume = check_resume(resume, config, ranks, data_fingerprint=data.fingerprint, plan_version=PLAN_VERSION)
    start = resume.position if resume else Position()
    check_columns(rewards, data.sets, ranks)
    prompts = PromptEncoder(config, tokenizer, data.sets) if config.sampled_tokens else None

    with phase("Checking the devices and their kernels"):
        device = start_device()
        hardware = Hardware.of_ranks(config, device, ranks)
        check_links(context, device, BEFORE_TRAINING)
        model = _open_model(_as_begun(config, resume, hardware, ranks), tokenizer, data, device, hardware, ranks)
    with phase("Planning the stages and their memory"):
        advice = ranks.run_on_rank0(lambda: advise(model.config, model, data, hardware, len(tokenizer)))
    budget = None
    if sampling := SamplingLoad.of(config, data):
        budget = prove_decoding(model, ranks)
        budget.check(advice.layout, sampling.longest_row)
    loader, eval_loaders = make_loaders(config, model, data, advice.layout)
    if ranks.is_main:
        print_summary(data, loader)
    # Made before the weights load, since they fetch all that an export takes from the base model.
    exported_model = ModelExport(model, lambda: engine.weights(), ranks)
    exported_tokenizer = ExportedTokenizer(config, tokenizer, ranks)
    resolved = _describe(config, model, advice.layout)

    stage = hardware.stages_of_ranks(advice.layout.stages, config.use_column_major_topology)[ranks.rank]
    context.name_stage(stage)
    memory = MemoryWatch(config, stage, advice.forecasts, model.device, ranks)
    with memory.explaining():
        engine = make_engine(model, advice.layout, config, ranks, context.progress)
        steps, evals = loader.steps(start), eval_loaders.values()
        reference = compute_reference(config, model, engine, ranks, steps, evals, data.context)
        start_adapter = StartAdapter(engine, model.trainable_parameters()) if config.keeps_start_adapter else None

    warn_if_rows_go_alone(config, loader, data.context)
    total_steps = loader.total_steps(start)
    rollouts = samples = None
    if budget:
        decoder = Decoder(model, engine, budget, context)
        if prompts:
            rollouts = Rollouts(config, decoder, prompts, rewards, reward_columns(data.sets), total_steps, context)
        if data.sample_prompts:
            samples = SampleWriter(data.sample_prompts, decoder, tokenizer, config.seed, context.stop_requested)
    start_model = start_adapter.in_place if start_adapter else None
    preparer = Preparer(config, engine, ranks, data.context, reference, start_model, rollouts)
    reducer = MetricsReducer(engine, ranks, model.text_config.vocab_size, quantiles)
    lr_schedule = LrSchedule(config, total_steps, loader.steps_per_epoch)
    train_step = TrainStep(config, engine, ranks, lr_schedule, preparer, reducer)
    evaluator = Evaluator(config, engine, eval_loaders, preparer, reducer)
    evaluator.warn_if_costly(loader, total_steps)
    with Saver(
        config,
        ranks,
        source=source,
        state=start_adapter or engine,
        model=exported_model,
        tokenizer=exported_tokenizer,
        stop_token_ids=data.stop_token_ids,
        data_fingerprint=data.fingerprint,
        eval_rows_fingerprint=_eval_rows_fingerprint(data),
        plan_version=PLAN_VERSION,
        resume=resume,
        stop_requested=context.stop_requested,
        heartbeat=context.progress,
        resolved=resolved,
    ) as saver:
        reporter = Reporter(config, saver.folder, is_main=ranks.is_main, start_step=start.step, total_steps=total_steps)
        yield Run(config, context, loader, train_step, evaluator, saver, reporter, memory, samples)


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


def _as_begun(config: Config, resume: Resume | None, hardware: Hardware, ranks: Ranks) -> Config:
    """The model's config, with what an earlier lorapipe chose for this run where this one would choose otherwise."""
    if not resume or not resume.checkpoint:
        return config
    saved, kept = resume.checkpoint.progress, dict[str, Any]()
    chooses_dtype = not config.model_weight_dtype and not saved.settings.get("model_weight_dtype")
    if chooses_dtype and hardware.is_gpu and saved.resolved.get("model_weight_dtype") == "bfloat16":
        kept["model_weight_dtype"] = "bfloat16"
    # Under a token budget, padding decides which rows make up a step.
    if config.batch_size_tokens and config.sample_packing and saved.settings.get("sample_packing", True):
        is_recurrent = ranks.run_on_rank0(lambda: check_model(config)).features.recurrent
        kept["sample_packing"] = saved.resolved.get("packs_rows", not is_recurrent) or not is_recurrent
    return config.model_copy(update=kept)


def _open_model(
    config: Config, tokenizer: Any, data: PreparedData, device: torch.device, hardware: Hardware, ranks: Ranks
) -> CausalLMPipe:
    proof = ranks.run_on_rank0(lambda: check_model(config))  # All ranks must agree on what passes between them.
    with ranks.sync_errors():
        return open_model(
            config,
            device,
            tokenizer_size=len(tokenizer),
            longest_sequence=data.longest_sequence,
            special_tokens={token: tokenizer.convert_ids_to_tokens(token) for token in data.special_token_ids},
            label_tokens=_label_tokens(data),
            proof=proof,
            capabilities=hardware.capabilities,
        )


def _label_tokens(data: PreparedData) -> set[int]:
    """The stop tokens, and all that a few hundred rows from across the data train the model to write."""
    rows = (data.train[place] for place in range(0, len(data.train), max(1, len(data.train) // 256)))
    return {*data.stop_token_ids, *(token for row in rows for token in row.sequences[0].labels[1:].tolist())}


def describe_load(model: CausalLMPipe, layout: Layout) -> str:
    form = name_of_dtype(model.dtype) + ", quantized," * model.quantization.is_on
    layers = " + ".join(map(str, layout.stage_layers))
    unit = "chunk (DualPipeV)" if layout.schedule == "dualpipev" else "stage"
    replicas = f"{layout.replicas} replica{'s' * (layout.replicas > 1)}"
    return f"{model.config.model} in {form} on {model.device.type.upper()}: layers {layers} by {unit}, {replicas}"


def _describe(config: Config, model: CausalLMPipe, layout: Layout) -> dict[str, Any]:
    """Say what is about to be loaded, and return the same facts for the run folder."""
    trainable = sum(parameter.numel() for parameter in set(model.trainable.parameters.values()))
    logger.info("Loading %s; %s parameters train.", describe_load(model, layout), f"{trainable:,}")
    logger.info("Checked against the stock model, and in use: %s.", model.paths_in_use)
    if config.activation_checkpointing == "auto":
        logger.info("Recomputing %s of those layers.", " + ".join(map(str, layout.recomputed_layers)))
    return {
        **asdict(layout),
        "pipeline_stages": layout.stages,
        "model_revision": config.revision,
        "model_weight_dtype": name_of_dtype(model.dtype),
        "attention": model.attention_name,
        "packs_rows": model.packs_rows,
        "trainable_parameters": trainable,
    }
