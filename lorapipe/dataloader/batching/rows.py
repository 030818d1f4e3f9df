"""A list of rows drawn from stores. It holds only their numbers; tokens are read when a row is asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lorapipe.core.batch import Row
from lorapipe.dataloader.tokenizing.store import Store

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Selection:
    name: str
    store: Store
    rows: Numbers
    """Places in the store. A repeated row is there several times."""

    def __len__(self) -> int:
        return len(self.rows)

    def facts(self, name: str) -> NDArray[Any]:
        return self.store.facts[name][self.rows]


class RowSet:
    def __init__(self, selections: Sequence[Selection]) -> None:
        self.selections = tuple(selections)
        self._starts = np.cumsum([0, *map(len, selections)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, place: int) -> Row:
        number = int(np.searchsorted(self._starts, place, side="right")) - 1
        selection = self.selections[number]
        row = int(selection.rows[place - self._starts[number]])
        store = selection.store
        return Row(selection.name, int(store.facts["index"][row]), store.sequences(row), store.values(row))

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def facts(self, name: str) -> NDArray[Any]:
        return np.concatenate([selection.facts(name) for selection in self.selections])

    @cached_property
    def lengths(self) -> Numbers:
        """Two for each row; the second is 0 unless the row is a preference pair."""
        return self.facts("lengths").astype(np.int64)
