"""Steps, as consecutive slices of each epoch's plan."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from itertools import pairwise

import numpy as np

from lorapipe.config import Config
from lorapipe.core.batch import MicroBatch, Position, Step
from lorapipe.core.seeds import derive_seed
from lorapipe.dataloader.batching.mixing import copy_numbers
from lorapipe.dataloader.batching.rows import RowSet
from lorapipe.dataloader.batching.sampler import BatchPlan, BatchSampler, Budget, Sharing

_BEGINNING = Position()


class PipelineDataLoader:
    """Every rank builds the same one. A step holds the micro-batches of all replicas."""

    def __init__(
        self,
        rows: RowSet,
        config: Config,
        *,
        micro_batches_per_step: int,
        packed: bool = True,
        share_prefixes: bool = False,
    ) -> None:
        self.rows = rows
        self.micro_batches_per_step = micro_batches_per_step
        self.budget = Budget(
            rows=config.micro_batch_size_per_gpu,
            tokens=config.batch_size_tokens,
            packed=packed,
            group_by_length=config.group_by_length,
            shares_prefixes=share_prefixes and packed,
        )
        sharing = _sharing(rows) if share_prefixes or config.share_prefixes else None
        self._sampler = BatchSampler(rows.lengths, self.budget, sharing)
        self._seed, self._max_steps = config.seed, config.max_steps
        # From its digits, since the float 1.1 is a little more than eleven tenths.
        self._epochs = Fraction(str(config.epochs or 1)) if config.epochs or not config.max_steps else None
        self._plans: dict[int | None, BatchPlan] = {}
        self._plan_sizes: dict[int, int] = {}

    @property
    def steps_per_epoch(self) -> int:
        return self._steps_in(self._plan_size(0))

    def total_steps(self, start: Position = _BEGINNING) -> int:
        """The number of the last step."""
        last = start.step
        if self._epochs is None:
            return max(last, self._max_steps or 0)
        for epoch in range(start.epoch, math.ceil(self._epochs)):
            if self._max_steps and last >= self._max_steps:
                break
            last += self._steps_in(max(self._trained_in(epoch) - (start.offset if epoch == start.epoch else 0), 0))
        return max(start.step, min(last, self._max_steps or last))

    def steps(self, start: Position = _BEGINNING) -> Iterator[Step]:
        position = start
        while not self._is_over(position):
            if position.offset >= len(plan := self._plan(position.epoch)):
                position = Position(position.step, position.epoch + 1)
            else:
                for step in self._slices(plan, position, self._is_over):
                    position = step.end
                    yield step

    def one_pass(self) -> Iterator[Step]:
        """Every row exactly once, in the same micro-batches each time."""
        return self._slices(self._plan(None), _BEGINNING, lambda position: position.epoch > 0)

    def all_micro_batches(self) -> list[MicroBatch]:
        """Those of `one_pass`."""
        return [micro_batch for stretch in self.one_pass() for micro_batch in stretch.micro_batches]

    def micro_batch_lengths(self) -> Iterator[list[int]]:
        """For each micro-batch of the first epoch, the tokens that each of its sequences computes."""
        plan = self._plan(0)
        present = self.rows.lengths[plan.order] > 0
        lengths = self._sampler.computed_lengths(plan)[present]
        bounds = np.append(0, np.cumsum(plan.sums(present.sum(axis=1))))
        return (lengths[start:end].tolist() for start, end in pairwise(bounds))

    def micro_batch_sums(self, values: np.ndarray) -> np.ndarray:
        """For each micro-batch of the first epoch, the sum of its rows' `values`."""
        return self._plan(0).sums(values[self._plan(0).order])

    def token_counts(self) -> tuple[int, int, int]:
        """Of the first epoch: the real tokens computed, the room that they had, and the micro-batches."""
        plan = self._plan(0)
        costs = self._sampler.costs(plan)
        room = np.maximum(costs, self.budget.tokens or 0)
        return int((costs if self.budget.packed else self.rows.lengths).sum()), int(room.sum()), len(plan)

    def _is_over(self, position: Position) -> bool:
        if position.step >= (self._max_steps or math.inf):
            return True
        is_in_last_epoch = self._epochs is not None and position.epoch + 1 > self._epochs
        return is_in_last_epoch and position.offset >= self._trained_in(position.epoch)

    def _trained_in(self, epoch: int) -> int:
        """Micro-batches. A fraction of an epoch ends with the step that reaches this number."""
        share = Fraction(1) if self._epochs is None else min(Fraction(1), self._epochs - epoch)
        return math.ceil(share * self._plan_size(epoch)) if share > 0 else 0

    def _slices(self, plan: BatchPlan, start: Position, is_over: Callable[[Position], bool]) -> Iterator[Step]:
        offsets = range(start.offset, len(plan), self.micro_batches_per_step)
        for number, offset in enumerate(offsets, start=start.step + 1):
            end = min(offset + self.micro_batches_per_step, len(plan))
            micro_batches = tuple(
                MicroBatch(tuple(self.rows[row] for row in plan[index].tolist()), (start.epoch, index))
                for index in range(offset, end)
            )
            position = Position(number, start.epoch, end) if end < len(plan) else Position(number, start.epoch + 1)
            yield Step(micro_batches, position, start.epoch + end / len(plan), is_last=is_over(position))
            if is_over(position):
                return

    def _plan_size(self, epoch: int) -> int:
        if self.budget.tokens is None:
            return -(-len(self.rows) // self.budget.rows)
        return self._plan_sizes.get(epoch) or len(self._plan(epoch))

    def _steps_in(self, micro_batches: int) -> int:
        return -(-micro_batches // self.micro_batches_per_step)

    def _plan(self, epoch: int | None) -> BatchPlan:
        """`None` is the unshuffled plan. Those of later epochs are not kept."""
        if epoch in self._plans:
            return self._plans[epoch]
        seed = None if epoch is None else derive_seed(self._seed, "plan", epoch)
        plan = self._sampler.plan(seed, largest_first=epoch == 0)
        if not epoch:
            self._plans[epoch] = plan
        if epoch is not None:
            self._plan_sizes[epoch] = len(plan)
        return plan


def _sharing(rows: RowSet) -> Sharing:
    """Each repeat of a dataset has groups of its own, so that a row is not drawn towards its own copies."""
    groups = rows.facts("group")
    copies = np.concatenate([copy_numbers(selection.rows) for selection in rows.selections])
    _, number, members = np.unique(groups + copies.astype(np.uint64), return_inverse=True, return_counts=True)
    shares = (groups > 0) & (members[number] > 1)
    prefixes = rows.facts("group_prefix").astype(np.int64)
    return Sharing(rows.facts("pair_prefix").astype(np.int64), np.where(shares, number + 1, 0), prefixes * shares)
