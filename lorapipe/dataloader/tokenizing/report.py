"""What happened to a dataset's rows on their way to tokens. It is stored with them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

_EXAMPLES = 5


@dataclass
class Report:
    read: int = 0
    truncated: int = 0
    replies_without_stop: int = 0
    shapes: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    """Rows, by the reason."""
    notes: Counter[str] = field(default_factory=Counter)
    """Oddities of the rows that were kept."""
    stop_tokens: Counter[str] = field(default_factory=Counter)
    unused_columns: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """The place and the cause of the first few bad rows."""
    template_date: str = ""
    """The date that the chat template writes, if it writes one."""

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Report":
        fields: dict[str, Any] = {k: Counter(v) if isinstance(v, dict) else v for k, v in stored.items()}
        return cls(**fields)

    def add(self, other: "Report") -> None:
        self.read += other.read
        self.truncated += other.truncated
        self.replies_without_stop += other.replies_without_stop
        self.shapes.update(other.shapes)
        self.dropped.update(other.dropped)
        self.notes.update(other.notes)
        self.stop_tokens.update(other.stop_tokens)
        self.unused_columns = sorted({*self.unused_columns, *other.unused_columns})
        self.skipped = (self.skipped + other.skipped)[:_EXAMPLES]
        self.template_date = self.template_date or other.template_date
