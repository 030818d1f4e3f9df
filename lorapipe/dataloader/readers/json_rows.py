"""One row's JSON, parsed so that nothing in it is lost or changed."""

import json
from typing import Any

from lorapipe.dataloader.examples import BadRowError
from lorapipe.dataloader.readers.limits import MAX_NESTING, TOO_DEEP
from lorapipe.dataloader.readers.record import NOT_UTF8, is_unicode

# By what stands where the fault is.
_ADVICE = {
    "'": "write it with json.dumps, not as Python prints it",
    "```": "remove the Markdown code fence",
    **dict.fromkeys(("//", "/*", "#"), "JSON has no comments"),
}


class WrittenFloat(float):
    """Remembers its spelling: an answer of `1.50` is trained as that, not as `1.5`."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise BadRowError(f"the key {key!r} occurs twice in one object")
            seen.add(key)
    return fields


DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=WrittenFloat, strict=False)


def parse_json(text: str) -> Any:
    try:
        value = DECODER.decode(text)
    except RecursionError:
        raise BadRowError(TOO_DEEP) from None
    except ValueError as error:
        raise BadRowError(not_json(error) if is_unicode(text) else NOT_UTF8) from None
    check_row(text, value)
    return value


def check_row(text: str, value: Any) -> None:
    if not is_unicode(text):
        raise BadRowError(NOT_UTF8)
    if text.count("[") + text.count("{") > MAX_NESTING and _is_too_deep(value):
        raise BadRowError(TOO_DEEP)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return False
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return True


def not_json(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {syntax_fault(error)} (column {error.colno})"
    return f"not valid JSON: {error}"


def syntax_fault(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    advice = next((f"; {advice}" for start, advice in _ADVICE.items() if found.startswith(start)), "")
    if found.startswith(("}", "]")) and error.doc[: error.pos].rstrip().endswith(","):
        advice = "; remove the comma before it"
    return f"{error.msg.removesuffix(' at')} at {repr(found) if found else 'its end'}{advice}"
