"""From raw values to a `Config`, leaving out what is wrong so that the rest can still be checked."""

import contextlib
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from lorapipe.config.diagnostics.unknown_keys import report_unknown_key
from lorapipe.config.findings import Findings, show
from lorapipe.config.key_types import KeyType, config_type, dotted, header
from lorapipe.config.schema import Config
from lorapipe.errors import did_you_mean

_OTHER_NAMES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "adamw_torch": "adamw",
    "adamw_torch_fused": "adamw",
    "adamw_bnb_8bit": "adamw8bit",
    "paged_adamw_32bit": "paged_adamw",
}
"""Other trainers' names for our values."""


def validate(values: dict[str, Any], findings: Findings, schema: type[Config] = Config) -> Config:
    """Defaults or stand-ins take the place of bad values, whose keys `findings` then holds as unreadable."""
    values = _read(values, config_type(), "", findings)
    while True:
        try:
            return schema.model_validate(values)
        except ValidationError as error:
            # A union fails once for each member, and a list fails again for each bad item.
            problems = {_key_of(problem, values): problem for problem in reversed(error.errors())}
        before = repr(values)
        for names, problem in problems.items():
            if not any(len(other) > len(names) and other[: len(names)] == names for other in problems):
                _set_aside(values, names, problem, findings)
        if repr(values) == before:
            raise findings.error()


def _read(value: Any, key_type: KeyType, key: str, findings: Findings) -> Any:
    """Read what is only spelled oddly, and drop unknown keys."""
    if isinstance(value, dict) and key_type.is_table_list:
        findings.mistake(f"{key} is a list of tables. Write [[{key}]], in double brackets.", key)
        for name in [name for name in findings.origins if name.startswith(f"{key}.")]:
            findings.origins[name.replace(key, f"{key}.0", 1)] = findings.origins[name]
        value = [value]
    if isinstance(value, dict) and key_type.takes("object"):
        table = {}
        for name, item in value.items():
            if inner := key_type.child(name):
                table[name] = _read(item, inner, dotted(key, name), findings)
            elif key_type.keys:
                report_unknown_key(key, name, findings)
        return table
    if isinstance(value, list) and key_type.takes("array") and key_type.item:
        return [_read(item, key_type.item, dotted(key, index), findings) for index, item in enumerate(value)]
    if isinstance(value, bool) and not key_type.takes("boolean"):
        return _Unwanted(value)
    return _unquote(value, key_type) if isinstance(value, str) else value


class _Unwanted:
    """A boolean where none belongs. Unwrapped, pydantic would read it as 0 or 1."""

    def __init__(self, value: bool) -> None:
        self.value = value

    def __repr__(self) -> str:
        return show(self.value)


def _unquote(text: str, key_type: KeyType) -> Any:
    if key_type.takes("boolean") and text.strip().lower() in ("true", "false"):
        return text.strip().lower() == "true"
    if key_type.takes("integer", "number"):
        for number in (int, float):
            with contextlib.suppress(ValueError):
                return number(text)
    return text


def _key_of(problem: ErrorDetails, values: dict[str, Any]) -> tuple[str | int, ...]:
    """The key that the user would name: pydantic's location goes on into unions and lists of plain values."""
    names: list[str | int] = []
    key_type = config_type()
    value: Any = values
    for name in problem["loc"]:
        is_table = isinstance(value, dict) and key_type.takes("object")
        is_table_list = isinstance(value, list) and key_type.is_table_list
        if not (is_table or is_table_list) or not (inner := key_type.child(str(name))):
            break
        names.append(name)
        key_type, value = inner, value.get(name) if is_table else value[name]
    return tuple(names)


def _set_aside(values: dict[str, Any], names: tuple[str | int, ...], problem: ErrorDetails, findings: Findings) -> None:
    if not names:
        findings.mistake(problem["msg"].removeprefix("Value error, "))
        return
    holder: Any = values
    parent = config_type()
    for name in names[:-1]:
        holder, parent = holder[name], parent.child(str(name)) or parent
    name, key = names[-1], ".".join(map(str, names))
    key_type = parent.child(str(name)) or parent
    if problem["type"] == "missing":
        findings.reject(key, _missing(key, key_type))
    else:
        findings.reject(key, _wrong(key, holder[name], key_type, problem))
    if isinstance(holder, list) or name in parent.required:
        holder[name] = _stand_in(key_type)
    else:
        holder.pop(name, None)  # A key that only the chosen objective requires may be missing.


def _missing(key: str, key_type: KeyType) -> str:
    if key_type.is_table_list and key_type.item:
        return f"{key} is missing. Add a [[{key}]] table with a {' and a '.join(key_type.item.required)}."
    return f"{key} is missing. It takes {key_type.describe()}. {key_type.schema.get('description', '')}".rstrip()


def _wrong(key: str, value: Any, key_type: KeyType, problem: ErrorDetails) -> str:
    if problem["type"] == "value_error":
        return f"{key} = {show(value)}: {problem['msg'].removeprefix('Value error, ')}"
    if key_type.keys:
        keys = ", ".join(list(key_type.keys)[:3])
        return f"{key} must be a table. Write {header(key)} on a line of its own, and below it keys such as {keys}."
    hint = ""
    takes_words = key_type.takes("array") and not key_type.is_table_list and not key_type.takes("integer")
    if isinstance(value, str) and takes_words:
        hint = f" Put it in brackets, item by item: {show(value.replace(',', ' ').split())}."
    elif isinstance(value, str):
        choices = [choice for choice in key_type.choices if isinstance(choice, str)]
        ours = _OTHER_NAMES.get(value.lower())
        hint = f" Did you mean '{ours}'?" if ours in choices else did_you_mean(value, choices)
    elif key_type.takes("string") and not key_type.choices and not isinstance(value, list | dict | _Unwanted):
        hint = " Put it in quotes."
    return f"{key} = {show(value)} must be {key_type.describe()}.{hint}"


def _stand_in(key_type: KeyType) -> Any:
    if key_type.is_table_list and key_type.item:
        return [_stand_in(key_type.item)]
    if key_type.keys:
        return {name: _stand_in(key_type.keys[name]) for name in key_type.required}
    return key_type.choices[0] if key_type.choices else "?"
