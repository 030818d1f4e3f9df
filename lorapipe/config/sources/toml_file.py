"""Reading a config file as people save and type it."""

import re
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from lorapipe.config.findings import Findings
from lorapipe.config.key_types import dotted
from lorapipe.core.text import detect_encoding
from lorapipe.errors import UserError, did_you_mean

MAX_BYTES = 1 << 20
MAX_NESTING = 32

_IN_STRING = "\0"
_UNDECODED = "\N{REPLACEMENT CHARACTER}"
_SMART_QUOTES = re.compile("[\u2018-\u201f\u00ab\u00bb]")
_FENCE = "this is a Markdown fence, copied with the config. Remove it, and the one at the end."
_NAME = r"""(?:[\w-]+|"[^"\n]*"|'[^'\n]*')"""
_KEY = rf"{_NAME}(?:\s*\.\s*{_NAME})*"
_HEADER = re.compile(rf"\s*(\[\[?)\s*({_KEY})\s*\]\]?\s*(?:#.*)?$")
_ASSIGNMENT = re.compile(rf"\s*({_KEY})\s*[=:]\s*(.*)")
_STRING_OR_COMMENT = re.compile(
    r"""(?sx)  "{3} (?: \\. | [^\\] )*? "{3,5}  |  '{3} .*? '{3,5}
            |  " (?: \\[^\n] | [^"\\\n] )* "    |  ' [^'\n]* '    |  [#] [^\n]*"""
)


@dataclass(frozen=True)
class _Statement:
    """A table's header or the first line of an assignment."""

    key: str
    number: int
    line: str
    is_whole: bool


def read_text(path: Path) -> str:
    """The file in any Unicode encoding, with plain newlines."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError as error:
        neighbours = (other.name for other in path.parent.glob("*.*"))
        raise UserError(f"{path}: no such file.{did_you_mean(path.name, neighbours)}") from error
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise UserError(f"{path}: a config file may hold 1 MiB at most. Is this the right file?")
    text = data.decode(detect_encoding(data), errors="replace")
    # Marks are left inside when files are joined; some old tools end a file with Ctrl-Z or padding.
    text = re.sub("(?m)^\ufeff+", "", re.sub("\r+\n|\r", "\n", text)).rstrip("\x1a\0")
    if "\0" in text:
        raise UserError(f"{path}: this is not a text file. Is it the right one?")
    return text


def pasting_fault(text: str) -> str | None:
    """Why JSON or YAML that was copied from a page or a chat may fail to parse, with the line."""
    for number, line in enumerate(text.split("\n"), start=1):
        if line.lstrip().startswith("```"):
            return f"line {number}: {_FENCE}"
        if re.search(r"(^\s*|:)\xa0", line):
            return f"line {number}: this has a no-break space. Type the line again."
    return None


def parse_toml(text: str, findings: Findings) -> dict[str, Any]:
    """The file's values, without the lines that are not TOML. Raises when the rest cannot be trusted either."""
    lines = text.split("\n")
    for match in _STRING_OR_COMMENT.finditer(text):
        # Another encoding does no harm in a comment.
        if _UNDECODED in match[0] and not match[0].startswith("#"):
            number = text.count("\n", 0, text.index(_UNDECODED, match.start())) + 1
            findings.mistakes.append((number, "some characters are not UTF-8. Save the file as UTF-8."))
            break
    for statement in _statements(text, findings):
        first = findings.origins.setdefault(statement.key, statement.number)
        if not statement.is_whole:
            continue
        if problem := _problem(statement.line):
            findings.mistakes.append((statement.number, problem))
            findings.unreadable.add(statement.key)
        elif first != statement.number:
            problem = f"{statement.key} is already set on line {first}. Remove one of the two."
            findings.mistakes.append((statement.number, problem))
        if problem:
            lines[statement.number - 1] = ""
    try:
        return tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        if place := re.search(r"at line (\d+)", str(error)):
            findings.mistakes.append((int(place[1]), _explain(lines[int(place[1]) - 1], error)))
        else:
            findings.mistakes.append((None, f"{error}. A quote or a bracket is never closed."))
        raise findings.error() from error


def _statements(text: str, findings: Findings) -> Iterator[_Statement]:
    """`tomllib` keeps no line numbers and stops at the first error, so the lines are also told apart here."""
    bare_text = _STRING_OR_COMMENT.sub(lambda match: f"\n{_IN_STRING}" * match[0].count("\n"), text)
    bare_lines = bare_text.split("\n")
    table, depth, entries = "", 0, Counter[str]()
    for number, (line, bare) in enumerate(zip(text.split("\n"), bare_lines, strict=True), start=1):
        is_continued = depth > 0 or bare.startswith(_IN_STRING)
        if depth + _deepest(bare) > MAX_NESTING:
            findings.mistakes.append((number, f"Values may be nested {MAX_NESTING} deep at most."))
            raise findings.error()
        depth = max(0, depth + len(re.findall(r"[\[{]", bare)) - len(re.findall(r"[\]}]", bare)))
        if is_continued:
            continue
        if match := _HEADER.match(line):
            table = _table_name(_plain(match[2]), entries, is_entry=match[1] == "[[")
            yield _Statement(table, number, line, is_whole=False)
        elif match := _ASSIGNMENT.match(line):
            goes_on = depth > 0 or "".join(bare_lines[number : number + 1]).startswith(_IN_STRING)
            yield _Statement(dotted(table, _plain(match[1])), number, line, is_whole=not goes_on)


def _deepest(bare: str) -> int:
    return max(accumulate((character in "[{") - (character in "]}") for character in f" {bare}"))


def _plain(key: str) -> str:
    return ".".join(name.strip("'\"") for name in re.findall(_NAME, key))


def _table_name(name: str, entries: Counter[str], *, is_entry: bool) -> str:
    if is_entry:
        entries[name] += 1
    first, dot, rest = name.partition(".")
    return f"{first}.{entries[first] - 1}{dot}{rest}" if entries[first] else name


def _problem(line: str) -> str | None:
    try:
        tomllib.loads(line)
    except ValueError as error:
        return _explain(line, error)
    return None


def _explain(line: str, error: ValueError) -> str:
    shown = line.strip(" \t")
    return f"{shown if len(shown) <= 120 else shown[:120] + '...'}: {_cause(line, error)}"


def _cause(line: str, error: ValueError) -> str:
    reason = re.sub(r" \(at .*\)$", "", str(error))
    bare = _STRING_OR_COMMENT.sub("", line)
    if _SMART_QUOTES.search(bare):
        return "these are smart quotes, as a word processor types them. Use straight ones: ' or \"."
    if _UNDECODED in bare:
        return "some characters are not UTF-8, and may be smart quotes. Use straight quotes, and save as UTF-8."
    if odd := next((c for c in bare if not c.isascii() and not c.isalnum()), None):
        return f"TOML does not allow the character {unicodedata.name(odd, ascii(odd))} here. Type the line again."
    if re.search(r'"[^"]*\\', line) and re.search("[Ee]scape|hex|Unterminated", reason):
        return "in double quotes a backslash begins an escape. Put a Windows path in single quotes, or use /."
    if "twice" in reason or "overwrite" in reason:
        return "this is already set above. Join the two, or for a list of datasets write [[datasets]] each time."
    if "Unclosed" in reason and not bare.lstrip().startswith("{"):
        return "a comma or a closing bracket is missing, here or just above. An inline { table } takes one line."
    if bare.lstrip().startswith("```"):
        return _FENCE
    if bare.lstrip().startswith((";", "//")):
        return "a comment begins with #."
    if match := _ASSIGNMENT.match(line):
        return _cause_in_assignment(match[1], match[2].partition(" #")[0].strip(), bare) or f"{reason}."
    return f"this is not TOML ({reason}). A line is `key = value`, a [table] or a # comment."


def _cause_in_assignment(key: str, value: str, bare: str) -> str | None:
    if "=" not in bare.partition(":")[0]:
        return "TOML sets a key with =, not with a colon as YAML and JSON do."
    if value.lower() in ("true", "false"):
        return f"write {value.lower()} in lower case."
    if value.lower() in ("", "none", "null"):
        return "TOML has no empty value. Leave the line out to get the default."
    if re.search("['\"]", bare):
        return "a quote is not closed, or is closed with the other kind."
    if re.search(r"[,;]\s*$|\s(;|//)", bare):
        return "nothing but a # comment may follow the value."
    if re.fullmatch(r"[-+]?[\d.,][\d., ]*([eE][-+]?\d+)?", value):
        return "write a number as 4096, 0.5 or 2e-4: no comma, space or leading 0, and digits around a point."
    if value[0] in "[{":
        return "items take commas between them, and text takes quotes: ['a', 'b'] or {key = 'a'}."
    if value[0] not in "'\"":
        return f"text takes quotes: {key} = '{value}'."
    return None
