"""Keys that say what is trained on, and how it is cut into batches."""

from datetime import date
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from lorapipe.config.schema.table import Table
from lorapipe.core.key_marks import OnResume
from lorapipe.errors import did_you_mean

DatasetType = Literal["textfile", "doclist", "pretokenized", "chat", "axolotl", "preference", "megatron"]
StoppingStrategy = Literal["first_exhausted", "all_exhausted"]
COLUMN_KEYS = (
    *("messages", "role", "content", "system", "tools", "prompt", "completion"),
    *("instruction", "input", "context", "output", "reasoning", "history", "text", "chosen", "rejected"),
    *("input_ids", "labels", "rejected_input_ids", "rejected_labels"),
)


def _check_columns(columns: dict[str, str]) -> dict[str, str]:
    for key, name in columns.items():
        if key not in COLUMN_KEYS:
            swapped = f" Did you mean {name} = {key!r}?" if name in COLUMN_KEYS else did_you_mean(key, COLUMN_KEYS)
            raise ValueError(f"{key!r} is not one of {', '.join(COLUMN_KEYS)}.{swapped}")
    names = [name.casefold() for key, name in columns.items() if key not in ("role", "content")]
    if len(set(names)) < len(names):
        raise ValueError("one column is named twice.")
    return columns


Columns = Annotated[dict[str, str], AfterValidator(_check_columns)]


class DatasetEntry(Table):
    dataset_path: str = Field(min_length=1)
    """A file, a folder, a glob or a Hub dataset."""
    name: str | None = None
    """Names the dataset in the logs. Default: `dataset0`, `dataset1`, ..."""
    dataset_type: DatasetType | None = None
    """Default: detected from the file and its columns."""
    sequence_len: PositiveInt | None = None
    """The longest row, in tokens. Default: 4,096, or the model's context if that is shorter; none if pretokenized."""
    eval_size: NonNegativeFloat = 0
    """The share of rows held out for eval, or from 1 up their number."""
    columns: Columns = Field(default_factory=dict)
    """Which column holds what, as in `{prompt = 'question', completion = 'answer'}`."""
    ignore_columns: tuple[str, ...] = ()
    """Columns and message fields that say nothing about training, as in `['source', 'messages[].rating']`."""
    max_rows: PositiveInt | None = None
    """Read only the first so many rows."""
    subsample: PositiveFloat | None = None
    """Train on this share of the rows, or above 1 on so many."""
    num_repeats: PositiveFloat = 1
    """How often each row comes in an epoch."""
    sample_weight: PositiveFloat = 1
    """With `interleave`, this dataset's share of rows, or of tokens when `batch_size_tokens` is set."""
    split: str | None = None
    """The split of a Hub dataset or a saved folder. Default: `train`."""
    subset: str | None = None
    """A Hub dataset's config name."""
    revision: str | None = None
    """A Hub dataset's branch, tag or commit. Default: its newest commit."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """In a conversation: every reply, the last reply, or every token. Under KTO the default is the last."""
    overlong: Literal["truncate", "drop"] | None = None
    """What becomes of a row longer than `sequence_len`. Default: `drop` for `pretokenized` and `axolotl`, else cut."""
    on_bad_row: Literal["error", "skip"] = "error"
    """What becomes of a row that cannot be read. Skipped rows are counted."""


class DataKeys(Table):
    """Data"""

    datasets: Annotated[tuple[DatasetEntry, ...], OnResume.DATA] = Field(min_length=1)
    """What to train on."""
    eval_datasets: Annotated[tuple[DatasetEntry, ...], OnResume.EVAL] = ()
    """Sets that are only evaluated."""
    dataset_combination_mode: Annotated[Literal["concatenate", "interleave"], OnResume.DATA] = "concatenate"
    """Use every row of every dataset, or draw from them by `sample_weight`."""
    dataset_interleave_stopping_strategy: Annotated[StoppingStrategy, OnResume.DATA] = "first_exhausted"
    """An interleaved epoch ends when one dataset has run out, or when all have."""
    chat_template: Annotated[str | None, OnResume.DATA] = None
    """`chatml`, `llama3`, `tulu`, `alpaca`, a `.jinja` file or the template's text. Default: the tokenizer's."""
    chat_template_date: Annotated[date | None, OnResume.DATA] = None
    """The date that a chat template writes as today's, as in `2026-01-31`. Default: the day of tokenizing."""
    cache_dir: Annotated[str | None, OnResume.FREE] = None
    """Where tokenized data, plans and reference scores are kept. Default: `lorapipe` in the user's cache folder."""


class BatchKeys(Table):
    """Batches"""

    micro_batch_size_per_gpu: Annotated[PositiveInt, OnResume.PLAN] = 1
    """Rows in a micro-batch."""
    batch_size_tokens: Annotated[PositiveInt | None, OnResume.PLAN] = None
    """Computed tokens in a micro-batch. Wins over rows; a longer row goes alone."""
    gradient_accumulation_steps: Annotated[PositiveInt, OnResume.RECIPE] = 1
    """Micro-batches in a step, on each replica. More of them keep a pipeline busier."""
    global_batch_size: Annotated[PositiveInt | None, OnResume.RECIPE] = None
    """Rows in a step, over all replicas. Sets `gradient_accumulation_steps`, and must divide exactly."""
    group_by_length: Annotated[bool, OnResume.PLAN] = False
    """Put rows of like length in one micro-batch."""
    sample_packing: Annotated[bool, OnResume.PLAN] = True
    """Lay a micro-batch's rows end to end, instead of padding them to one length."""
    share_prefixes: Annotated[bool, OnResume.PLAN] = True
    """Compute once what the packed rows of a micro-batch begin with in common."""
