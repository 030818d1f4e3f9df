"""Atomic writes by all ranks together."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from safetensors import SafetensorError

from lorapipe.core.atomic import atomic_folder, staging_path
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import LorapipeError


class StorageError(LorapipeError):
    """The disk failed or is full. What was saved earlier is untouched, and a later try may succeed."""


@contextmanager
def writing_to(place: Path) -> Iterator[None]:
    """Turn the disk's failures into a `StorageError`, which `Ranks.sync_errors` can share."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise StorageError(f"Cannot write {place}: {error}") from error


@contextmanager
def collective_folder(target: Path, ranks: Ranks) -> Iterator[Path]:
    """Rank 0's `atomic_folder`, for all ranks to fill.

    The block must fail on all ranks or on none. Ranks other than the first sync their own files.
    """
    with ExitStack() as stack:
        with ranks.sync_errors(), writing_to(target):
            if ranks.is_main:
                stack.enter_context(atomic_folder(target))
        yield staging_path(target)
        with ranks.sync_errors(), writing_to(target):
            stack.close()
