"""From a config to its model, before any weight is loaded. Every function that takes the ranks is collective."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from lorapipe.config import Config
from lorapipe.config.variants import variants_of
from lorapipe.core.dtypes import name_of_dtype
from lorapipe.core.layout import Layout
from lorapipe.core.phases import phase
from lorapipe.core.pretrained import fetch_tokenizer_files, find_commit
from lorapipe.dataloader import PreparedData, load_tokenizer
from lorapipe.distributed.context import RankContext
from lorapipe.distributed.links import BEFORE_TRAINING, check_links
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine import start_device
from lorapipe.models import CausalLMPipe, check_model, open_models
from lorapipe.planner import Hardware
from lorapipe.saver import Resume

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


def open_variants(
    config: Config,
    names: Sequence[str],
    resumes: Iterable[Resume],
    tokenizer: Any,
    data: PreparedData,
    context: RankContext,
) -> tuple[Config, dict[str, CausalLMPipe], Hardware]:
    """The config as the model takes it, and a model for each of the named variants. They share their frozen weights."""
    ranks = context.ranks
    with phase("Checking the devices and their kernels"):
        device = start_device()
        hardware = Hardware.of_ranks(config, device, ranks)
        check_links(context, device, BEFORE_TRAINING)
        resume = next((resume for resume in resumes if resume.checkpoint), None)
        config = _as_begun(config, resume, hardware, ranks)
        proof = ranks.run_on_rank0(lambda: check_model(config))  # All ranks must agree on what passes between them.
        with ranks.sync_errors():
            models = open_models(
                [variant.config for variant in variants_of(config) if variant.name in names],
                device,
                tokenizer_size=len(tokenizer),
                longest_sequence=data.longest_sequence,
                special_tokens={token: tokenizer.convert_ids_to_tokens(token) for token in data.special_token_ids},
                label_tokens=_label_tokens(data),
                proof=proof,
                capabilities=hardware.capabilities,
            )
    return config, dict(zip(names, models, strict=True)), hardware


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


def announce_load(models: Sequence[CausalLMPipe], layout: Layout) -> None:
    model, trainable = models[0], sum(map(_trainable_count, models))
    variants = f" in {len(models)} variants" * (len(models) > 1)
    logger.info("Loading %s; %s parameters train%s.", describe_load(model, layout), f"{trainable:,}", variants)
    logger.info("Checked against the stock model, and in use: %s.", model.paths_in_use)
    if model.config.activation_checkpointing == "auto":
        logger.info("Recomputing %s of those layers.", " + ".join(map(str, layout.recomputed_layers)))


def resolved_choices(model: CausalLMPipe, layout: Layout) -> dict[str, Any]:
    """What the config left open, for the run folder."""
    return {
        **asdict(layout),
        "pipeline_stages": layout.stages,
        "model_revision": model.config.revision,
        "model_weight_dtype": name_of_dtype(model.dtype),
        "attention": model.attention_name,
        "packs_rows": model.packs_rows,
        "trainable_parameters": _trainable_count(model),
    }


def _trainable_count(model: CausalLMPipe) -> int:
    return sum(parameter.numel() for parameter in set(model.trainable.parameters.values()))
