"""Whether `output_dir` can be written and all machines share it, found out before hours go into loading."""

import os
import secrets
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import UserError

SHARING_PATIENCE_SECONDS = 60
"""NFS remembers for this long that a file was missing."""


def check_output_dir(output_dir: Path, ranks: Ranks) -> None:
    """Collective. Every rank writes its own part of a checkpoint, so each machine tries."""
    with ranks.sync_errors():
        if ranks.is_local_main:
            _require_writable(output_dir)
    if sum(ranks.gather(ranks.is_local_main)) == 1:
        return
    probe = ranks.run_on_rank0(lambda: _write_probe(output_dir))
    try:
        require_shared(probe, ranks)
    finally:
        if ranks.is_main:
            with suppress(OSError):
                probe.unlink()


def _require_writable(output_dir: Path) -> None:
    """It tries the nearest folder that exists, so that a run that is refused later leaves nothing behind."""
    existing = next(filter(os.path.lexists, (output_dir.absolute(), *output_dir.absolute().parents)))
    try:
        with tempfile.TemporaryDirectory(prefix=".probe-", dir=existing) as folder:
            Path(folder, "probe").write_text("probe")
    except OSError as error:
        raise _unwritable(output_dir, error) from error


def _unwritable(output_dir: Path, error: OSError) -> UserError:
    return UserError(f"output_dir = '{output_dir}' cannot be written to: {error.strerror or error}.")


def _write_probe(output_dir: Path) -> Path:
    probe = output_dir.absolute() / f".probe-{secrets.token_hex(8)}"
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
        probe.write_text(probe.name)
    except OSError as error:
        raise _unwritable(output_dir, error) from error
    return probe


def require_shared(file: Path, ranks: Ranks) -> None:
    """Check that every rank sees what rank 0 sees in the file. Collective."""
    expected = ranks.run_on_rank0(lambda: _content(file))
    deadline = time.monotonic() + SHARING_PATIENCE_SECONDS
    while blind := [rank for rank, sees in enumerate(ranks.gather(_content(file) == expected)) if not sees]:
        if ranks.broadcast(time.monotonic() > deadline):
            raise UserError(
                f"Rank {', '.join(map(str, blind))} cannot see {file.parent}. On several machines, output_dir must be "
                "on storage that they share, mounted at the same path on each."
            )
        time.sleep(0.5)


def _content(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except OSError:
        return None
