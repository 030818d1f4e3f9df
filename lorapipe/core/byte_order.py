"""The encoding that a text file declares in its first bytes."""

import codecs

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def marked_encoding(start: bytes) -> str | None:
    return next((encoding for encoding, marks in _MARKS.items() if start.startswith(marks)), None)
