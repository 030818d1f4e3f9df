"""What every objective tells the trainer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from lorapipe.objectives.policy import Experience, Policy, RewardSettings
from lorapipe.objectives.scores import SequenceScores

if TYPE_CHECKING:
    from torch import Tensor

    from lorapipe.core.batch import Row

OBJECTIVES: dict[str, type["Objective"]] = {}
"""By `[rl] method`. A later class replaces an earlier one, so a plugin wins over a built-in objective."""


class RowKind(StrEnum):
    SEQUENCES = "sequences"
    """Each row is one sequence: a conversation, some text or its tokens."""
    PAIRS = "pairs"
    """Each row is a chosen and a rejected sequence."""
    LABELLED = "labelled"
    """Each row is one sequence, whose `values` have a `label` that says whether it was liked."""
    PROMPTS = "prompts"
    """Each row is a prompt with nothing to train, whose `values` have its `columns`."""


@dataclass(frozen=True)
class Loss:
    value: "Tensor"
    """The micro-batch's terms, or their sum. Never their mean: the trainer divides by the whole step's count."""
    metrics: Mapping[str, "Tensor"] = field(default_factory=dict)
    """The mean of each over the step is logged under its name."""


class Objective(BaseModel):
    """A subclass registers itself, and its annotated attributes become keys of the `[rl]` table."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, ignored_types=(int, float, str, tuple)
    )

    method: ClassVar[str | None]
    """Its name in `[rl]`. Default: the class's name in lower case. None keeps it out of that table."""
    rows: ClassVar[RowKind] = RowKind.SEQUENCES
    needs_reference: ClassVar[bool] = False
    """Whether the scores must include those that the model gave before its first update."""

    _sampling_temperature: float = 1.0

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        """A mistake is raised here, where the plugin's file and line can still be named."""
        if annotated := sorted(cls.model_fields.keys() & {"method", "rows", "needs_reference"}):
            raise TypeError(f"{cls.__name__}.{annotated[0]} is no key of [rl]. Set it without an annotation.")
        cls.model_json_schema()  # Fails on a key of a type that a config cannot hold.
        cls.rows = RowKind(cls.rows)
        cls.method = vars(cls).get("method", cls.__name__.lower())
        if cls.method:
            OBJECTIVES[cls.method] = cls

    def model_post_init(self, context: Any) -> None:
        if type(self).loss is Objective.loss:
            raise ValueError(f"the objective {type(self).__name__} has no method loss(self, scores).")

    def loss(self, scores: SequenceScores) -> Loss:
        """Of one micro-batch, which has at least one row."""
        raise NotImplementedError

    def count(self, row: "Row") -> int:
        """The row's share of what a step's loss is divided by: one for a pair, and else its trained tokens."""
        return 1 if self.rows == RowKind.PAIRS else row.sequences[0].trained_tokens

    def collect_experience(self, rows: Sequence["Row"], policy: Policy) -> Experience:
        """What to train on, given all rows of a step in their order, or all of an eval set."""
        return Experience([[row] for row in rows])

    def companions(self, rows: Sequence["Row"], context: int) -> list["Row"]:
        """Rows that are scored against the reference and never trained: one for each of `rows`, or none at all."""
        return []

    def derived_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """Metrics that are computed from the means of the others, such as a difference of two."""
        return {}

    @property
    def samples_per_row(self) -> int:
        """How many replies `collect_experience` has the model write for each row."""
        return 0

    @property
    def reward_settings(self) -> RewardSettings | None:
        return None

    def sampling_at(self, temperature: float) -> Self:
        objective = self.model_copy()
        objective._sampling_temperature = temperature
        return objective

    @property
    def allows_dropout(self) -> bool:
        """Log-probabilities that are compared with each other must come from one and the same model."""
        return self.rows != RowKind.PAIRS and not self.needs_reference and not self.samples_per_row

    @property
    def logit_scale(self) -> float:
        """Multiplies the logits before the log-probabilities are taken."""
        return 1.0


def reward_metrics(rewards: "Tensor") -> dict[str, "Tensor"]:
    """From [pairs, 2] rewards."""
    chosen, rejected = rewards.unbind(dim=1)
    return {
        "reward_chosen": chosen,
        "reward_rejected": rejected,
        "reward_margin": chosen - rejected,
        "reward_accuracy": chosen > rejected,
    }
