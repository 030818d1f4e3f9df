"""Failures that end in a message instead of a traceback."""

import re
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher

NAMED_ROWS = 12
"""The most rows of a step that a message names."""


class LorapipeError(Exception):
    """A failure whose message says all that there is to say."""

    exit_status = 1


class UserError(LorapipeError):
    """A mistake in the config or the data. The message names the cause and the likely fix."""

    exit_status = 2


class RewardError(UserError):
    """A reward function has failed. The weights are as the last step left them, so the run can still be saved."""


class DivergedError(LorapipeError):
    """A run's loss or weights are no longer finite."""


class StepAbandoned(LorapipeError):
    """A request to stop came while a step or an eval was still sampling, and had changed nothing."""

    def __str__(self) -> str:
        return "Stopped."


def first_line(error: object) -> str:
    """Of a library's error, for a message of ours."""
    return str(error).strip().partition("\n")[0]


def first_few(names: Sequence[str], most: int) -> str:
    """For a message: so many of the names, and the number of the others."""
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when the word is no likely slip for any choice."""
    meant = closest_spelling(word, choices)
    return f" Did you mean '{meant}'?" if meant else ""


def closest_spelling(word: str, choices: Iterable[str]) -> str | None:
    """The choice that the word is most likely a slip for. Of equals, the first."""
    slips = {choice: count for choice in choices if choice != word and (count := _slips(word, choice)) is not None}
    return min(slips, key=slips.__getitem__, default=None)


def _slips(typed: str, choice: str) -> int | None:
    """The letters that were mistyped, or None if this is another name: `grpo` for `orpo`, or `llama4` for `llama3`."""
    ours, theirs = (re.findall(r"[^\W_]+", name.casefold()) for name in (typed, choice))
    if "".join(ours) == "".join(theirs):
        return 0
    if re.sub(r"\D", "", typed) != re.sub(r"\D", "", choice):
        return None
    if "." in choice and typed.partition(".")[0] == choice.partition(".")[0] != "":
        return 2  # A file's ending is wrong or missing.
    # Words that are right say nothing of those that are not: `k_proj` is no slip for `q_proj`.
    for end in 0, -1:
        while min(len(ours), len(theirs)) > 1 and ours[end] == theirs[end]:
            del ours[end], theirs[end]
    wrong, right = "".join(ours), "".join(theirs)
    if abs(len(wrong) - len(right)) > 2:
        return None
    matched = max(
        sum(block.size for block in SequenceMatcher(None, wrong[::step], right[::step]).get_matching_blocks())
        for step in (1, -1)
    )
    count = max(len(wrong), len(right)) - matched
    if set(wrong) == set(right):  # Letters were swapped or doubled.
        allowed = 1 if len(right) < 6 else 2
    elif len(right) < 4 or (len(right) < 6 and wrong[:1] != right[:1]):  # Short names differ by as little as this.
        allowed = 0
    else:
        allowed = 1 if len(right) < 8 else 2
    return count if count <= allowed else None
