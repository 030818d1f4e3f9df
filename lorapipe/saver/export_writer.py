"""Writing a run's exports, and keeping account of those that the disk has failed."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from lorapipe.core.atomic import StorageError
from lorapipe.core.run_files import BEST, FINAL
from lorapipe.core.state import Exportable
from lorapipe.saver import disk_space
from lorapipe.saver.after_export import AfterExport
from lorapipe.saver.exports import Exporter, ExportRecord
from lorapipe.saver.model_card import ModelCard

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Export:
    name: str
    exporter: Exporter
    record: ExportRecord
    card: ModelCard

    @property
    def best_loss(self) -> float:
        return math.inf if self.record.best_loss is None else self.record.best_loss


class _HeldWeights:
    """The model as it is now, for an export that has to wait for room on the disk. Making one is collective."""

    def __init__(self, model: Exportable) -> None:
        self._model = model
        self._tensors = [(name, tensor.clone()) for name, tensor in model.export_tensors()]

    def export_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self._tensors)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


@dataclass(eq=False)
class ExportWriter:
    """Every method is collective."""

    folder: Path
    commands: AfterExport
    sizes: disk_space.Sizes
    on_main: Callable[[Callable[[], Any]], Any]
    wait_while: Callable[[Callable[[], bool]], None]

    def __post_init__(self) -> None:
        self.missed: list[str] = []
        """The exports that were due, and are not on the disk."""
        self._best_missed_loss = math.inf
        self._held_best: Export | None = None
        self._has_written_final = False

    def write(self, export: Export) -> None:
        name, target = export.name, self.folder / export.name
        # Only best_loss/ is written again and again, and must not change under a command that is reading it.
        self.wait_while(lambda: self.commands.advance() and self.commands.is_using(name))
        reserve = 0 if name == FINAL or self._has_written_final else self.sizes.export
        self.on_main(lambda: disk_space.require_room(target, self.sizes.export, reserve))
        self.on_main(lambda: self.commands.expect(name))
        export.exporter.write(target, export.record, export.card)
        logger.info(f"Exported {target}")
        self.sizes.export = self.on_main(lambda: disk_space.folder_size(target))
        self.commands.submit(name)
        self._has_written_final |= name == FINAL
        if name == BEST and BEST in self.missed and export.best_loss <= self._best_missed_loss:
            self.missed.remove(BEST)
            self._best_missed_loss, self._held_best = math.inf, None

    def attempt(self, export: Export) -> bool:
        """False if the export is lost. A best adapter that the disk fails is not: it waits in memory."""
        try:
            self.write(export)
        except StorageError as error:
            if export.name not in self.missed:
                self.missed.append(export.name)
            if export.name == BEST:
                self._best_missed_loss = min(self._best_missed_loss, export.best_loss)
            # A whole model would not fit in memory twice.
            if export.name != BEST or not export.exporter.model.is_adapter:
                logger.warning(f"{error}\nTraining goes on without this export.")
                return False
            logger.warning(f"{error}\nTraining goes on. The adapter is kept in memory, and written once there is room.")
            held = cast(Exportable, _HeldWeights(export.exporter.model))
            self._held_best = replace(export, exporter=replace(export.exporter, model=held))
        return True

    def retry_best(self) -> None:
        if self._held_best:
            with suppress(StorageError):  # The user has been told.
                self.write(self._held_best)
