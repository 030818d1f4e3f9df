"""The encoding of a text file that a user has saved, and of those that users will open."""

import json
from collections.abc import Iterable
from typing import Any

import chardet

SAMPLE_BYTES = 4096

# A wrong guess at a legacy code page would go unnoticed. Such a file is read as UTF-8, and its bad lines are named.
_UNICODE = ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def detect_encoding(start: bytes) -> str:
    """The codec for a file that begins with these bytes. It drops a byte-order mark."""
    # Not `json.detect_encoding`, which takes unmarked UTF-16 for UTF-8 when it begins with a smart quote.
    found = chardet.detect(
        start[:SAMPLE_BYTES],
        include_encodings=_UNICODE,
        no_match_encoding=None,
        empty_input_encoding=None,
        compat_names=False,
    )
    return found["encoding"] or "utf-8-sig"


def json_lines(values: Iterable[Any]) -> bytes:
    """Any language stays legible. What a terminal would obey, or a reader take for a line's end, is escaped."""
    lines = (json.dumps(value, ensure_ascii=False) for value in values)
    legible = ("".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in line) for line in lines)
    return "".join(f"{line}\n" for line in legible).encode()
