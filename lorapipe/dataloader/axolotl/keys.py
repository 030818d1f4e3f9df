"""The keys of an Axolotl file that bear on the data. Each is honoured, harmless or refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from lorapipe.core.escaping import printable
from lorapipe.dataloader.examples import excerpt
from lorapipe.dataloader.formats.flags import DETAIL_NAMES, TRAINED_IF
from lorapipe.dataloader.formats.table import REASONING_NAMES
from lorapipe.errors import UserError, did_you_mean

TYPES = {
    "alpaca": "alpaca",
    "completion": "completion",
    "chat_template": "chat",
    "orpo.chat_template": "preference",
    "chat_template.default": "preference",
    "chat_template.argilla": "preference",
    "chat_template.argilla_chat": "preference",
    None: "pretokenized",
}
_STOP_TOKENS = "The stop token of each trained reply is trained, and no other."
_RENAME = "Rename that field in the data, or remove the key."
_ALWAYS_SO = {
    "train_on_eos": (("turn",), _STOP_TOKENS),
    "train_on_eot": (("turn",), _STOP_TOKENS),
    "message_field_training": (tuple(key for key, meaning in TRAINED_IF.items() if meaning), _RENAME),
    "message_field_training_detail": (DETAIL_NAMES, _RENAME),
    "field_thinking": (REASONING_NAMES, _RENAME),
    "template_thinking_key": (("reasoning_content", "thinking"), "Have the template read reasoning_content."),
}
"""Keys that are accepted at the values that lorapipe follows anyway, and what to do about other values."""
_INSTEAD = {
    "shards": "For a part of the rows, set max_rows or subsample in [[datasets]].",
    "shards_idx": "For a part of the rows, set max_rows or subsample in [[datasets]].",
    "drop_system_message": "Remove the system messages from the data, or use a template that leaves them out.",
    "split_thinking": "Move the reasoning to each reply's reasoning_content.",
}
"""Keys that change what is trained, and are refused unless they are switched off."""
ELSEWHERE = {
    "sequence_len": "sequence_len in [[datasets]]",
    "excess_length_strategy": "overlong in [[datasets]]",
    "test_datasets": "[[eval_datasets]]",
    "rl": "[rl]",
    "tokens": "add_tokens",
    "special_tokens": "a tokenizer that has them",
    "added_tokens_overrides": "a tokenizer that has them",
    "default_system_message": "a `system` column",
    "chat_template_kwargs": "a column of that name",
    "dataset_exact_deduplication": "data without repeated rows",
    "dataset_shard_num": "max_rows or subsample in [[datasets]]",
    "pretraining_dataset": "a [[datasets]] entry of its own",
}
"""Top-level keys whose job is done elsewhere. A warning says where."""

Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class _Keys(BaseModel):
    """The keys that may stand both at the top and in a dataset."""

    model_config = ConfigDict(extra="allow")

    chat_template: str | None = None
    chat_template_jinja: str | None = None
    roles_to_train: Names | None = None

    @classmethod
    def read(cls, given: dict[Any, Any]) -> Self:
        given = {str(key): value for key, value in given.items() if value is not None}
        for key, value in given.items():
            if key in _INSTEAD and value and str(value).lower() != "false":
                raise UserError(f"the key {key!r} is not supported. {_INSTEAD[key]}")
            if key in _ALWAYS_SO and value not in _ALWAYS_SO[key][0]:
                followed, advice = _ALWAYS_SO[key]
                raise UserError(f"{key}: {excerpt(value)} is not supported, only {', '.join(followed)}. {advice}")
        try:
            return cls.model_validate({key: given[key] for key in given if key not in (*_INSTEAD, *_ALWAYS_SO)})
        except ValidationError as error:
            problem = error.errors()[0]
            key = str(problem["loc"][0])
            if problem["type"] == "missing":
                others = did_you_mean(key, given).replace("Did you mean", "Is it misspelled as")
                raise UserError(f"`{key}` is missing.{others}") from None
            raise UserError(printable(f"{key}: {excerpt(given[key])} cannot be read. {problem['msg']}.")) from None


class Dataset(_Keys):
    path: str = Field(min_length=1)
    type: str | dict[Any, Any] | None = None
    data_files: Names | dict[str, Names] | None = None
    ds_type: str | None = None
    split: str | None = None
    train_on_split: str | None = None
    name: str | None = None
    revision: str | None = None
    field: str | None = None
    field_messages: str | None = None
    field_system: str | None = None
    field_tools: str | None = None
    field_chosen: str | None = None
    field_rejected: str | None = None
    message_field_role: str | None = None
    message_field_content: str | None = None
    message_property_mappings: dict[str, str] = {}
    roles: dict[Literal["system", "user", "assistant", "tool"], Names] = {}
    # Neither of these changes a row.
    preprocess_shards: int | None = None
    trust_remote_code: bool = False

    @property
    def dataset_type(self) -> str:
        if isinstance(self.type, dict) or self.type not in TYPES:
            hint = did_you_mean(self.type, filter(None, TYPES)) if isinstance(self.type, str) else ""
            raise UserError(
                f"type {excerpt(self.type)} is not supported.{hint} Use {', '.join(filter(None, TYPES))}; or point "
                "dataset_path at the data itself, whose format is detected, and map other columns with `columns`."
            )
        return TYPES[self.type]

    @property
    def columns(self) -> dict[str, str]:
        columns = {
            "text": self.field,
            "messages": self.field_messages,
            "system": self.field_system,
            "tools": self.field_tools,
            "chosen": self.field_chosen,
            "rejected": self.field_rejected,
            "role": self.message_field_role,
            "content": self.message_field_content,
        }
        for key, name in self.message_property_mappings.items():
            if key in ("role", "content"):
                columns[key] = name
            elif name != key and not {key, name} <= {*REASONING_NAMES}:
                raise UserError(f"message_property_mappings may rename `role` and `content`, and not {excerpt(key)}.")
        return {key: name for key, name in columns.items() if name}

    def refuse_unknown_keys(self) -> None:
        for key in self.model_extra or ():
            known = (*type(self).model_fields, *_ALWAYS_SO, *_INSTEAD)
            raise UserError(f"the key {excerpt(key)} is not supported.{did_you_mean(key, known)}")


class TopLevel(_Keys):
    datasets: list[dict[Any, Any]] = Field(min_length=1)
    val_set_size: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    train_on_inputs: bool = False

    def refuse_slips(self) -> None:
        """Most keys up here are for Axolotl's trainer. One that is meant for the data must not pass for such a key."""
        for key in self.model_extra or ():
            if key != key.strip():
                raise UserError(f"the key {excerpt(key)} has a no-break space around it. Type the line again.")
            if key in Dataset.model_fields and key not in ("name", "trust_remote_code"):
                raise UserError(f"{key} belongs to a dataset. Indent it like that dataset's `path`.")
            if hint := did_you_mean(key, type(self).model_fields):
                raise UserError(f"the key {excerpt(key)} is unknown.{hint}")
