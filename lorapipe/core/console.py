"""The terminal. Modules log through `logging.getLogger(__name__)`, and progress bars draw on `console`."""

from rich.console import Console

# Paths and rows of data pass through here, and must never be read as markup.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
