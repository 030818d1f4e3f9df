"""Rows that are already tokenized."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lorapipe.core.batch import IGNORED
from lorapipe.dataloader.examples import BadRowError, Tokens, excerpt
from lorapipe.dataloader.formats.fields import Fields, from_json

_LOSS_MASKS = (
    *("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask"),
    *("loss_mask", "loss_masks", "label_mask", "labels_mask", "response_mask"),
)
_PACKED = "the row holds several sequences packed together ({}). Give each a row of its own; lorapipe packs them itself"


def take_tokens(fields: Fields) -> tuple[Tokens, ...]:
    _refuse_packed(fields)
    sides = ("", "rejected_") if "rejected_input_ids" in fields else ("",)
    prompt = _take_integers(fields, "prompt_input_ids") if "prompt_input_ids" in fields else None
    sequences = [_take_side(fields, side) for side in sides]
    return tuple(sequence if prompt is None else _after(prompt, sequence) for sequence in sequences)


def _take_side(fields: Fields, side: str) -> Tokens:
    input_ids = _take_integers(fields, f"{side}input_ids")

    def take(key: str) -> NDArray[np.int64]:
        name, values = fields.left[side + key], _take_integers(fields, side + key)
        if len(values) != len(input_ids):
            raise BadRowError(f"{name!r} has {len(values)} entries and '{side}input_ids' {len(input_ids)}")
        if key != "labels" and ((values != 0) & (values != 1)).any():
            cause = f"{name!r} holds values other than 0 and 1"
            raise BadRowError(_PACKED.format(cause) if key == "attention_mask" else cause)
        return values

    labels = take("labels") if f"{side}labels" in fields else input_ids
    for key in _LOSS_MASKS:
        labels = np.where(take(key), labels, IGNORED) if side + key in fields else labels
    kept: Any = take("attention_mask") != 0 if f"{side}attention_mask" in fields else slice(None)
    if not len(input_ids[kept]):
        raise BadRowError(f"'{side}input_ids' holds no tokens")
    return Tokens(input_ids[kept], labels[kept])


def _after(prompt: NDArray[np.int64], sequence: Tokens) -> Tokens:
    """TRL stores a pair's prompt apart. Some of its trainers repeat it in each side, and some do not."""
    start = len(prompt) if np.array_equal(sequence.input_ids[: len(prompt)], prompt) else 0
    return Tokens(
        np.concatenate([prompt, sequence.input_ids[start:]]),
        np.concatenate([np.full_like(prompt, IGNORED), sequence.labels[start:]]),
    )


def _refuse_packed(fields: Fields) -> None:
    for key, most in (("seq_lengths", 1), ("seq_lens", 1), ("cu_seqlens", 2)):
        if key in fields and len(_take_integers(fields, key)) > most:
            raise BadRowError(_PACKED.format(f"it has {key!r}"))
    if "position_ids" in fields:
        positions, attended = _take_integers(fields, "position_ids"), from_json(fields.peek("attention_mask"), "a mask")
        if isinstance(attended, list) and len(attended) == len(positions):
            positions = positions[[bool(entry) for entry in attended]]
        if (np.diff(positions) != 1).any():
            raise BadRowError(_PACKED.format("its 'position_ids' do not count up by one"))


def _take_integers(fields: Fields, key: str) -> NDArray[np.int64]:
    what = repr(fields.left[key])
    value = from_json(fields.take(key), what)
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    is_whole = array.dtype.kind in "ib" or (array.dtype.kind == "f" and ((abs(array) < 2**53) & (array % 1 == 0)).all())
    if array.ndim != 1 or not is_whole:
        raise BadRowError(f"{what} must be a list of whole numbers, and is {excerpt(value)}")
    return array.astype(np.int64)
