"""Choosing among the layouts that a config leaves open."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, repeat

from lorapipe.config import Config
from lorapipe.config.variants import variants_of
from lorapipe.core.layout import Schedule
from lorapipe.dataloader import PipelineDataLoader, PreparedData, RowSet
from lorapipe.errors import LorapipeError, first_line
from lorapipe.models import CausalLMPipe
from lorapipe.models.fast_paths import FastPaths
from lorapipe.planner.dry_model import DryModel
from lorapipe.planner.hardware import Hardware
from lorapipe.planner.partition import too_many_stages
from lorapipe.planner.plan import Plan, best_plan
from lorapipe.planner.stage_costs import OptimizerCosts, StageCosts, VariantCosts
from lorapipe.planner.workload import SamplingLoad, Workload

CLEARLY_FASTER = 0.97
"""DualPipeV is taken where its step is under this share of 1F1B's."""
COMFORTABLY_FULL = 0.9
"""It holds more activations, and its few percent are not worth the last of a GPU's room."""
SHORTEST_CHUNK_SECONDS = 0.02
"""Below this, DualPipeV's second round of messages costs more than the simulation knows of."""


class TracingError(LorapipeError):
    """The model does something that cannot be done without its weights, such as branching on a value."""


@contextmanager
def tracing_errors() -> Iterator[None]:
    """A layer can fail in any way on the meta device, and still train."""
    try:
        yield
    except LorapipeError:
        raise
    except Exception as error:
        cause = first_line(error)
        raise TracingError(f"The planner cannot trace this model: {type(error).__name__}: {cause}") from error


def make_loader(config: Config, model: CausalLMPipe, rows: RowSet, micro_batches_per_step: int) -> PipelineDataLoader:
    return PipelineDataLoader(
        rows,
        config,
        micro_batches_per_step=micro_batches_per_step,
        packed=model.packs_rows,
        share_prefixes=model.shares_prefixes,
    )


class Planner:
    """Plans a run, and other ways to lay it out, batch it or store it."""

    def __init__(
        self, data: PreparedData, hardware: Hardware, tokenizer_size: int = 0, fast_paths: FastPaths | None = None
    ) -> None:
        self._fast_paths = fast_paths
        self.hardware, self._data, self._tokenizer_size = hardware, data, tokenizer_size
        self._dry_models: dict[Hashable, DryModel] = {}
        self._workloads: dict[Hashable, Workload] = {}
        self._optimizers: dict[Hashable, OptimizerCosts] = {}

    def plan(self, config: Config, variant_count: int | None = None) -> Plan:
        """The fastest plan that fits, or else the one that comes nearest.

        A sweep may be planned for another `variant_count`: fewer are its largest, and more are like its largest.
        """
        plans = []
        for stages, schedule in self._arrangements(config):
            costs = self.costs(config, stages, schedule, variant_count=variant_count)
            is_wanted = schedule == "1f1b" or config.pipeline_schedule == "dualpipev" or _suits_dualpipev(costs)
            if is_wanted and (plan := best_plan(costs)):
                plans.append(plan)
        if not plans:
            raise too_many_stages(config, costs.dry.layer_count)
        fitting = [plan for plan in plans if plan.fits]
        if len(fitting) < 2:
            return min(plans, key=lambda plan: plan.fullness)
        return min(fitting, key=_preference)

    def costs(
        self,
        config: Config,
        stages: int,
        schedule: Schedule,
        workload: Workload | None = None,
        dry: DryModel | None = None,
        variant_count: int | None = None,
    ) -> StageCosts:
        """`workload` replaces the data's, and `dry` the config's model."""
        largest, *others = sorted((self._variant(each.config) for each in variants_of(config)), key=_size, reverse=True)
        largest = largest._replace(dry=dry or largest.dry)
        variants = list(islice(chain([largest], others, repeat(largest)), variant_count or 1 + len(others)))
        workload = workload or self._workload(config, largest.dry)
        return StageCosts(config, variants, workload, self.hardware, stages, schedule)

    def _variant(self, config: Config) -> VariantCosts:
        dry = self._dry_model(config)
        if (key := (config.optimizer.type, config.optimizer.kahan_sum)) not in self._optimizers:
            self._optimizers[key] = OptimizerCosts.of(config, dry.trained_dtype)
        return VariantCosts(config, dry, self._optimizers[key])

    def _arrangements(self, config: Config) -> Iterator[tuple[int, Schedule]]:
        ranks, asked = len(self.hardware.devices), config.pipeline_schedule
        counts = [count for count in range(1, ranks + 1) if ranks % count == 0]
        for stages in counts if config.pipeline_stages == "auto" else [config.pipeline_stages]:
            can_fold = stages > 1 and not config.stage_layers
            if asked != "dualpipev" or not can_fold:
                yield stages, "1f1b"
            if asked != "1f1b" and can_fold:
                yield stages, "dualpipev"

    def _dry_model(self, config: Config) -> DryModel:
        key = (
            config.load_in_4bit,
            config.quantization.model_dump_json(),
            str(config.offload_mlp_to_cpu),
            config.lora_rank,
            config.expert_lora_rank,
            config.lora_dropout > 0,
        )
        if key not in self._dry_models:
            self._dry_models[key] = DryModel(
                config, self.hardware, self._tokenizer_size, self._data.longest_sequence, self._fast_paths
            )
        return self._dry_models[key]

    def _workload(self, config: Config, dry: DryModel) -> Workload:
        key, data = (config.micro_batch_size_per_gpu, config.batch_size_tokens), self._data
        if key not in self._workloads:
            train, *evals = (make_loader(config, dry.model, rows, 1) for rows in (data.train, *data.evals.values()))
            self._workloads[key] = Workload.of(config, train, evals, SamplingLoad.of(config, data))
        return self._workloads[key]


def _size(variant: VariantCosts) -> tuple[float, ...]:
    config, dry, optimizer = variant
    trained = sum(dry.weights[kind].trained for kind in dry.kinds)
    return trained, config.lora_dropout, optimizer.state + optimizer.scratch_for_all


def _preference(plan: Plan) -> tuple[bool, float]:
    config = plan.costs.config
    if plan.costs.schedule == "1f1b" or config.pipeline_schedule == "dualpipev":
        return False, plan.step_seconds
    # 'auto' recomputation fills the GPUs under either schedule.
    is_tight = plan.fullness > COMFORTABLY_FULL and config.activation_checkpointing != "auto"
    return is_tight, plan.step_seconds / CLEARLY_FASTER


def _suits_dualpipev(costs: StageCosts) -> bool:
    if min(costs.micro_batches, costs.dry.layer_count) < costs.chunk_count:
        return False
    return sum(costs.seconds(costs.dry.kinds, 0)) >= SHORTEST_CHUNK_SECONDS * costs.chunk_count
