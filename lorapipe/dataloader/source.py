"""Where rows come from, and how they are to be read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lorapipe.objectives import RowKind


@dataclass(frozen=True)
class Source:
    """A `[[datasets]]` entry has one source, or as many as its Axolotl file lists."""

    path: str
    dataset_type: str | None = None
    """One of the config's, or `alpaca` or `completion` from an Axolotl file."""
    columns: Mapping[str, str] = field(default_factory=dict)
    ignore_columns: tuple[str, ...] = ()
    roles: Mapping[str, str] = field(default_factory=dict)
    """Further names for the roles, in lower case."""
    split: str | None = None
    subset: str | None = None
    revision: str | None = None
    hub_files: tuple[str, ...] = ()
    chat_template: str | None = None
    """The template's text. Default: the tokenizer's."""
    train_on: str = "assistant"
    rows: RowKind = RowKind.SEQUENCES
    """Prompts and labelled rows are read in ways of their own. Pairs are known by their columns."""
