"""The changes that would make a run fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lorapipe.config import Config
from lorapipe.config.findings import listed, show
from lorapipe.planner.plan import Plan
from lorapipe.planner.planner import Planner
from lorapipe.planner.workload import BatchShape

Keys = dict[str, Any]
Ladder = list[Keys]
"""One kind of change, from its mildest form to its strongest."""

CHANGES_NUMBERS = ("optimizer.type", "load_in_4bit", "expert_lora_rank")
"""The other changes leave the training as it is, but for rounding and how rows fall into steps."""
MOST_REMEDIES = 4


@dataclass(frozen=True)
class Remedy:
    keys: Keys
    """Dotted, with None for a key to remove."""
    plan: Plan

    @property
    def changes_numbers(self) -> bool:
        return any(key in self.keys for key in CHANGES_NUMBERS)

    def __str__(self) -> str:
        return listed(
            [f"remove {key}" if value is None else f"{key} = {show(value)}" for key, value in self.keys.items()]
        )


def find_remedies(planner: Planner, plan: Plan) -> list[Remedy]:
    """Changes that each make the run fit, cheapest first. Each has been planned in full."""
    config = plan.costs.config

    def attempt(*changes: Keys) -> Remedy:
        keys: Keys = {}
        for change in changes:
            steps = change.get("gradient_accumulation_steps")
            if steps and (earlier := keys.get("gradient_accumulation_steps")):
                change = change | {"gradient_accumulation_steps": earlier * steps // config.gradient_accumulation_steps}
            keys |= change
        return Remedy(keys, planner.plan(config.with_keys(keys)))

    def mildest(ladder: Ladder, *others: Keys) -> Keys:
        return next((rung for rung in ladder[:-1] if attempt(*others, rung).plan.fits), ladder[-1])

    ladders = [ladder for ladder in _ladders(planner, plan) if ladder]
    remedies = [attempt(mildest(ladder)) for ladder in ladders if attempt(ladder[-1]).plan.fits]
    weak = [ladder for ladder in ladders if not attempt(ladder[-1]).plan.fits]
    # Those too weak alone are piled up, in order, until they fit; then each is taken back as far as it can be.
    for count in range(2, len(weak) + 1):
        chosen = [ladder[-1] for ladder in weak[:count]]
        if attempt(*chosen).plan.fits:
            for place in reversed(range(count)):
                chosen[place] = mildest([{}, *weak[place]], *chosen[:place], *chosen[place + 1 :])
            remedies.append(attempt(*chosen))
            break
    return sorted(remedies, key=lambda remedy: (remedy.changes_numbers, remedy.plan.epoch_seconds))[:MOST_REMEDIES]


def _ladders(planner: Planner, plan: Plan) -> Iterator[Ladder]:
    config, costs, is_gpu = plan.costs.config, plan.costs, planner.hardware.is_gpu
    yield _layout_ladder(plan)
    settings = {False: ["auto", "cpu"], "auto": ["cpu"], True: ["cpu"]}.get(config.activation_checkpointing, [])
    yield [{"activation_checkpointing": setting} for setting in settings if is_gpu or setting == "auto"]
    yield _batch_ladder(config, costs.workload.largest)
    is_plain_optimizer = config.optimizer.type in ("adamw", "adamw_kahan") and not config.zero_stage
    if is_plain_optimizer:
        # Sharding costs nothing, so it comes before eight bits; the two cannot be combined.
        yield [*[{"zero_stage": 1}] * (costs.replicas > 1), {"optimizer.type": "adamw8bit"}]
    if costs.dry.model.expert_adapter_size:
        rank = config.expert_lora_rank or config.lora_rank
        yield [{"expert_lora_rank": lower} for lower in sorted({rank // 4, 0}, reverse=True)]
    if not config.full_fine_tune and config.zero_stage < 3:
        yield [{"offload_mlp_to_cpu": True}] * (is_gpu and config.offload_mlp_to_cpu is not True)
        yield [{"load_in_4bit": True}] * (not costs.dry.model.quantization.is_on and not config.quantization.bnb)


def _layout_ladder(plan: Plan) -> Ladder:
    config, costs = plan.costs.config, plan.costs
    freed: Keys = {"stage_layers": None} if config.stage_layers else {}
    if config.pipeline_schedule == "dualpipev":
        freed["pipeline_schedule"] = "1f1b"
    ladder = [freed] * bool(freed)
    if config.pipeline_stages != "auto" and config.zero_stage < 2:
        ranks = costs.stages * costs.replicas
        for stages in range(costs.stages + 1, min(ranks, costs.dry.layer_count) + 1):
            if ranks % stages == 0:
                ladder.append(freed | {"pipeline_stages": stages} | _same_step(config, stages / costs.stages))
    return ladder


def _batch_ladder(config: Config, largest: BatchShape) -> Ladder:
    if budget := config.batch_size_tokens:
        factors = [
            factor for factor in (2, 4, 8, 16, 32) if largest.longest < min(largest.tokens, 2 * budget // factor)
        ]
        return [{"batch_size_tokens": budget // factor} | _same_step(config, factor) for factor in factors]
    rows = config.micro_batch_size_per_gpu
    factors = [factor for factor in range(2, rows + 1) if rows % factor == 0]
    return [{"micro_batch_size_per_gpu": rows // factor} | _same_step(config, factor) for factor in factors]


def _same_step(config: Config, factor: float) -> Keys:
    """Keeps a step's size when each replica's micro-batches must be so many times more."""
    if config.global_batch_size and not config.is_given("gradient_accumulation_steps"):
        return {}
    return {"gradient_accumulation_steps": round(config.gradient_accumulation_steps * factor)}
