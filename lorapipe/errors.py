"""Failures that end in a message instead of a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class LorapipeError(Exception):
    """A failure whose message says all that there is to say."""

    exit_status = 1


class UserError(LorapipeError):
    """A mistake in the config or the data. The message names the cause and the likely fix."""

    exit_status = 2


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no choice is close."""
    matches = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""
