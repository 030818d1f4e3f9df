"""What the trainer drives, whichever of DeepSpeed's engines is underneath."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

from lorapipe.core.batch import MicroBatch
from lorapipe.core.layout import Layout, assign_micro_batches, slots_for
from lorapipe.core.phases import phase
from lorapipe.core.stages import LossFunction, StagedModel
from lorapipe.core.state import ParameterState
from lorapipe.core.token_batch import TokenBatch
from lorapipe.engine.optim.loss_scale import LossScale
from lorapipe.engine.usage import BusyClock


def start_device() -> torch.device:
    """This rank's device. On a GPU it starts CUDA, after which the process must not fork."""
    accelerator, local_rank = get_accelerator(), int(os.environ["LOCAL_RANK"])
    accelerator.set_device(local_rank)
    return torch.device(accelerator.device_name(local_rank))


class Work(NamedTuple):
    """The arguments of `Engine.train`."""

    micro_batches: Sequence[MicroBatch]
    loss: LossFunction
    lr: float


@dataclass(frozen=True)
class Update:
    grad_norm: float | None
    """Of the whole model, before clipping. None when a loss or a gradient was not finite, and nothing was changed."""
    is_finding_scale: bool = False
    """The step was skipped only because float16's loss scale was too high."""


@contextmanager
def loading_layers(
    model: StagedModel, layout: Layout
) -> Iterator[tuple[Callable[[int], nn.Module], dict[int, nn.Module]]]:
    """Yields what loads a pipeline layer, and those that it has loaded. Rank 0 shows its stage, which is the first."""
    layers: dict[int, nn.Module] = {}
    count = sum(layout.stage_layers[chunk] for chunk in layout.chunks_of(0))
    with phase("Loading the weights", count, "layers" + " of stage 0" * (layout.stages > 1)) as advance:

        def load_layer(index: int) -> nn.Module:
            layers[index] = model.build_layer(index)
            advance(0 < index < layout.pipeline_layers - 1)
            return layers[index]

        yield load_layer, layers


class ForwardEngine(ABC):
    """This rank's part of a model that can be run. Every method is collective."""

    module: nn.Module
    """This rank's layers."""
    layers: dict[int, nn.Module]
    """The same, by their places in the pipeline."""
    stage: int
    replica: int
    replica_group: dist.ProcessGroup | None
    """The ranks that hold this stage."""

    def __init__(self, model: StagedModel, layout: Layout, on_progress: Callable[[], None]) -> None:
        self._model, self.layout, self.device = model, layout, model.device
        self.clock = BusyClock(model.device)
        self.computed_tokens = 0
        """Of this replica's latest pass: with padding, and with a shared prefix once."""
        self._on_progress = on_progress

    @abstractmethod
    def infer(self, micro_batches: Sequence[MicroBatch], loss: LossFunction) -> None:
        """Forward passes only, without dropout."""

    @property
    def has_head(self) -> bool:
        return self.stage == self.layout.head_stage

    def _begin_pass(self, micro_batches: Sequence[MicroBatch]) -> list[tuple[MicroBatch, TokenBatch]]:
        """This replica's share with its tensors, filled up so that all replicas make the same calls."""
        self.clock.reset()
        count, replicas = len(micro_batches), self.layout.replicas
        slots = slots_for(-(-count // replicas), self.layout.stages, self.layout.schedule) * replicas
        # A filler has the others' settings, so that all ranks use the same adapter and take the same statistics.
        filled = [*micro_batches, *[replace(micro_batches[0], rows=(), place=(0, 0))] * (slots - count)]
        own = assign_micro_batches([micro_batch.tokens for micro_batch in filled], replicas)[self.replica]
        batches = [(filled[index], self._model.collate(filled[index])) for index in own]
        self.computed_tokens = sum(batch.input_ids.numel() for micro_batch, batch in batches if micro_batch.rows)
        return batches

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self.clock.running():
            yield
        self._on_progress()


class Engine(ForwardEngine):
    """It also trains, and is the saver's `TrainingState`."""

    def __init__(self, model: StagedModel, layout: Layout, on_progress: Callable[[], None]) -> None:
        super().__init__(model, layout, on_progress)
        self.loss_scale = LossScale.for_dtype(model.dtype)
        self.counters: Counter[str] = Counter()
        """The trainer's running totals, which are kept here to be saved and restored with the rest."""

    @abstractmethod
    def train(self, micro_batches: Sequence[MicroBatch], loss: LossFunction, lr: float) -> Update:
        """One update. The micro-batches are those of all replicas."""

    @classmethod
    def train_together(cls, work: Mapping[Self, Work]) -> list[Update]:
        """One update of each of the engines that `make_engines` made together, or of some of them."""
        return [engine.train(*own) for engine, own in work.items()]

    @abstractmethod
    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The weights of `parameter_states`."""

    @abstractmethod
    def parameter_states(self) -> Iterator[tuple[str, ParameterState]]: ...

    @abstractmethod
    def load_parameter_states(self, read: Callable[[str], ParameterState]) -> None: ...

    def gathered_adapters(self) -> AbstractContextManager[Any]:
        """Inside this, the trainable parameters of `module` are whole, and what every replica does to them lasts."""
        return nullcontext()

    def state_dict(self) -> dict[str, Any]:
        return {"counters": dict(self.counters), **self.loss_scale.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counters = Counter(state.get("counters", {}))
        self.loss_scale.load_state_dict(state)
