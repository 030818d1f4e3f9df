"""`lorapipe eval`: the eval sets' metrics under the base model and under each adapter."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from lorapipe.config import Config
from lorapipe.dataloader import prepare_evals
from lorapipe.dataloader.prepare import longest_sequence
from lorapipe.dataloader.prompts import PromptEncoder
from lorapipe.distributed.context import RankContext
from lorapipe.errors import UserError
from lorapipe.generation import Decoder, prove_decoding
from lorapipe.inference.build import OpenModels, prepare_configs
from lorapipe.rewards.functions import RewardFunctions
from lorapipe.saver.tokenizer_files import load_tokenizer_in
from lorapipe.trainer.build import make_eval_loaders
from lorapipe.trainer.evaluator import Evaluator
from lorapipe.trainer.metrics import MetricsReducer
from lorapipe.trainer.policy import Preparer
from lorapipe.trainer.reference_cache import compute_reference
from lorapipe.trainer.rollouts import Rollouts, check_columns, open_rewards, reward_columns

logger = logging.getLogger(__name__)

Scores = dict[str, dict[str, dict[str, float]]]
"""By the model's name, the eval set's and the metric's."""


def score_adapters(config: Config, adapters: Mapping[str, Path | None], context: RankContext) -> Scores:
    """Collective. The adapters are by name, and None stands for the base model."""
    with open_rewards(config, context) as rewards:
        return _score(config, adapters, rewards, context)


def _score(
    config: Config, adapters: Mapping[str, Path | None], rewards: RewardFunctions | None, context: RankContext
) -> Scores:
    ranks = context.ranks
    # The reference is the model that the config's run starts from.
    start = Path(config.init_adapter) if config.init_adapter and config.objective.needs_reference else None
    folders = list(dict.fromkeys([start, *adapters.values()]))
    configs, tokenizer = prepare_configs(config, folders, context)
    if ranks.is_main:
        for name, folder in adapters.items():
            own = folder and load_tokenizer_in(folder)
            if own and own.chat_template and own.chat_template != tokenizer.chat_template:
                logger.warning("%s was trained with another chat template than the one that it is scored in.", name)
    evals = prepare_evals(configs[-1], tokenizer, ranks)
    if not evals:
        raise UserError("There is nothing to score. Give a dataset an eval_size, or add [[eval_datasets]].")

    sets, prompts = evals.values(), PromptEncoder(configs[-1], tokenizer, evals.values())
    check_columns(rewards, sets, ranks)

    longest = longest_sequence(config, sets, prompts.context)
    opened = OpenModels.of(configs, tokenizer, longest, context)
    budget = prove_decoding(opened.models[0], ranks) if config.sampled_tokens else None
    layout = opened.plan(budget, longest, max(map(len, sets)))
    engines, loaders = opened.load(layout), make_eval_loaders(config, opened.models[-1], evals, layout)
    reference = compute_reference(config, opened.models[0], engines[0], ranks, (), loaders.values(), prompts.context)
    start_model = (lambda: nullcontext(engines[0])) if config.keeps_start_adapter else None
    scores = {}
    for name, folder in adapters.items():
        model, engine = opened.models[folders.index(folder)], engines[folders.index(folder)]
        rollouts = None
        if budget:
            decoder = Decoder(model, engine, budget, context)
            rollouts = Rollouts(config, decoder, prompts, rewards, reward_columns(sets), 0, context)
        preparer = Preparer(config, engine, ranks, prompts.context, reference, start_model, rollouts)
        reducer = MetricsReducer(engine, ranks, model.text_config.vocab_size, quantiles=False)
        results, _ = Evaluator(model.config, engine, loaders, preparer, reducer).run()
        scores[name] = {eval_set: metrics.scalars for eval_set, metrics in results.items()}
    return scores
