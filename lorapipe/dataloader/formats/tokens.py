"""Rows that are already tokenized."""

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
    labels = input_ids = _take_integers(fields, f"{side}input_ids")
    if f"{side}labels" in fields:
        labels = _take_integers(fields, f"{side}labels", len(input_ids))
    for key in [key for key in fields.left if key.startswith(side) and key.removeprefix(side) in _LOSS_MASKS]:
        labels = np.where(_take_mask(fields, key, len(input_ids)), labels, IGNORED)
    if f"{side}attention_mask" in fields:
        attended = _take_mask(fields, f"{side}attention_mask", len(input_ids))
        input_ids, labels = input_ids[attended], labels[attended]
    if not len(input_ids):
        raise BadRowError(f"'{side}input_ids' holds no tokens")
    return Tokens(input_ids, labels)


def _take_mask(fields: Fields, key: str, length: int) -> NDArray[np.bool_]:
    cause, values = f"{fields.left[key]!r} holds values other than 0 and 1", _take_integers(fields, key, length)
    if values.view(np.uint64).max(initial=0) > 1:
        raise BadRowError(_PACKED.format(cause) if key.endswith("attention_mask") else cause)
    return values != 0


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


def _take_integers(fields: Fields, key: str, length: int | None = None) -> NDArray[np.int64]:
    what = repr(fields.left[key])
    value = from_json(fields.take(key), what)
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    is_whole = array.dtype.kind in "ib" or (array.dtype.kind == "f" and ((abs(array) < 2**53) & (array % 1 == 0)).all())
    if array.ndim != 1 or not is_whole:
        raise BadRowError(f"{what} must be a list of whole numbers, and is {excerpt(value)}")
    if length not in (None, len(array)):
        raise BadRowError(f"{what} has {len(array)} entries for {length} tokens")
    return array.astype(np.int64, copy=False)
