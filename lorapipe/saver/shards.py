"""All ranks writing their tensors into one folder as safetensors shards, in the memory of one shard a rank."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import save_file
from torch import Tensor

from lorapipe.core.atomic import atomic_folder, staging_path, sync, to_json, writing_to
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import LorapipeError

T = TypeVar("T")

MAX_SHARD_BYTES = 2 * 10**9


class NotFiniteError(LorapipeError):
    """A tensor that was to be saved holds NaN or infinity."""


@dataclass(frozen=True)
class Shard:
    file: str
    tensor_bytes: dict[str, int]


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


def write_model(
    folder: Path,
    tensors: Iterable[tuple[str, Tensor]],
    ranks: Ranks,
    dtype: torch.dtype | None = None,
    max_shard_bytes: int = MAX_SHARD_BYTES,
) -> list[Shard]:
    """Write the shards and the index that Transformers reads. Collective: each rank brings its own tensors."""
    shards = write_shards(folder, "model", tensors, ranks, dtype, max_shard_bytes)
    index = {
        "metadata": {"total_size": sum(size for shard in shards for size in shard.tensor_bytes.values())},
        "weight_map": dict(sorted((name, shard.file) for shard in shards for name in shard.tensor_bytes)),
    }
    with ranks.sync_errors(), writing_to(folder):
        if ranks.is_main:
            (folder / "model.safetensors.index.json").write_text(to_json(index))
    return shards


def write_shards(
    folder: Path,
    stem: str,
    tensors: Iterable[tuple[str, Tensor]],
    ranks: Ranks,
    dtype: torch.dtype | None = None,
    max_shard_bytes: int = MAX_SHARD_BYTES,
) -> list[Shard]:
    """Write and sync `STEM-0000i-of-0000n.safetensors`, and return the shards of all ranks. Collective.

    A rank's tensors never leave it. One that is larger than `max_shard_bytes` gets a shard to itself.
    """
    own: list[Shard] = []
    with ranks.sync_errors(), drained(tensors) as stream, writing_to(folder):
        for batch in _batches(stream, dtype, max_shard_bytes):
            shard = Shard(f"rank{ranks.rank}-{len(own)}", {name: tensor.nbytes for name, tensor in batch.items()})
            write_tensors(folder / shard.file, batch)
            own.append(shard)

    # The final names hold the number of shards, which is known only now.
    drafts = [shard for share in ranks.gather(own) for shard in share]
    require_unique(name for shard in drafts for name in shard.tensor_bytes)
    names = {shard.file: f"{stem}-{i:05d}-of-{len(drafts):05d}.safetensors" for i, shard in enumerate(drafts, 1)}
    with ranks.sync_errors(), writing_to(folder):
        for shard in own:
            (folder / shard.file).rename(folder / names[shard.file])
    return [Shard(names[shard.file], shard.tensor_bytes) for shard in drafts]


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    # safetensors makes its files private to the user, whatever the umask.
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(mode)
    sync(path)


def storable(name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A finite, contiguous copy that shares no memory, in `dtype` if it is a floating tensor."""
    dtype = _stored_dtype(tensor, dtype)
    copy = tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    if not _is_finite(copy):
        outcome = "It was not written, and what was saved earlier is untouched."
        if _is_finite(tensor):
            raise LorapipeError(f"{name} overflows {dtype}; choose a wider dtype. {outcome}")
        raise NotFiniteError(f"{name} holds NaN or infinity. {outcome}")
    return copy


def stored_bytes(tensor: Tensor, dtype: torch.dtype | None) -> int:
    return tensor.numel() * _stored_dtype(tensor, dtype).itemsize


def require_unique(names: Iterable[str]) -> None:
    if doubled := [name for name, times in Counter(names).items() if times > 1]:
        raise LorapipeError(f"{doubled[0]} was handed in to be saved more than once.")


@contextmanager
def drained(items: Iterable[T]) -> Iterator[Iterator[T]]:
    """Run the iterator to its end even when the block fails: under ZeRO, other ranks wait on each of its items."""
    stream = iter(items)
    try:
        yield stream
    except LorapipeError:
        deque(stream, maxlen=0)
        raise


def _batches(
    tensors: Iterator[tuple[str, Tensor]], dtype: torch.dtype | None, max_bytes: int
) -> Iterator[dict[str, Tensor]]:
    batch: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if batch and (size + stored_bytes(tensor, dtype) > max_bytes or name in batch):
            yield batch
            batch.clear()
            size = 0
        batch[name] = storable(name, tensor, dtype)
        size += batch[name].nbytes
        # Or it would stay in memory while the next is made.
        del tensor
    if batch:
        yield batch


def _stored_dtype(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype and tensor.is_floating_point() else tensor.dtype


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return True
    # The extremes show any NaN or infinity, without a mask as large as the tensor. 8-bit floats have no such kernel.
    low, high = torch.aminmax(tensor.float() if tensor.element_size() == 1 else tensor)
    return bool(low.isfinite() and high.isfinite())
