"""The base of every table in the config file."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

DtypeName = Literal["float32", "bfloat16", "float16"]


class Table(BaseModel):
    """A key's docstring is its entry in the config reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, protected_namespaces=()
    )

    def with_keys(self, keys: dict[str, Any]) -> Self:
        """A copy with some dotted keys set. Their values are not checked."""
        table = self
        for key, value in keys.items():
            name, _, rest = key.partition(".")
            table = table.model_copy(update={name: getattr(table, name).with_keys({rest: value}) if rest else value})
        return table
