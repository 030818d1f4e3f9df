"""Opening and loading one model under several adapters. All here is collective."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lorapipe.config import Config
from lorapipe.core.layout import Layout
from lorapipe.core.phases import phase
from lorapipe.core.prompt import Prompt
from lorapipe.distributed.context import RankContext
from lorapipe.distributed.links import BEFORE_TRAINING, check_links
from lorapipe.engine import InferenceEngine, start_device
from lorapipe.errors import UserError
from lorapipe.generation import Decoder, prove_decoding
from lorapipe.inference.adapters import check_base, configs_for
from lorapipe.models import CausalLMPipe, check_model, open_models
from lorapipe.models.decoding.budget import CacheBudget
from lorapipe.planner import Hardware
from lorapipe.planner.inference import plan_inference
from lorapipe.trainer.model_setup import describe_load, pin_model

logger = logging.getLogger(__name__)


def prepare_configs(config: Config, adapters: Sequence[Path | None], context: RankContext) -> tuple[list[Config], Any]:
    """A config for each adapter, where None stands for the base model; and the tokenizer."""
    logger.info("Checking %s.", config.model)
    for adapter in filter(None, adapters):
        context.ranks.run_on_rank0(partial(check_base, config, adapter))
    config, tokenizer = pin_model(config, context.ranks)
    with context.ranks.sync_errors():
        return configs_for(config, adapters, tokenizer), tokenizer


@dataclass(frozen=True)
class OpenModels:
    """One for each config. No weight is loaded yet, and the frozen ones will be loaded once for all."""

    models: list[CausalLMPipe]
    hardware: Hardware
    context: RankContext

    @classmethod
    def of(cls, configs: Sequence[Config], tokenizer: Any, longest_sequence: int, context: RankContext) -> "OpenModels":
        ranks = context.ranks
        with phase("Checking the devices and their kernels"):
            device = start_device()
            hardware = Hardware.of_ranks(configs[0], device, ranks)
            check_links(context, device, BEFORE_TRAINING)
            proof = ranks.run_on_rank0(lambda: check_model(configs[0]))
            with ranks.sync_errors():
                try:
                    models = open_models(
                        configs,
                        device,
                        tokenizer_size=len(tokenizer),
                        longest_sequence=longest_sequence,
                        proof=proof,
                        capabilities=hardware.capabilities,
                    )
                except UserError as error:
                    raise UserError(str(error).removeprefix("init_adapter: ")) from error
        return cls(models, hardware, context)

    def plan(self, budget: CacheBudget | None, tokens: int, rows: int) -> Layout:
        """With a budget, the models are to write so many rows of up to so many tokens."""
        return self.context.ranks.run_on_rank0(lambda: plan_inference(self.models, self.hardware, budget, tokens, rows))

    def load(self, layout: Layout) -> list[InferenceEngine]:
        model, context = self.models[0], self.context
        logger.info("Loading %s.", describe_load(model, layout))
        stages = self.hardware.stages_of_ranks(layout.stages, model.config.use_column_major_topology)
        context.name_stage(stages[context.ranks.rank])
        return [InferenceEngine(model, layout, stages, context.ranks, context.progress) for model in self.models]


def load_decoders(
    configs: Sequence[Config], tokenizer: Any, prompts: Sequence[Prompt], context: RankContext
) -> list[Decoder]:
    """With room for these prompts."""
    tokens = max(prompt.total_tokens for prompt in prompts)
    opened = OpenModels.of(configs, tokenizer, tokens, context)
    budget = prove_decoding(opened.models[0], context.ranks)
    layout = opened.plan(budget, tokens, len(prompts))
    pairs = zip(opened.models, opened.load(layout), strict=True)
    return [Decoder(model, engine, budget, context) for model, engine in pairs]
