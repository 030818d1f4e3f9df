"""The reference of an objective that samples: a copy of the adapter as it was at step 0, over the same frozen model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from lorapipe.core.state import ParameterState
from lorapipe.engine import Engine, ForwardEngine


class StartAdapter:
    """Make it before any update or restore. It is also the run's `TrainingState`, so that checkpoints hold it."""

    def __init__(self, engine: Engine, parameters: dict[str, nn.Parameter]) -> None:
        self._engine, self._parameters = engine, parameters
        self._start = {name: parameter.detach().clone() for name, parameter in parameters.items()}

    @contextmanager
    def in_place(self) -> Iterator[ForwardEngine]:
        self._swap()
        try:
            yield self._engine
        finally:
            self._swap()

    def parameter_states(self) -> Iterator[tuple[str, ParameterState]]:
        for name, state in self._engine.parameter_states():
            yield name, replace(state, reference=self._start[name].cpu())

    def load_parameter_states(self, read: Callable[[str], ParameterState]) -> None:
        def read_and_keep(name: str) -> ParameterState:
            state = read(name)
            if state.reference is not None:  # A run that needed none until now has the one that its config gives.
                self._start[name].copy_(state.reference)
            return state

        self._engine.load_parameter_states(read_and_keep)

    def state_dict(self) -> dict[str, Any]:
        return self._engine.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._engine.load_state_dict(state)

    def _swap(self) -> None:
        for name, parameter in self._parameters.items():
            parameter.data, self._start[name] = self._start[name], parameter.data
