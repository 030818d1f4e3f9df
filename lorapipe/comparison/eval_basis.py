"""Whether two eval losses can be compared: they need the same rows, and the same measure of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lorapipe.comparison.record import Record
from lorapipe.config.schema.data import DatasetEntry
from lorapipe.config.schema.rl import policy_of_rl_key
from lorapipe.config.schema.sampling import NOT_DECIDING, Sampling
from lorapipe.core.key_marks import OnResume
from lorapipe.objectives import OBJECTIVES

_DATASET_KEYS_OUTSIDE_EVAL = ("name", "num_repeats", "sample_weight")
_TOKENIZING_KEYS = ("tokenizer", "chat_template", "chat_template_date", "add_tokens")
_MIXING_KEYS = ("dataset_combination_mode", "dataset_interleave_stopping_strategy")


@dataclass(frozen=True)
class EvalBasis:
    record: Record
    data_fingerprint: str | None = None
    """Of the training rows, where a checkpoint has it."""

    def has_same_rows(self, other: "EvalBasis") -> bool:
        """Release 0.1.0 took no fingerprint of the eval rows, so its runs are judged by their settings."""
        if self.record.eval_fingerprint and other.record.eval_fingerprint:
            return self.record.eval_fingerprint == other.record.eval_fingerprint
        if self._window != other._window or self._entries("eval_datasets") != other._entries("eval_datasets"):
            return False
        are_fingerprinted = self.data_fingerprint and other.data_fingerprint
        if are_fingerprinted and self.data_fingerprint == other.data_fingerprint:
            # The same training rows came of both, so the files and the tokenizer have at most moved.
            return self._held_out("dataset_path") == other._held_out("dataset_path")
        if self._held_out() != other._held_out() or not self._agrees(other, _TOKENIZING_KEYS):
            return False
        if are_fingerprinted and self._mix == other._mix:
            # The same settings gave other training rows, so a file or the model's tokenizer has changed.
            return not self._held_out() and self._agrees(other, ["model"])
        return True

    @property
    def measure(self) -> dict[str, Any]:
        """The settings that say what the eval loss is, by dotted key."""
        value = self.record.value
        method = value("rl", "method")
        measure = {"rl.method": method, "eval_max_rows": value("eval_max_rows")}
        if method is None:
            return measure | {key: value(key) for key in ("loss_type", "focal_loss_gamma")}
        keys, samples = value("rl"), value("rejected_sampling")
        # A plugin's objective is unknown here, so all of its keys count.
        if kind := OBJECTIVES.get(str(method)):
            keys = {name: keys[name] for name in kind.model_fields if name in keys}
            samples = samples or kind.model_construct(**keys).samples_per_row
        measure |= {f"rl.{name}": keys[name] for name in keys if policy_of_rl_key(name) == OnResume.OBJECTIVE}
        measure["rejected_sampling"] = value("rejected_sampling")
        if samples:
            measure["rejected_sampling_max_new_tokens"] = value("rejected_sampling_max_new_tokens")
            deciding = (name for name in Sampling.model_fields if name not in NOT_DECIDING)
            measure |= {f"sampling.{name}": value("sampling", name) for name in deciding}
        return measure

    @property
    def _window(self) -> Any:
        windows = self.record.value("sliding_window")
        return max(windows, default=None) if isinstance(windows, list) else windows

    @property
    def _mix(self) -> list[Any]:
        return [self._entries("datasets", without=["name"]), *map(self.record.value, _MIXING_KEYS)]

    def _held_out(self, *without: str) -> list[dict[str, Any]]:
        entries = self._entries("datasets", (*_DATASET_KEYS_OUTSIDE_EVAL, *without))
        # An Axolotl file may hold rows out by a key of its own.
        return [entry for entry in entries if entry["eval_size"] or entry["dataset_type"] == "axolotl"]

    def _entries(self, table: str, without: Sequence[str] = _DATASET_KEYS_OUTSIDE_EVAL) -> list[dict[str, Any]]:
        entries = self.record.value(table)
        names = [name for name in DatasetEntry.model_fields if name not in without]
        return [
            {name: self.record.value(table, str(index), name) for name in names}
            for index in range(len(entries) if isinstance(entries, list) else 0)
        ]

    def _agrees(self, other: "EvalBasis", keys: Sequence[str]) -> bool:
        return all(self.record.value(key) == other.record.value(key) for key in keys)


def differing_measures(bases: Sequence[EvalBasis]) -> list[str]:
    """The keys by which these eval losses measure different things. A key counts only among the runs that use it."""
    values: dict[str, list[Any]] = {}
    for basis in bases:
        for key, value in basis.measure.items():
            values.setdefault(key, []).append(value)
    return [key for key, each in values.items() if any(value != each[0] for value in each)]
