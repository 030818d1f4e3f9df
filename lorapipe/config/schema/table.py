"""The base of every table in the config file."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

DtypeName = Literal["float32", "bfloat16", "float16"]


class Table(BaseModel):
    """A key's docstring is its entry in the config reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, protected_namespaces=()
    )
