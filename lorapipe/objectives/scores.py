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
    reference_tokens: "Tensor | None" = None
    """The reference's `token_log_probs`. Rows that were sampled have this instead of `reference`."""

    @cached_property
    def log_probs(self) -> "Tensor":
        """The sum over each sequence's trained tokens."""
        return self._sums(self.token_log_probs)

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
        if self.reference_tokens is not None:
            return self._sums(self.reference_tokens)
        if self.reference is None:
            raise UserError("An objective gets reference_log_probs only if it sets needs_reference = True.")
        return self._from_host(self.reference)

    @property
    def reference_token_log_probs(self) -> "Tensor":
        if self.reference_tokens is None:
            raise UserError("Only an objective that samples and needs a reference gets reference_token_log_probs.")
        return self.reference_tokens

    def values(self, name: str) -> "Tensor":
        """[rows]: that one of each row's `values`."""
        return self._to_device([row.values[name] for row in self.rows])

    def token_values(self, name: str) -> "Tensor":
        """[tokens]: the same for each of a row's trained tokens, unless it is a list with an entry for each."""
        values = ((row.values[name], sum(each.trained_tokens for each in row.sequences)) for row in self.rows)
        return self._to_device([x for own, count in values for x in (own if isinstance(own, list) else [own] * count)])

    def places_of(self, name: str, value: object) -> "Tensor":
        """The indices of the rows that have this value. A mask on the device would make the host wait for it."""
        return self._to_device([index for index, row in enumerate(self.rows) if row.values[name] == value]).long()

    def _sums(self, token_values: "Tensor") -> "Tensor":
        import torch

        return self._by_row(torch.stack([tokens.sum() for tokens in token_values.split(self._lengths)]))

    @cached_property
    def _lengths(self) -> list[int]:
        return [sequence.trained_tokens for row in self.rows for sequence in row.sequences]

    def _from_host(self, values: Sequence[object]) -> "Tensor":
        return self._by_row(self._to_device(values))

    def _to_device(self, values: Sequence[object]) -> "Tensor":
        import torch

        from lorapipe.core.transfer import to_device

        return to_device(torch.tensor(values), self.token_log_probs.device)

    def _by_row(self, values: "Tensor") -> "Tensor":
        return values.view(len(self.rows), -1).squeeze(dim=1)
