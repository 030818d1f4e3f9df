"""Keeping a user's text from being obeyed by a terminal."""

import unicodedata


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that a terminal obeys none of them."""
    if text.isprintable():
        return text
    return "".join(ascii(character)[1:-1] if _is_control(character) else character for character in text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n")


def _is_control(character: str) -> bool:
    if character in "\n\t":
        return False
    reorders = unicodedata.bidirectional(character) in ("LRO", "RLO", "LRE", "RLE", "LRI", "RLI", "FSI")
    return reorders or unicodedata.category(character) in ("Cc", "Cs")
