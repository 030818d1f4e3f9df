"""A row as text, with the places of what is to be trained."""

from dataclasses import dataclass, field

from lorapipe.dataloader.examples import Span


@dataclass(frozen=True)
class Reply:
    start: int
    end: int
    stop: str
    """The token that ends it; empty when the template has none."""


@dataclass
class Rendered:
    text: str
    replies: list[Reply]
    """Those to train."""
    notes: list[str] = field(default_factory=list)
    flagged: list[Span] = field(default_factory=list)
    """Other text that the data says to train."""
    masked: list[Span] = field(default_factory=list)
    """Text that the data says not to train, which wins over the rest."""
