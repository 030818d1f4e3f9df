"""The limits on a row's size, on nesting and on a file's expansion. docs/data-files.md states them."""

from pathlib import Path

from lorapipe.errors import UserError

MAX_ROW_CHARACTERS = 32 * 2**20
MAX_NESTING = 64
FREE_EXPANSION = 2**30
"""Any file may expand to so many bytes."""
MAX_EXPANSION_RATIO = 200
CHECKED_AHEAD = 16 * 2**20
"""So many bytes of a file are expanded before a row is tokenized, which makes a refusal quick."""

TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row nests lists and objects deeper than the limit of {MAX_NESTING} levels"


def check_expansion(path: Path, stored: int, expanded: int) -> None:
    if expanded > max(FREE_EXPANSION, MAX_EXPANSION_RATIO * stored):
        raise UserError(
            f"{path}: {stored:,} bytes of it expand to {expanded:,} or more, past the limit of "
            f"{FREE_EXPANSION / 2**30:g} GiB or {MAX_EXPANSION_RATIO} times the size. If the data is really so "
            "repetitive, save it as uncompressed JSON Lines, or split it into smaller files."
        )
