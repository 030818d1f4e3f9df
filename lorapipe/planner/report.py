"""A plan for people, as a table with bars, and for programs, as JSON."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from lorapipe.config.variants import MOST_VARIANTS
from lorapipe.core.dtypes import name_of_dtype
from lorapipe.planner.hardware import GIB
from lorapipe.planner.longest import longest_sequence
from lorapipe.planner.plan import Plan
from lorapipe.planner.planner import Planner
from lorapipe.planner.remedies import Remedy, find_remedies
from lorapipe.planner.stage_costs import Memory, StageLoad

BAR_WIDTH = 50
PARTS = dict(
    zip(
        (field.name for field in fields(Memory)),
        zip("WAGOaxHC", ("blue", "green", "yellow", "magenta", "cyan", "bright_black", "red", "white"), strict=True),
        strict=True,
    )
)
"""Each part of the memory, with its letter and colour in the bars."""


@dataclass(frozen=True)
class Report:
    plan: Plan
    longest_sequence: int
    remedies: list[Remedy]
    variants_that_fit: int | None
    """Of a sweep."""

    @classmethod
    def of(cls, planner: Planner, plan: Plan) -> "Report":
        remedies = [] if plan.fits else find_remedies(planner, plan)
        return cls(plan, longest_sequence(planner, plan), remedies, _variants_that_fit(planner, plan))

    def to_json(self) -> dict[str, Any]:
        plan, costs = self.plan, self.plan.costs
        return {
            "fits": plan.fits,
            "stages": [self._stage_json(stage, load) for stage, load in enumerate(plan.loads)],
            "replicas": costs.replicas,
            "schedule": costs.schedule,
            "chunk_layers": plan.split,
            "micro_batches": costs.micro_batches,
            "variants": len(costs.variants),
            "variants_that_fit": self.variants_that_fit,
            "largest_micro_batch": asdict(costs.workload.largest),
            "host_gib": plan.host_bytes / GIB,
            "idle_share": _mean_idle_share(plan),
            "longest_sequence": self.longest_sequence,
            "step_seconds": plan.step_seconds,
            "epoch_seconds": plan.epoch_seconds,
            "assumed_speeds": asdict(costs.dry.speeds),
            "remedies": [
                {
                    "set": remedy.keys,
                    "epoch_seconds": remedy.plan.epoch_seconds,
                    "changes_numbers": remedy.changes_numbers,
                }
                for remedy in self.remedies
            ],
        }

    def _stage_json(self, stage: int, load: StageLoad) -> dict[str, Any]:
        plan = self.plan
        return {
            "layers": sum(plan.split[chunk] for chunk in plan.layout.chunks_of(stage)),
            "recomputed_layers": sum(load.recomputed),
            "micro_batches_in_flight": load.in_flight,
            "peak_gib": load.memory.total / GIB,
            **{f"{part}_gib": size / GIB for part, size in asdict(load.memory).items()},
            "card_gib": plan.costs.devices[stage].memory / GIB,
            "headroom_gib": (load.room - load.memory.total) / GIB,
            "host_gib": load.host / GIB,
            "idle_share": plan.simulation.idle_shares[stage],
        }

    def __rich__(self) -> RenderableType:
        bars = [_bar(stage, load) for stage, load in enumerate(self.plan.loads)]
        lines = [*self._facts(), "", *self.verdict()]
        return Group(Text(self._title()), self._table(), *bars, Text(), Text("\n".join(lines)))

    def _title(self) -> str:
        costs, largest = self.plan.costs, self.plan.costs.workload.largest
        dtype = name_of_dtype(costs.dry.model.dtype)
        variants = f" for each of {len(costs.variants)} variants" * (len(costs.variants) > 1)
        return (
            f"{costs.config.model} in {dtype}{', quantized' * costs.dry.model.quantization.is_on}: "
            f"{_count(costs.stages, 'stage')} x {_count(costs.replicas, 'replica')} on "
            f"{'GPUs' if costs.devices[0].is_gpu else 'the CPU'}, {costs.schedule}.\nEach replica runs "
            f"{_count(costs.micro_batches, 'micro-batch', 'es')} a step{variants}, of up to {largest.tokens:,} tokens."
        )

    def _table(self) -> Table:
        plan, loads = self.plan, self.plan.loads
        unit, scale = _unit(max(load.memory.total for load in loads))
        table = Table(f"predicted, {unit}", box=box.SIMPLE_HEAD)
        for stage in range(len(loads)):
            table.add_column(f"stage {stage}", justify="right")

        def add_sizes(label: str | Text, sizes: list[float], **options: Any) -> None:
            table.add_row(label, *(f"{size / scale:,.2f}" for size in sizes), **options)

        chunks = [plan.layout.chunks_of(stage) for stage in range(len(loads))]
        table.add_row("layers", *("+".join(str(plan.split[chunk]) for chunk in own) for own in chunks))
        table.add_row("recomputed", *("+".join(map(str, load.recomputed)) for load in loads))
        table.add_row("in flight", *(str(load.in_flight) for load in loads), end_section=True)
        for part, (letter, colour) in PARTS.items():
            if part != "cache" or plan.costs.workload.sampling:
                add_sizes(Text.assemble((letter, colour), f" {part}"), [getattr(load.memory, part) for load in loads])
        add_sizes("peak", [load.memory.total for load in loads], style="bold", end_section=True)
        if any(device.used_by_others for device in plan.costs.devices):
            add_sizes("other programs", [device.used_by_others for device in plan.costs.devices])
        add_sizes("memory", [device.memory for device in plan.costs.devices])
        add_sizes("reserved", [device.memory - device.room for device in plan.costs.devices])
        add_sizes("headroom", [load.room - load.memory.total for load in loads], style="bold")
        table.add_row("idle", *(f"{share:.0%}" for share in plan.simulation.idle_shares))
        return table

    def _facts(self) -> Iterator[str]:
        plan, speeds = self.plan, self.plan.costs.dry.speeds
        if plan.costs.devices[0].is_gpu:
            yield f"Host memory: {show_bytes(plan.host_bytes)} of tensors, over all ranks."
        yield from self._expert_adapters()
        yield f"Idle share of the pipeline: {_mean_idle_share(plan):.0%}, simulated."
        context = getattr(plan.costs.dry.model.text_config, "max_position_embeddings", None)
        is_context = ", the model's whole context" * (self.longest_sequence == context)
        longest = f"{self.longest_sequence:,} tokens{is_context}" if self.longest_sequence else "none"
        yield f"Longest sequence that fits: {longest}."
        yield (
            f"Time, estimated: {_duration(plan.step_seconds)} a step, {_duration(plan.epoch_seconds)} for an epoch of "
            f"{_count(plan.steps_per_epoch, 'step')}, without eval and saving.\n  It assumes that each rank does "
            f"{speeds.operations / 1e12:g} TFLOP/s, reads its memory at {speeds.memory / 1e9:g} GB/s and sends "
            f"{speeds.link / 1e9:g} GB/s."
        )

    def _expert_adapters(self) -> Iterator[str]:
        model = self.plan.costs.dry.model
        if model.config.expert_lora_rank is None and (count := model.expert_adapter_size):
            yield (
                f"The experts' adapters have {count:,} parameters. Set expert_lora_rank to make them smaller, or to 0 "
                "to leave the experts without."
            )

    def verdict(self) -> Iterator[str]:
        plan, longest = self.plan, self.longest_sequence
        if plan.fits:
            yield "The run fits."
            yield from self._room_for_variants()
            return
        yield shortfall(plan)
        yield from self._room_for_variants()
        options = [
            f"{remedy} ({remedy.plan.epoch_seconds / plan.epoch_seconds:.2f}x the time"
            f"{'; changes the numerics' * remedy.changes_numbers})"
            for remedy in self.remedies
        ]
        if 0 < longest < plan.costs.workload.largest.longest:
            budget = f" and batch_size_tokens = {longest}" * ((plan.costs.config.batch_size_tokens or 0) > longest)
            options.append(f"sequence_len = {longest} on each dataset{budget} (cuts longer rows)")
        if options:
            yield "Any one of these lines makes it fit, cheapest first:"
        elif not self.variants_that_fit:
            yield "It needs more GPUs, or larger."
        yield from (f"  {option}" for option in options)

    def _room_for_variants(self) -> Iterator[str]:
        room, count = self.variants_that_fit, len(self.plan.costs.variants)
        if room is not None and room < count:
            yield f"There is room for {room or 'none'} of the sweep's {_count(count, 'variant')} at a time."
        elif room is not None:
            limit = ", the most that a sweep may have" * (room == MOST_VARIANTS)
            yield f"There is room for {_count(room, 'variant')}{limit}, if any more are like the largest of these."


def _variants_that_fit(planner: Planner, plan: Plan) -> int | None:
    config, count = plan.costs.config, len(plan.costs.variants)
    if not config.sweep:
        return None
    low, high = (count, MOST_VARIANTS) if plan.fits else (0, count - 1)
    return bisect_left(range(high), True, low, key=lambda fewer: not planner.plan(config, fewer + 1).fits)


def shortfall(plan: Plan) -> str:
    stage, load = max(enumerate(plan.loads), key=lambda item: item[1].fullness)
    device = plan.costs.devices[stage]
    others = f" Other programs hold another {show_bytes(device.used_by_others)} of that GPU."
    return (
        f"The run does not fit: stage {stage} is predicted to need {show_bytes(load.memory.total)}, and its "
        f"{show_bytes(device.memory)} leave room for {show_bytes(load.room)}.{others * bool(device.used_by_others)}"
    )


def show_bytes(size: float) -> str:
    unit, scale = _unit(size)
    return f"{size / scale:,.2f} {unit}"


def _unit(size: float) -> tuple[str, int]:
    return ("GiB", GIB) if size >= GIB else ("MiB", 2**20)


def _bar(stage: int, load: StageLoad) -> Text:
    """Its full width is the room on the GPU."""
    bar, filled, total = Text(), 0, 0.0
    for part, (letter, colour) in PARTS.items():
        total += getattr(load.memory, part)
        end = round(BAR_WIDTH * total / max(load.room, load.memory.total))
        bar.append(letter * (end - filled), style=f"reverse {colour}")
        filled = end
    return Text.assemble(f"  stage {stage} |", bar, "." * (BAR_WIDTH - filled), f"| {load.fullness:4.0%}")


def _mean_idle_share(plan: Plan) -> float:
    return sum(plan.simulation.idle_shares) / plan.costs.stages


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{plural * (number != 1)}"


def _duration(seconds: float) -> str:
    for unit, length in ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s"
