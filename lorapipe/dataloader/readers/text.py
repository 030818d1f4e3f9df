"""A text file is one document, read in pieces so that its size does not matter."""

import re
from collections.abc import Iterator
from pathlib import Path

from lorapipe.dataloader.examples import BadRowError, Document
from lorapipe.dataloader.readers.files import open_text
from lorapipe.dataloader.readers.record import NOT_UTF8, Record
from lorapipe.errors import UserError

PIECE_CHARACTERS = 2**18

# Places that no token spans, best first.
_BOUNDARIES = (re.compile(r"(?<=[^\W\d_])(?= [^\W\d_])"), re.compile(r"(?<=\w)(?=\s)|(?<=\w)(?=[^\w'])"))
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def read_text(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        text, line, begins = file.read(PIECE_CHARACTERS), 1, True
        while text:
            ahead = file.read(PIECE_CHARACTERS)
            if len(ahead) < PIECE_CHARACTERS:
                text, ahead = text + ahead, ""
            cut = first_boundary(ahead)
            text, ahead = text + ahead[:cut], ahead[cut:]
            if fault := _NOT_TEXT.search(text):
                line += text.count("\n", 0, fault.start())
                cause = "it holds a NUL character, as no text does" if fault.group() == "\0" else NOT_UTF8
                raise UserError(f"{path}, line {line}: {cause}.")
            yield Record(f"{path}, line {line}", Document(text, begins, ends=not ahead), len(text))
            text, line, begins = ahead, line + text.count("\n"), False


def read_lines(path: Path) -> Iterator[Record]:
    """Where a text file holds prompts, each line is one."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                row = BadRowError(NOT_UTF8) if _NOT_TEXT.search(line) else line.strip()
                yield Record(f"{path}, line {number}", row, len(line))


def first_boundary(text: str) -> int:
    return next((match.start() for boundary in _BOUNDARIES if (match := boundary.search(text))), 0)
