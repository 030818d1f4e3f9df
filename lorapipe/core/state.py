"""What the saver needs from the engine and the model, and what the reporter is handed.

Tensors are keyed by Hugging Face parameter name, never by stage or layer index, so what one layout saved any other
can load. Every rank calls every method and drains every iterator in step with the others: under ZeRO they gather.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

NOT_FINITE = "not_finite"
"""The name of a scalar that a step has only if it was skipped because its loss or gradient was not finite."""
SAMPLE_KINDS = ("samples", "completions")
"""The replies to `sample_prompts`, and some of those that an objective trains on. Each has a file of its name."""


@dataclass(frozen=True)
class ParameterState:
    weight: Tensor
    optimizer: dict[str, Tensor]
    """Empty before the first update, and when the optimizer is to start afresh."""
    reference: Tensor | None = None
    """The weight at step 0, where the objective holds its samples against that."""


class TrainingState(Protocol):
    """All that training changes."""

    def parameter_states(self) -> Iterator[tuple[str, ParameterState]]:
        """This rank's share, on the CPU. Over all ranks, each trainable parameter comes exactly once."""

    def load_parameter_states(self, read: Callable[[str], ParameterState]) -> None:
        """Restore each trainable parameter that this rank holds."""

    def state_dict(self) -> dict[str, Any]:
        """JSON values that are the same on every rank, such as the loss scale."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Exportable(Protocol):
    """A trained model as stock PEFT or Transformers reads it."""

    @property
    def is_adapter(self) -> bool: ...

    def export_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """This rank's share, on the CPU, under the names on disk. Over all ranks, each comes exactly once."""

    def write_configs(self, folder: Path) -> None:
        """Write `adapter_config.json` or `config.json`. Rank 0 alone calls this one."""


@dataclass(frozen=True)
class Histogram:
    edges: list[float]
    counts: list[int]
    """One fewer than the edges."""


@dataclass(frozen=True)
class Sample:
    """A reply that the model wrote during training."""

    number: int
    prompt: str
    """As the model saw it."""
    row: dict[str, Any]
    """As it was given, with `completion` and `completion_ids`."""


@dataclass
class Metrics:
    """Metrics by name, without the `train/` or `eval/NAME/` that they are logged under."""

    scalars: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)
    samples: dict[str, list[Sample]] = field(default_factory=dict)
    """By one of `SAMPLE_KINDS`."""
