"""Exports: folders that stock PEFT or Transformers loads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError

from lorapipe.core.atomic import MANIFEST, read_json, to_json, writing_to
from lorapipe.core.batch import Position
from lorapipe.core.model_files import CONFIG, GENERATION_CONFIG, SPECIAL_TOKEN_KEYS, with_dtype
from lorapipe.core.state import Exportable
from lorapipe.distributed.ranks import Ranks
from lorapipe.saver.model_card import ModelCard
from lorapipe.saver.shards import collective_folder, drained, require_unique, storable, write_model, write_tensors


class ExportRecord(BaseModel):
    """An export's manifest, from which a resumed run learns what it already has."""

    position: Position
    recipe: str
    eval_digest: str
    eval_fingerprint: str | None = None
    best_loss: float | None
    files: list[str] = []


def read_export(folder: Path) -> ExportRecord | None:
    """None unless the folder is an export of ours."""
    try:
        return ExportRecord.model_validate(read_json(folder / MANIFEST))
    except ValidationError:
        return None


@dataclass(frozen=True)
class Exporter:
    model: Exportable
    tokenizer: Any
    """An `ExportedTokenizer`, or anything else that has `save_pretrained` and the ids of its special tokens."""
    stop_token_ids: list[int]
    dtype_name: str | None
    ranks: Ranks

    def write(self, target: Path, record: ExportRecord, card: ModelCard) -> None:
        """Collective."""
        dtype = getattr(torch, self.dtype_name) if self.dtype_name else None
        with collective_folder(target, self.ranks) as folder:
            if self.model.is_adapter:
                files = self._write_adapter(folder, dtype)
            else:
                files = {shard.file for shard in write_model(folder, self.model.export_tensors(), self.ranks, dtype)}
            with self.ranks.sync_errors(), writing_to(target):
                if self.ranks.is_main:
                    self._write_tokenizer_and_configs(folder)
                    card.write(folder)
                    files |= {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
                    (folder / MANIFEST).write_text(to_json(record.model_dump() | {"files": sorted(files)}))

    def _write_adapter(self, folder: Path, dtype: torch.dtype | None) -> set[str]:
        # PEFT reads only a single file.
        file = "adapter_model.safetensors"
        with self.ranks.sync_errors(), drained(self.model.export_tensors()) as stream:
            own = [(name, storable(name, tensor, dtype)) for name, tensor in stream]
        tensors = [item for share in self.ranks.gather_on_main(own) for item in share]
        with self.ranks.sync_errors(), writing_to(folder):
            if self.ranks.is_main:
                require_unique(name for name, _ in tensors)
                write_tensors(folder / file, dict(tensors))
        return {file}

    def _write_tokenizer_and_configs(self, folder: Path) -> None:
        self.model.write_configs(folder)
        if self.dtype_name and not self.model.is_adapter:
            (folder / CONFIG).write_text(to_json(with_dtype(read_json(folder / CONFIG), self.dtype_name)))
        self.tokenizer.save_pretrained(folder)
        path = folder / GENERATION_CONFIG
        own_ids = {key: getattr(self.tokenizer, key) for key in SPECIAL_TOKEN_KEYS}
        generation = read_json(path) or {key: token for key, token in own_ids.items() if token is not None}
        if (wanted := with_stop_tokens(generation, self.stop_token_ids)) != read_json(path):
            path.write_text(to_json(wanted))


def with_stop_tokens(generation_config: dict[str, Any], stop_token_ids: list[int]) -> dict[str, Any]:
    known = generation_config.get("eos_token_id")
    known = [known] if isinstance(known, int) else known or []
    ids = list(dict.fromkeys([*known, *stop_token_ids]))
    if ids == known:
        return generation_config
    # Transformers rebuilds a generation config that carries this mark from config.json, without the new tokens.
    kept = {key: value for key, value in generation_config.items() if key != "_from_model_config"}
    return kept | {"eos_token_id": ids if len(ids) > 1 else ids[0]}
