"""From raw values to a `Config`, leaving out what is wrong so that the rest can still be checked."""

import contextlib
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from lorapipe.config.findings import Findings, show
from lorapipe.config.schema import Config
from lorapipe.config.shapes import Shape, config_shape, dotted, header
from lorapipe.config.unknown_keys import report_unknown_key
from lorapipe.errors import did_you_mean


def validate(values: dict[str, Any], findings: Findings) -> Config:
    """Defaults or stand-ins take the place of bad values, whose keys `findings` then holds as unreadable."""
    values = _read(values, config_shape(), "", findings)
    while True:
        try:
            return Config.model_validate(values)
        except ValidationError as error:
            # A union fails once for each member, and a list fails again for each bad item.
            problems = {_key_of(problem, values): problem for problem in reversed(error.errors())}
        before = repr(values)
        for names, problem in problems.items():
            if not any(len(other) > len(names) and other[: len(names)] == names for other in problems):
                _set_aside(values, names, problem, findings)
        if repr(values) == before:
            raise findings.error()


def _read(value: Any, shape: Shape, key: str, findings: Findings) -> Any:
    """Read what is only spelled oddly, and drop unknown keys."""
    if isinstance(value, dict) and shape.is_table_list:
        findings.mistake(f"{key} is a list of tables. Write [[{key}]], in double brackets.", key)
        for name in [name for name in findings.origins if name.startswith(f"{key}.")]:
            findings.origins[name.replace(key, f"{key}.0", 1)] = findings.origins[name]
        value = [value]
    if isinstance(value, dict) and shape.takes("object"):
        table = {}
        for name, item in value.items():
            if inner := shape.child(name):
                table[name] = _read(item, inner, dotted(key, name), findings)
            elif shape.keys:
                report_unknown_key(key, name, findings)
        return table
    if isinstance(value, list) and shape.takes("array") and shape.item:
        return [_read(item, shape.item, dotted(key, index), findings) for index, item in enumerate(value)]
    if isinstance(value, bool) and not shape.takes("boolean"):
        return _Unwanted(value)
    return _unquote(value, shape) if isinstance(value, str) else value


class _Unwanted:
    """A boolean where none belongs. Unwrapped, pydantic would read it as 0 or 1."""

    def __init__(self, value: bool) -> None:
        self.value = value

    def __repr__(self) -> str:
        return show(self.value)


def _unquote(text: str, shape: Shape) -> Any:
    if shape.takes("boolean") and text.strip().lower() in ("true", "false"):
        return text.strip().lower() == "true"
    if shape.takes("integer", "number"):
        for number in (int, float):
            with contextlib.suppress(ValueError):
                return number(text)
    return text


def _key_of(problem: ErrorDetails, values: dict[str, Any]) -> tuple[str | int, ...]:
    """The key that the user would name: pydantic's location goes on into unions and lists of plain values."""
    names: list[str | int] = []
    shape = config_shape()
    value: Any = values
    for name in problem["loc"]:
        is_table = isinstance(value, dict) and shape.takes("object")
        if not (is_table or (isinstance(value, list) and shape.is_table_list)) or not (inner := shape.child(str(name))):
            break
        names.append(name)
        shape, value = inner, value.get(name) if is_table else value[name]
    return tuple(names)


def _set_aside(values: dict[str, Any], names: tuple[str | int, ...], problem: ErrorDetails, findings: Findings) -> None:
    if not names:
        findings.mistake(problem["msg"].removeprefix("Value error, "))
        return
    holder: Any = values
    parent = config_shape()
    for name in names[:-1]:
        holder, parent = holder[name], parent.child(str(name)) or parent
    name, key = names[-1], ".".join(map(str, names))
    shape = parent.child(str(name)) or parent
    if problem["type"] == "missing":
        findings.reject(key, _missing(key, shape))
    else:
        findings.reject(key, _wrong(key, holder[name], shape, problem))
    if isinstance(holder, list) or name in parent.required:
        holder[name] = _stand_in(shape)
    else:
        del holder[name]


def _missing(key: str, shape: Shape) -> str:
    if shape.is_table_list and shape.item:
        return f"{key} is missing. Add a [[{key}]] table with a {' and a '.join(shape.item.required)}."
    return f"{key} is missing. It takes {shape.describe()}. {shape.schema.get('description', '')}".rstrip()


def _wrong(key: str, value: Any, shape: Shape, problem: ErrorDetails) -> str:
    if problem["type"] == "value_error":
        return f"{key} = {show(value)}: {problem['msg'].removeprefix('Value error, ')}"
    if shape.keys:
        keys = ", ".join(list(shape.keys)[:3])
        return f"{key} must be a table. Write {header(key)} on a line of its own, and below it keys such as {keys}."
    hint = ""
    if isinstance(value, str) and shape.takes("array") and not shape.is_table_list and not shape.takes("integer"):
        hint = f" Put it in brackets, item by item: {show(value.replace(',', ' ').split())}."
    elif isinstance(value, str):
        hint = did_you_mean(value.lower(), [choice for choice in shape.choices if isinstance(choice, str)])
    elif shape.takes("string") and not shape.choices and not isinstance(value, list | dict | _Unwanted):
        hint = " Put it in quotes."
    return f"{key} = {show(value)} must be {shape.describe()}.{hint}"


def _stand_in(shape: Shape) -> Any:
    if shape.is_table_list and shape.item:
        return [_stand_in(shape.item)]
    if shape.keys:
        return {name: _stand_in(shape.keys[name]) for name in shape.required}
    return shape.choices[0] if shape.choices else "?"
