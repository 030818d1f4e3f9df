"""The checkpoint format, which docs/checkpoints.md describes: writing, checking and reading it."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError
from safetensors import safe_open
from torch import Tensor

from lorapipe.core.atomic import MANIFEST, read_json, to_json, writing_to
from lorapipe.core.batch import Position
from lorapipe.core.run_files import CHECKPOINT_PREFIX, PROGRESS, folder_number
from lorapipe.core.state import ParameterState, TrainingState
from lorapipe.distributed.ranks import Ranks
from lorapipe.distributed.shared_storage import require_shared
from lorapipe.errors import UserError
from lorapipe.saver.shards import collective_folder, write_shards

FORMAT_VERSION = 1
WEIGHT = "weight"
REFERENCE = "reference"
OPTIMIZER = "optimizer/"


class Progress(BaseModel):
    """All of a checkpoint that is not a tensor. A field added later needs a default, for the older checkpoints."""

    position: Position
    plan_version: int
    data_fingerprint: str
    weight_fingerprints: dict[str, str]
    settings: dict[str, Any]
    resolved: dict[str, Any]
    engine: dict[str, Any]
    best_loss: float | None
    metrics: dict[str, float]
    exports_due: list[str]
    """The exports of this step, which are written after its checkpoint."""
    is_stopgap: bool = False
    """No key asked for it, so it lasts only until the next checkpoint is whole."""
    eval_fingerprint: str | None = None
    eval_losses: dict[int, float | None] = {}
    """The mean over the eval sets by step, since what eval measures last changed. None if it was not finite."""
    not_finite_since: int | None = None
    """The first of the steps up to this one that all had a loss, a gradient or an eval loss that is not finite."""
    skips_in_a_row: int = 0
    """How many of those, counted back from this one, were skipped."""
    owes_eval: bool = False
    """This step's eval was cut short, and a resumed run begins with it."""


class _FileEntry(BaseModel, strict=True):
    bytes: int
    sha256: str


class _Manifest(BaseModel, strict=True):
    format_version: int
    files: dict[Annotated[str, Field(pattern=r"^(progress\.json|[\w-]+\.safetensors)$")], _FileEntry]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    progress: Progress


class DamagedCheckpointError(UserError):
    pass


def checkpoint_folder(run_folder: Path, step: int) -> Path:
    return run_folder / f"{CHECKPOINT_PREFIX}{step}"


def checkpoint_step(folder: Path) -> int | None:
    return folder_number(folder.name, CHECKPOINT_PREFIX)


def list_checkpoints(run_folder: Path) -> list[Path]:
    """Oldest first, whole or not."""
    steps = {folder: checkpoint_step(folder) for folder in run_folder.glob(f"{CHECKPOINT_PREFIX}*") if folder.is_dir()}
    return [folder for _, folder in sorted((step, folder) for folder, step in steps.items() if step is not None)]


def obsolete_checkpoints(run_folder: Path, keep_states: int | None) -> list[Path]:
    """Never the newest, nor a folder that we did not write."""
    ours = [folder for folder in list_checkpoints(run_folder) if (folder / MANIFEST).exists()]
    stopgaps = [folder for folder in ours[:-1] if read_json(folder / PROGRESS).get("is_stopgap")]
    others = [folder for folder in ours if folder not in stopgaps]
    return stopgaps + (others[:-keep_states] if keep_states else [])


def write_checkpoint(run_folder: Path, state: TrainingState, progress: Progress, ranks: Ranks) -> None:
    target = checkpoint_folder(run_folder, progress.position.step)
    with collective_folder(target, ranks) as folder:
        shards = write_shards(folder, "state", _flatten(state), ranks)
        with ranks.sync_errors(), writing_to(target):
            own = [shard.file for shard in shards[ranks.rank :: ranks.world_size]]
            if ranks.is_main:
                (folder / PROGRESS).write_text(progress.model_dump_json(indent=2) + "\n", encoding="utf-8")
                own.append(PROGRESS)
            described = {name: _describe(folder / name) for name in own}
        files = {name: entry for share in ranks.gather(described) for name, entry in share.items()}
        with ranks.sync_errors(), writing_to(target):
            if ranks.is_main:
                (folder / MANIFEST).write_text(to_json({"format_version": FORMAT_VERSION, "files": files}))


def open_checkpoint(folder: Path, ranks: Ranks) -> Checkpoint:
    """Check every byte, each rank a share of the files, and read all but the tensors."""
    files = ranks.run_on_rank0(lambda: _listed_files(folder))
    require_shared(folder / MANIFEST, ranks)
    with ranks.sync_errors():
        for name in sorted(files)[ranks.rank :: ranks.world_size]:
            if damage := _damage(folder / name, files[name]):
                raise DamagedCheckpointError(f"{folder} is damaged: {name} {damage}.")
    return Checkpoint(folder, ranks.run_on_rank0(lambda: _read_progress(folder)))


def peek_progress(folder: Path) -> Progress | None:
    """With no check of the tensors. None if that one file is damaged."""
    try:
        return None if _damage(folder / PROGRESS, _listed_files(folder)[PROGRESS]) else _read_progress(folder)
    except DamagedCheckpointError:
        return None


def restore(checkpoint: Checkpoint, state: TrainingState, ranks: Ranks, *, with_optimizer: bool) -> None:
    """Each rank reads only the parameters that it holds, whichever rank wrote them."""
    parts: dict[str, dict[str, Any]] = defaultdict(dict)
    used: set[str] = set()

    def read(name: str) -> ParameterState:
        if name not in parts:
            raise UserError(f"{checkpoint.folder} holds no state for {name}, which this run trains. {advice}")
        used.add(name)
        # Cloned, since a tensor that maps the file would keep it on the disk after it is pruned.
        tensors = {
            part: file.get_tensor(f"{name}/{part}").clone()
            for part, file in parts[name].items()
            if with_optimizer or part in (WEIGHT, REFERENCE)
        }
        weight, reference = tensors.pop(WEIGHT), tensors.pop(REFERENCE, None)
        optimizer = {part.removeprefix(OPTIMIZER): tensor for part, tensor in tensors.items()}
        return ParameterState(weight, optimizer, reference)

    advice = "Resume with the model and the versions of the libraries that the run began with."
    with ranks.sync_errors(), ExitStack() as stack:
        for shard in read_json(checkpoint.folder / MANIFEST)["files"].keys() - {PROGRESS}:
            file = stack.enter_context(safe_open(checkpoint.folder / shard, framework="pt"))
            for key in file.keys():  # noqa: SIM118 (not iterable)
                name, _, part = key.partition("/")
                parts[name][part] = file
        state.load_parameter_states(read)
    if unused := sorted(set(parts).difference(*ranks.gather(used))):
        raise UserError(f"{checkpoint.folder} holds {unused[0]}, which this run does not train. {advice}")
    state.load_state_dict(checkpoint.progress.engine)


def _flatten(state: TrainingState) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in state.parameter_states():
        yield f"{name}/{WEIGHT}", parameter.weight
        if parameter.reference is not None:
            yield f"{name}/{REFERENCE}", parameter.reference
        for key, tensor in parameter.optimizer.items():
            yield f"{name}/{OPTIMIZER}{key}", tensor


def _read_progress(folder: Path) -> Progress:
    try:
        return Progress.model_validate_json((folder / PROGRESS).read_bytes())
    except ValidationError as error:
        raise _invalid(folder, PROGRESS, error) from error


def _invalid(folder: Path, name: str, error: ValidationError) -> DamagedCheckpointError:
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"])) or "its content"
    return DamagedCheckpointError(f"{folder} is damaged: {name} has a wrong value for {place} ({first['msg']}).")


def _listed_files(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    version = manifest.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{folder} has checkpoint format {version}, and this lorapipe reads up to {FORMAT_VERSION}. Upgrade it."
        )
    if not manifest and any(folder.glob("*.pt")):
        raise UserError(
            f"{folder} is a DeepSpeed checkpoint, as qlora-pipe writes, and cannot be resumed here. Start a new run "
            "from one of its saved models, with init_adapter for an adapter."
        )
    if not manifest:
        raise DamagedCheckpointError(f"{folder} is damaged: {MANIFEST} is missing or cannot be read.")
    try:
        files = _Manifest.model_validate(manifest).model_dump()["files"]
    except ValidationError as error:
        raise _invalid(folder, MANIFEST, error) from error
    if PROGRESS not in files or len(files) == 1:
        raise DamagedCheckpointError(f"{folder} is damaged: {MANIFEST} does not list all of its files.")
    return files


def _describe(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def _damage(path: Path, expected: dict[str, Any]) -> str | None:
    try:
        if (size := path.stat().st_size) != expected.get("bytes"):
            return f"has {size} bytes instead of {expected.get('bytes')}"
        return None if _describe(path) == expected else "does not match its checksum"
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"cannot be read ({error.strerror})"
