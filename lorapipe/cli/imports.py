"""Importing the heavy libraries."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """The libraries' imports make many objects that last. Searching them for garbage takes over a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
