"""Fields that say whether something is trained. Each is honoured or refused, wherever it stands."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from lorapipe.dataloader.examples import BadRowError, Span, excerpt
from lorapipe.dataloader.formats.fields import Fields, from_json, is_blank

FACTORS = frozenset({"weight", "loss_scale", "sample_weight", "example_weight"})
"""They multiply a loss, so 1 does not ask for a question to be trained."""
TRAINED_IF = {
    **dict.fromkeys(sorted(FACTORS), True),
    **dict.fromkeys(("train", "training", "trainable", "is_trainable", "should_train", "do_train", "learn"), True),
    **dict.fromkeys(("loss", "loss_weight", "loss_mask", "step_loss_mask", "has_loss", "compute_loss"), True),
    **dict.fromkeys(("masked", "is_masked", "no_loss", "skip_loss", "ignore_loss"), False),
}
DETAIL_NAMES = ("train_detail", "train_details")
_ROLES = {
    "media": r"(image|img|picture|photo|video|audio|attachment)s?(_?(url|path|file|bytes|base64|data|\d+)s?)?"
    r"|pixel_values",
    "verdict": r"(is_|kto_)?(label|liked|thumbs?(_up)?|desirable|preferred|chosen|good|correct|feedback)|kto_tag",
    "objection": r"(is_)?(disliked|thumbs?_down|undesirable|rejected|bad|incorrect)",
    "exclusion": r"(is_|should_)?(skip|ignored?|excluded?)(_(from|in|for)_.+)?|(do_not|dont|no|skip)_(train|learn).*",
    "mask": r"(.+_)?mask(s|ed)?(_.+)?",
    "flag": r"(.+_)?(loss|weights?|train|trained|training|trainable|train_details?)|(loss|train)_.+",
}
"""Names that other trainers give a meaning, or that plainly have one."""
_BAD_VERDICTS = frozenset({"-1", "bad", "down", "thumbs_down", "dislike", "disliked", "undesirable", "rejected"})
_GOOD_VERDICTS = frozenset({"good", "up", "thumbs_up", "like", "liked", "desirable", "chosen"})
_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def take_flag(fields: Fields) -> bool | None:
    """Whether the flags among these fields have it trained, or None if there are none."""
    said = set()
    for key in [key for key in fields.left if key in TRAINED_IF]:
        if not is_blank(value := fields.peek(key)):
            if (number := _number(value)) not in (0, 1):
                raise _refusal(fields, key, "its value must be 0 or 1, or false or true")
            said.add(bool(number) == TRAINED_IF[key])
        fields.take(key)
    return all(said) if said else None


def take_masked_spans(fields: Fields, text: str) -> list[Span] | None:
    """What Axolotl's `train_detail` leaves untrained: all but the ranges with `train`, whose ends are inclusive."""
    details = from_json(fields.take(*DETAIL_NAMES), "'train_detail'")
    if not details:
        return None
    trained = []
    for detail in details if isinstance(details, list) else [details]:
        match detail:
            case {"begin_offset": int(start), "end_offset": int(last), "train": flag} if 0 <= start <= last <= len(
                text
            ) and _number(flag) in (0, 1):
                trained += [(start, min(last + 1, len(text)))] if _number(flag) else []
            case _:
                raise BadRowError(
                    f"each entry of 'train_detail' needs 'train', and a 'begin_offset' and an 'end_offset' within "
                    f"the text's {len(text)} characters, and one is {excerpt(detail, 90)}"
                )
    masked, at = [], 0
    for start, end in [*sorted(trained), (len(text), len(text))]:
        masked += [(at, start)] if at < start else []
        at = max(at, end)
    return masked


def take_verdict(fields: Fields) -> bool:
    """Whether the row's reply was liked."""
    keys = ["label"] if "label" in fields else [key for key in fields.left if _role_of(key) in ("verdict", "objection")]
    if len(keys) != 1:
        found = " and ".join(repr(fields.left[key]) for key in keys)
        raise BadRowError(f"the row needs one 'label' that is true or false, and has {found or 'none'}")
    name, value = fields.left[keys[0]], fields.take(keys[0])
    word = "_".join(str(value).casefold().split())
    if _number(value) == 1 or word in _GOOD_VERDICTS:
        return _role_of(keys[0]) == "verdict"
    if _number(value) in (0, -1) or word in _BAD_VERDICTS:
        return _role_of(keys[0]) == "objection"
    raise BadRowError(f"{name!r} must be true or false, and is {excerpt(value)}")


def refuse_bad_verdict(fields: Fields, reply: str) -> None:
    """A label that merely repeats the reply is a class, not a verdict."""
    for key in [key for key in fields.left if _role_of(key) in ("verdict", "objection")]:
        value = fields.peek(key)
        if _role_of(key) == "objection":
            is_bad = _number(value) == 1
        else:
            is_bad = _number(value) == 0 or str(value).strip().casefold() in _BAD_VERDICTS
        if is_bad and str(value).casefold() != reply.strip().casefold():
            raise _refusal(
                fields,
                key,
                "that marks the reply as a bad one. KTO learns from a 'label' on each row: add [rl] with "
                "method = 'kto'. Or on_bad_row = 'skip' keeps only the liked rows",
            )


def refuse_unsafe(fields: Fields) -> None:
    """Of the fields that are left, those that could change what is trained."""
    for key in fields.left:
        value, role = fields.peek(key), _role_of(key)
        holds_bytes = isinstance(value.get("bytes") if isinstance(value, dict) else value, bytes)
        if holds_bytes or (role == "media" and not is_blank(value) and value != "[]" and _number(value) is None):
            raise _refusal(fields, key, "only text can be trained on, so the text would be trained without it")
        if role in ("exclusion", "mask", "flag") and _could_leave_out(value, role):
            raise _refusal(fields, key, "it is unclear what that leaves out. Say it with a 'weight' of 0 or 1")


@lru_cache(maxsize=4096)
def _role_of(key: str) -> str | None:
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, key)), None)


def _could_leave_out(value: Any, role: str) -> bool:
    """Whether 1 means masked or trained differs from trainer to trainer, so no value of a mask is safe."""
    if isinstance(value, list):
        return any(isinstance(item, dict | list) or _could_leave_out(item, "mask") for item in value)
    if isinstance(value, str) and value.casefold() in ("assistant", "gpt"):
        return role == "mask"
    return _number(value) not in (None, {"exclusion": 0, "flag": 1}.get(role))


def _number(value: Any) -> float | None:
    """In a CSV, numbers and truth values are text."""
    if isinstance(value, str):
        value = _TRUTH.get(value.strip().casefold(), value.replace(",", "."))
    with suppress(TypeError, ValueError, OverflowError):
        return None if is_blank(value) else float(value)
    return None


def _refusal(fields: Fields, key: str, cause: str) -> BadRowError:
    return BadRowError(
        f"{fields.left[key]!r} is {excerpt(fields.peek(key))}, and {cause}. "
        f"If that field says nothing about training, set ignore_columns = [{fields.path(key)!r}]"
    )
