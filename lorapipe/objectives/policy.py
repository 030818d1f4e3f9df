"""What an objective may ask of the model before a step, and what it then has the step train on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from lorapipe.core.batch import Row

_LOGGED_ANYWAY = ("step", "prompt", "completion", "completion_ids", "reward", "rewards")


class Completion(Protocol):
    """A reply that the model has written."""

    log_probs: list[float]
    """Of its tokens, at the sampling temperature and before any filter."""
    has_stopped: bool
    """At a stop token. Otherwise it was cut off."""

    @property
    def ids(self) -> list[int]: ...

    @property
    def text(self) -> str: ...

    @property
    def prompt_text(self) -> str: ...

    def as_row(self) -> dict[str, Any]: ...


def length_metrics(completions: Sequence[Completion]) -> dict[str, float]:
    return {
        "completion_length": fmean(len(each.ids) for each in completions),
        "cut_off_share": fmean(not each.has_stopped for each in completions),
    }


class RewardSettings(NamedTuple):
    functions: tuple[str, ...]
    timeout_seconds: float


@dataclass
class Rewards:
    """Each list has an entry for each completion."""

    by_function: dict[str, list[float | None]] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    """What the functions gave to `log_metric`."""
    extras: dict[str, list[Any]] = field(default_factory=dict)
    """What they gave to `log_extra`."""

    def about(self, completion: int) -> dict[str, Any]:
        extras = {
            f"extra_{name}" if name in _LOGGED_ANYWAY else name: values[completion]
            for name, values in self.extras.items()
            if completion < len(values)
        }
        return extras | {"rewards": {name: results[completion] for name, results in self.by_function.items()}}


class Policy(Protocol):
    """The model as it is now. Its methods are collective, and give every rank the same answer."""

    is_eval: bool
    context: int
    """The most tokens that a sequence may have."""
    has_other_loss: bool
    """Whether the step's loss has a term that is not the objective's, such as the routers'."""

    def log_ratios(self, rows: Sequence["Row"]) -> list[float]:
        """How far each of the `companions` has become likelier than under the reference."""

    def sample(
        self, rows: Sequence["Row"], prompt_lengths: Sequence[int], count: int
    ) -> Sequence[Sequence[Completion]]:
        """So many continuations of each row's first tokens."""

    def reward(self, rows: Sequence["Row"], groups: Sequence[Sequence[Completion]]) -> Rewards:
        """From the functions of `reward_settings`."""


class Shown(NamedTuple):
    completion: Completion
    scores: Mapping[str, Any]


@dataclass(frozen=True)
class Experience:
    rows: Sequence[Sequence["Row"]]
    """For each of the step's rows, those that take its place in its micro-batch."""
    count: int | None = None
    """What the loss is divided by, if not by the count of these rows."""
    scalars: Mapping[str, float] = field(default_factory=dict)
    """Metrics of the step."""
    shown: Sequence[Shown] = ()
    """Samples for the log."""
