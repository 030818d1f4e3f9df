"""Prompts to answer, in the template and with the stop tokens that are trained."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from lorapipe.config import Config
from lorapipe.core.atomic import read_json
from lorapipe.core.cache_folder import cache_folder
from lorapipe.core.model_files import GENERATION_CONFIG
from lorapipe.core.pretrained import find_model_file
from lorapipe.core.prompt import Prompt
from lorapipe.dataloader.batching.rows import RowSet
from lorapipe.dataloader.examples import BadRowError, fault_at
from lorapipe.dataloader.readers import Reader
from lorapipe.dataloader.readers.record import Record
from lorapipe.dataloader.source import Source
from lorapipe.dataloader.tokenizing.encoder import RowRules
from lorapipe.dataloader.tokenizing.prompt_encoder import PromptRowEncoder
from lorapipe.dataloader.tokenizing.tokenizer import ModelLimits
from lorapipe.errors import UserError
from lorapipe.objectives import RowKind


def read_prompts(config: Config, tokenizer: Any, prompts: str | Sequence[str]) -> list[Prompt]:
    """From a path, or a list of questions."""
    encoder = PromptEncoder(config, tokenizer)
    if isinstance(prompts, str):
        records = encoder.records(prompts)
    else:
        records = (Record(f"sample_prompts, entry {number}", text) for number, text in enumerate(prompts, 1))
    found = []
    for place, row, _ in records:
        try:
            found.append(encoder.encode(row))
        except (BadRowError, UserError) as error:
            hint = " For prompts, that key belongs in [sampling]." * ("columns =" in str(error))
            raise UserError(f"{fault_at(place, error)}{hint}") from None
    if not found:
        raise UserError(f"{prompts}: it holds no prompts.")
    return found


class PromptEncoder:
    def __init__(self, config: Config, tokenizer: Any, datasets: Iterable[RowSet] = ()) -> None:
        """A reply that continues a row of the `datasets` ends at any stop marker that they have."""
        sampling, limits = config.sampling, ModelLimits.read(config, tokenizer)
        source = Source("", None, sampling.columns, sampling.ignore_columns, rows=RowKind.PROMPTS)
        rules = RowRules(limits, None, None, False, None, config.chat_template_date)
        self._config, self.tokenizer, self._encoder = config, tokenizer, PromptRowEncoder(source, rules, tokenizer)
        self.context = limits.longest_sequence
        self._markers = tokenizer.get_added_vocab()
        self._stop_ids = frozenset([*limits.end_token_ids, *_recorded_stop_ids(config)])
        reports = [selection.store.report for rows in datasets for selection in rows.selections]
        self._stops_of_data = sorted({stop for report in reports for stop in (*report.stop_tokens, *report.stop_texts)})

    def records(self, path: str) -> Iterator[Record]:
        reader = Reader(replace(self._encoder.source, path=path), None, cache_folder(self._config.cache_dir))
        return reader.records(self._encoder.formats.is_header)

    def encode(self, row: Any) -> Prompt:
        """Raises `BadRowError`."""
        ids, given, _, stops = self._encoder.encode_prompt(row)
        if len(ids) >= self.context:
            raise BadRowError(
                f"the prompt leaves no room for a reply in the model's context of {self.context:,} tokens"
            )
        return replace(self._prompt(ids.tolist(), self._config.sampling.max_new_tokens, stops), row=given)

    def to_continue(self, ids: Sequence[int], max_new_tokens: int) -> Prompt:
        return self._prompt(ids, max_new_tokens, self._stops_of_data)

    def _prompt(self, ids: Sequence[int], max_new_tokens: int, stops: Sequence[str]) -> Prompt:
        return Prompt(
            tuple(ids),
            min(max_new_tokens, self.context - len(ids)),
            self._stop_ids | {self._markers[stop] for stop in stops if stop in self._markers},
            tuple(stop for stop in stops if stop not in self._markers),
        )


def _recorded_stop_ids(config: Config) -> Iterator[int]:
    """The base model's, and those that an export adds."""
    for location in filter(None, (config.model, config.init_adapter)):
        if path := find_model_file(location, GENERATION_CONFIG, config.revision):
            ids = read_json(path).get("eos_token_id")
            yield from [ids] if isinstance(ids, int) else ids or ()
