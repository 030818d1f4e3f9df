"""From the config's dataset entries to the rows that a run trains and evaluates on."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from lorapipe.config import Config
from lorapipe.config.findings import listed, show
from lorapipe.config.schema.data import DatasetEntry
from lorapipe.core.prompt import Prompt
from lorapipe.dataloader.axolotl import read_axolotl
from lorapipe.dataloader.batching import mixing
from lorapipe.dataloader.batching.rows import RowSet, Selection
from lorapipe.dataloader.prompts import read_prompts
from lorapipe.dataloader.source import Source
from lorapipe.dataloader.tokenizing.cache import Cache, CacheEntry
from lorapipe.dataloader.tokenizing.encoder import RowRules
from lorapipe.dataloader.tokenizing.tokenizer import ModelLimits
from lorapipe.errors import UserError
from lorapipe.objectives import OBJECTIVES, RowKind

if TYPE_CHECKING:
    from lorapipe.distributed.ranks import Ranks

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedData:
    train: RowSet
    evals: dict[str, RowSet]
    fingerprint: str
    """Of the training rows and their order. Paths, names and sets that are only evaluated do not count."""
    longest_sequence: int
    """In tokens, including those that the objective may add to a row by sampling."""
    stop_token_ids: list[int]
    """The tokens that are trained as the ends of replies."""
    special_token_ids: list[int]
    """The added tokens that occur in the training datasets."""
    context: int
    """The most tokens that the model takes."""
    sample_prompts: Sequence[Prompt] = ()

    @property
    def sets(self) -> list[RowSet]:
        return [self.train, *self.evals.values()]


_Tokenized = tuple[CacheEntry, float]
"""A dataset's rows, and its `eval_size`."""


def prepare_data(config: Config, tokenizer: Any, ranks: "Ranks", *, check_objective: bool = True) -> PreparedData:
    """Collective. `check_objective` refuses rows that the objective does not take."""
    asked = config.sample_prompts
    prompts = ranks.run_on_rank0(lambda: read_prompts(config, tokenizer, asked)) if asked else ()
    tokenized = _tokenize_on_each_machine(config, tokenizer, ranks)
    with ranks.sync_errors():
        data = replace(_assemble(config, tokenizer, tokenized), sample_prompts=prompts)
        if check_objective:
            _check_objective(config, data.sets)
    if len(set(ranks.gather(data.fingerprint))) > 1:
        raise UserError(
            "The machines of this run hold different training data. Give each the same files and tokenizer."
        )
    return data


def prepare_evals(config: Config, tokenizer: Any, ranks: "Ranks") -> dict[str, RowSet]:
    """Collective. The same eval sets, without reading the datasets that hold none."""
    with_evals = tuple(entry for entry in config.datasets if entry.eval_size or entry.dataset_type == "axolotl")
    config = config.model_copy(update={"datasets": with_evals})
    tokenized = _tokenize_on_each_machine(config, tokenizer, ranks)
    with ranks.sync_errors():
        _, evals = _split(config, tokenized)
        _check_objective(config, evals.values())
    return evals


def _tokenize_on_each_machine(config: Config, tokenizer: Any, ranks: "Ranks") -> list[_Tokenized]:
    with ranks.sync_errors():
        own = _tokenize_all(config, tokenizer) if ranks.is_local_main else []
    return ranks.from_local_main(own)


def _tokenize_all(config: Config, tokenizer: Any) -> list[_Tokenized]:
    limits, cache = ModelLimits.read(config, tokenizer), Cache(config.cache_dir, tokenizer)
    tokenized, faults = [], []
    for entry in (*config.datasets, *config.eval_datasets):
        try:
            tokenized.append(_tokenize(entry, config, limits, cache))
        except UserError as error:
            faults.append(str(error))
    if faults:
        raise UserError("\n".join(dict.fromkeys(faults)))
    return tokenized


def _tokenize(entry: DatasetEntry, config: Config, limits: ModelLimits, cache: Cache) -> _Tokenized:
    how_to_read = entry.model_dump(
        include={"dataset_type", "columns", "ignore_columns", "split", "subset", "revision", "train_on"}
    )
    sources: Sequence[Source] = [Source(entry.dataset_path, **how_to_read)]
    eval_size, overlong = entry.eval_size, entry.overlong
    if entry.dataset_type == "axolotl":
        file = read_axolotl(entry, keep_templates=not config.chat_template)
        if file.unused_keys:
            logger.warning("%s: these keys have no effect here: %s", entry.dataset_path, ", ".join(file.unused_keys))
        sources, overlong = file.sources, overlong or "drop"
        eval_size = eval_size if file.val_set_size is None else file.val_set_size
    elif Path(entry.dataset_path).suffix.lower() in (".yml", ".yaml"):
        raise UserError(f"{entry.dataset_path}: to read an Axolotl file, set dataset_type = 'axolotl'.")
    if (rows := config.objective.rows) in (RowKind.LABELLED, RowKind.PROMPTS):
        # A label is a verdict on the last reply.
        is_last_only = rows == RowKind.LABELLED and "train_on" not in entry.model_fields_set
        sources = [replace(each, rows=rows, train_on="last" if is_last_only else each.train_on) for each in sources]
    skips = entry.on_bad_row == "skip"
    rules = RowRules(limits, entry.sequence_len, overlong, skips, entry.max_rows, config.chat_template_date)
    return cache.fetch(str(entry.name), sources, rules), eval_size


def _split(config: Config, tokenized: Sequence[_Tokenized]) -> tuple[list[Selection], dict[str, RowSet]]:
    trained: list[Selection] = []
    evals: dict[str, RowSet] = {}
    for entry, (cached, eval_size) in zip((*config.datasets, *config.eval_datasets), tokenized, strict=True):
        store = cached.open()
        whole = Selection(str(entry.name), store, np.arange(len(store)))
        if len(trained) < len(config.datasets):
            kept, held = mixing.split_off_eval(whole, eval_size)
            kept = mixing.subsample(kept, entry.subsample)
            trained.append(mixing.resize(kept, len(kept) * entry.num_repeats))
            held = mixing.subsample(held, entry.subsample) if (entry.subsample or 1) < 1 else held
        else:
            held = mixing.subsample(whole, entry.subsample)
        if len(held):
            evals[whole.name] = RowSet([replace(held, rows=held.rows[: config.eval_max_rows])])
    return trained, evals


def _assemble(config: Config, tokenizer: Any, tokenized: Sequence[_Tokenized]) -> PreparedData:
    trained, evals = _split(config, tokenized)
    train, context = RowSet(_combine(config, trained)), ModelLimits.read(config, tokenizer).longest_sequence
    stops = {token for selection in trained for token in selection.store.report.stop_tokens}
    return PreparedData(
        train=train,
        evals=evals,
        fingerprint=xxhash.xxh3_128_hexdigest(train.facts("digest").tobytes()),
        longest_sequence=longest_sequence(config, [train, *evals.values()], context),
        context=context,
        stop_token_ids=sorted(tokenizer.convert_tokens_to_ids(list(stops))),
        special_token_ids=sorted({token for selection in trained for token in selection.store.added_token_ids}),
    )


def longest_sequence(config: Config, sets: Iterable[RowSet], context: int) -> int:
    longest = max(int(rows.lengths.max()) for rows in sets)
    return max(longest, min(longest + config.sampled_tokens, context))


def _combine(config: Config, selections: list[Selection]) -> list[Selection]:
    if config.dataset_combination_mode == "concatenate":
        return selections
    weights = [entry.sample_weight for entry in config.datasets]
    until_all_end = config.dataset_interleave_stopping_strategy == "all_exhausted"
    return mixing.interleave(selections, weights, config.batch_size_tokens is not None, until_all_end)


def _check_objective(config: Config, sets: Iterable[RowSet]) -> None:
    needs_pairs = config.objective.rows == RowKind.PAIRS
    needs_values = config.objective.rows in (RowKind.LABELLED, RowKind.PROMPTS)
    for selection in (selection for rows in sets for selection in rows.selections):
        if needs_values and not selection.store.holds_pairs and not selection.store.values(0):
            raise UserError(f"{selection.name} is running text, which this rl.method cannot learn from.")
        if selection.store.holds_pairs and not needs_pairs:
            methods = listed([show(name) for name, kind in OBJECTIVES.items() if kind.rows == RowKind.PAIRS], "or")
            raise UserError(
                f"{selection.name} holds preference pairs, which need an [rl] table with method = {methods}."
            )
        if needs_pairs and not selection.store.holds_pairs:
            raise UserError(
                f"[rl] needs preference pairs, and {selection.name} has no `chosen` and `rejected` columns "
                "(or `rejected_input_ids`). Remove [rl], or map the columns with `columns`."
            )
