"""The log-probabilities that an objective computes its loss from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from lorapipe.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

    from lorapipe.core.batch import Row


@dataclass(frozen=True)
class SequenceScores:
    """Of one micro-batch. A value for each sequence has the shape [rows], or [pairs, 2] with the chosen one first."""

    rows: Sequence["Row"]
    token_log_probs: "Tensor"
    """[tokens]: of each trained token, sequence by sequence."""
    reference: Sequence[Sequence[float]] | None = None
    """For each row, what `reference_log_probs` gives as a tensor."""

    @cached_property
    def log_probs(self) -> "Tensor":
        """The sum over each sequence's trained tokens."""
        import torch

        return self._by_row(torch.stack([tokens.sum() for tokens in self.token_log_probs.split(self._lengths)]))

    @property
    def mean_log_probs(self) -> "Tensor":
        return self.log_probs / self.lengths.clamp(min=1)

    @property
    def lengths(self) -> "Tensor":
        """The trained tokens of each sequence."""
        return self._from_host(self._lengths)

    @property
    def reference_log_probs(self) -> "Tensor":
        """What `log_probs` was before the model's first update."""
        if self.reference is None:
            raise UserError("An objective gets reference_log_probs only if it sets needs_reference = True.")
        return self._from_host(self.reference)

    @cached_property
    def _lengths(self) -> list[int]:
        return [sequence.trained_tokens for row in self.rows for sequence in row.sequences]

    def _from_host(self, values: Sequence[object]) -> "Tensor":
        import torch

        from lorapipe.core.transfer import to_device

        return self._by_row(to_device(torch.tensor(values), self.token_log_probs.device))

    def _by_row(self, values: "Tensor") -> "Tensor":
        return values.view(len(self.rows), -1).squeeze(dim=1)
