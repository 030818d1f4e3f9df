"""The terminal. Modules log through `logging.getLogger(__name__)`, and progress bars draw on `console`."""

from rich.console import Console


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit. A run whose reader has gone must still save."""
        self.quiet = True


# Paths and rows of data pass through here, and must never be read as markup.
console = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
