"""The terminal. Modules log through `logging.getLogger(__name__)`, and progress bars draw on `console`."""

from typing import Any

from rich.console import Console
from rich.text import Text

from lorapipe.core.escaping import printable


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Every plain string that is printed comes through here. A `Text` is its maker's to escape."""
        return super().render_str(printable(text), **options)

    def on_broken_pipe(self) -> None:
        """Rich would exit. A command whose reader has gone must still finish its work."""
        self.quiet = True


# Paths and rows of data pass through here, and must never be read as markup.
console = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
