"""Whether several machines share `output_dir`, found out before hours go into tokenizing and loading."""

import secrets
from contextlib import suppress
from pathlib import Path

from lorapipe.errors import UserError
from lorapipe.ranks import Ranks
from lorapipe.saver.storage import require_shared


def check_output_dir_is_shared(output_dir: Path, ranks: Ranks) -> None:
    """Collective."""
    if sum(ranks.gather(ranks.is_local_main)) == 1:
        return
    probe = ranks.decide(lambda: _write_probe(output_dir))
    try:
        require_shared(probe, ranks)
    finally:
        if ranks.is_main:
            with suppress(OSError):
                probe.unlink()


def _write_probe(output_dir: Path) -> Path:
    probe = output_dir.absolute() / f".probe-{secrets.token_hex(8)}"
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
        probe.write_text(probe.name)
    except OSError as error:
        raise UserError(f"output_dir = '{output_dir}' cannot be written to: {error.strerror or error}.") from error
    return probe
