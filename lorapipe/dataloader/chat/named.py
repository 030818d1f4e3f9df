"""The chat templates that the config may name."""

from pathlib import Path

from lorapipe.core.text import detect_encoding
from lorapipe.errors import UserError, did_you_mean

_FOLDER = Path(__file__).parent / "templates"
NAMES = ("chatml", "llama3", "tulu", "alpaca")


def template_text(template: str) -> str:
    """From a name, a file, or the text itself."""
    if "{{" in template or "{%" in template:
        return template
    path = _FOLDER / f"{template.lower()}.jinja" if template.lower() in NAMES else Path(template)
    try:
        return path.read_text(encoding=detect_encoding(path.read_bytes()))
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"chat_template = '{template}' is not one of {', '.join(NAMES)}, a UTF-8 file or a template's text."
            f"{did_you_mean(template, NAMES)}"
        ) from error
