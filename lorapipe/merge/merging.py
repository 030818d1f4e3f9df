"""From an adapter's folder to a standalone model's."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from rich.progress import track
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from lorapipe.core.atomic import atomic_folder, writing_to
from lorapipe.core.console import console
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import UserError
from lorapipe.merge.adapter import Adapter
from lorapipe.merge.base import Base, DequantizedBase, trained_base_keys
from lorapipe.merge.model_files import ModelFiles, model_card
from lorapipe.merge.rounding import ROUNDINGS, Rounder, RoundingTotals
from lorapipe.models.lora.peft_config import read_lora_config
from lorapipe.saver.disk_space import require_room
from lorapipe.saver.shards import MAX_SHARD_BYTES, write_model

logger = logging.getLogger(__name__)

NOTABLE_ROUNDING = 0.1


def merge_adapter(
    adapter_folder: str | Path,
    target: str | Path,
    *,
    base_location: str | Path | None = None,
    dequantized: bool = False,
    dtype: torch.dtype | None = None,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    rounding: str = "stochastic",
) -> None:
    """Without `dtype`, each weight keeps the dtype that it has in the base model. `rounding`, 'stochastic' or
    'nearest', says how a changed weight is rounded to half precision."""
    if not (isinstance(adapter_folder, str | os.PathLike) and isinstance(target, str | os.PathLike)):
        raise UserError(f"merge_adapter takes two folders, and got {adapter_folder!r} and {target!r}.")
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise UserError(f"dtype must be a floating torch dtype, such as torch.bfloat16, and is {dtype!r}.")
    if not (isinstance(max_shard_bytes, int | float) and max_shard_bytes > 0):
        raise UserError(f"max_shard_bytes must be a number above 0, and is {max_shard_bytes!r}.")
    if rounding not in ROUNDINGS:
        raise UserError(f"rounding must be 'stochastic' or 'nearest', and is {rounding!r}.")
    adapter_folder, target = Path(adapter_folder), Path(target).resolve()
    _require_free(target)
    lora_config = read_lora_config(adapter_folder)
    if lora_config.task_type not in (None, "CAUSAL_LM"):
        raise UserError(f"{adapter_folder} is an adapter for {lora_config.task_type}, not for a causal language model.")
    location = str(base_location) if base_location else lora_config.base_model_name_or_path
    if not location:
        raise UserError(f"{adapter_folder} does not say which model it was trained on. Name that with --base.")
    revision = lora_config.revision if location == lora_config.base_model_name_or_path else None
    base = DequantizedBase(location, revision, adapter_folder) if dequantized else Base(location, revision)
    files = ModelFiles(adapter_folder, base)
    weights = MergedWeights(base, Adapter(adapter_folder, lora_config, base.skeleton), dtype, rounding)

    logger.info("Merging %s into %s%s.", adapter_folder, location, ", dequantized" * dequantized)
    if (keys := trained_base_keys(adapter_folder)) and keys.is_quantized and not (dequantized or base.is_quantized):
        logger.info("It was trained on a quantized base. For the very model that training saw, add --dequantized.")
    with writing_to(target), _sole_writer(target), atomic_folder(target) as folder:
        require_room(target, base.skeleton.model.num_parameters() * (dtype or base.dtype).itemsize)
        write_model(folder, weights, Ranks(), max_shard_bytes=max_shard_bytes)
        files.write(folder, dtype or base.dtype, weights.adapter.vocab_size, untie=weights.came_untied)
        model_card(adapter_folder, base, target.name, dequantized=dequantized).write(folder)
        _require_free(target)
    if weights.came_untied:
        logger.info("The adapter made the embedding and the head differ, so the merged model has them untied.")
    if rounding == "nearest" and weights.totals.share > NOTABLE_ROUNDING:
        logger.warning(
            "The adapter's change is small for the weights' dtype: the rounding error is %.0f%% of it. "
            "--rounding stochastic keeps the change on average, and --dtype float32 keeps it exactly.",
            100 * weights.totals.share,
        )
    logger.info("Wrote %s", target)


class MergedWeights:
    """The merged tensors under their names on disk, each made when it is asked for."""

    def __init__(self, base: Base, adapter: Adapter, dtype: torch.dtype | None, rounding: str) -> None:
        self.base, self.adapter, self._dtype, self._rounding = base, adapter, dtype, rounding
        self.came_untied, self.totals = False, RoundingTotals()
        """Known once all tensors have been drawn."""
        aliases: dict[Tensor, list[str]] = defaultdict(list)
        for name, tensor in base.skeleton.model.state_dict(keep_vars=True).items():
            aliases[tensor].append(name)
        # Transformers splits some tensors as it loads them, and can join them again only if it gets all of the parts.
        self._groups: dict[str, list[list[str]]] = defaultdict(list)
        for names in aliases.values():
            self._groups[base.source.origin(names[0]).name].append(names)
        self._may_untie = any(adapter.changes(name) for names in aliases.values() if len(names) > 1 for name in names)
        self._check_vocabulary()

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        groups = self._groups.values()
        for group in track(groups, "Merging", console=console, transient=True, disable=not console.is_terminal):
            yield from self._merge_group(group).items()
        yield from self.base.source.extra_tensors(dtype=self._dtype)

    def _merge_group(self, group: list[list[str]]) -> dict[str, Tensor]:
        merged = {name: tensor for names in group for name, tensor in self._merge_tied(*names).items()}
        saved = revert_weight_conversion(self.base.skeleton.model, merged)
        return self.base.source.under_own_keys(saved, may_gain_head=self._may_untie)

    def _merge_tied(self, name: str, *tied_names: str) -> dict[str, Tensor]:
        """All draw the same random numbers, so that rounding does not untie them."""
        merged = {name: self._merge(name, seed_name=name)}
        if any(map(self.adapter.changes, (name, *tied_names))):
            others = {other: self._merge(other, seed_name=name) for other in tied_names}
            if not all(torch.equal(merged[name], tensor) for tensor in others.values()):
                self.came_untied = True
                merged |= others
        return merged

    def _merge(self, name: str, *, seed_name: str) -> Tensor:
        weight = self.base.read(name)
        own_dtype = self.base.dtype if self.base.source.is_packed(name) else weight.dtype
        dtype = self._dtype if self._dtype and weight.is_floating_point() else own_dtype
        whole = self.adapter.replacements.get(name)
        weight = self.base.under_adapter(name, weight) if whole is None else whole
        rounder = Rounder(self._rounding, dtype, seed_name)
        if delta := self.adapter.deltas.get(name):
            return delta.added_to(weight, rounder, self.totals)
        return weight.to(dtype) if whole is None or whole.dtype == dtype else rounder(whole)

    def _check_vocabulary(self) -> None:
        skeleton, size = self.base.skeleton, self.adapter.vocab_size
        if size == skeleton.decoder.config.vocab_size:
            return
        for name in (skeleton.embedding_name, skeleton.head_name):
            if f"{name}.weight" not in self.adapter.replacements:
                raise UserError(
                    f"The adapter changes the vocabulary to {size} tokens, but lacks their rows of {name}. Save it "
                    "with modules_to_save = ['embed_tokens', 'lm_head'], or name the resized model with --base."
                )


def _require_free(target: Path) -> None:
    with writing_to(target):
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{target} exists and is not an empty folder. Name another, or remove it.")
    if os.path.ismount(target) or target == Path.cwd():
        raise UserError(f"The finished model is renamed into place, which {target} forbids. Name a folder inside it.")


@contextmanager
def _sole_writer(target: Path) -> Iterator[None]:
    """A second merge would take the first one's hidden folder for what a killed merge has left."""
    target.parent.mkdir(parents=True, exist_ok=True)
    path = target.with_name(f".{target.name}.lock")
    try:
        held = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another merge is writing {target}.") from None
    with held:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
