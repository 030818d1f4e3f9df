"""From a row of a file to what it holds: tokens, a preference pair, a conversation or text."""

from collections.abc import Callable
from typing import Any

from lorapipe.dataloader.examples import BadRowError, Completion, Conversation, Document, Example, Tokens, excerpt
from lorapipe.dataloader.formats import flags
from lorapipe.dataloader.formats.conversations import ConversationReader
from lorapipe.dataloader.formats.fields import Fields, Ledger, as_text
from lorapipe.dataloader.formats.messages import PREFIX, MessageReader
from lorapipe.dataloader.formats.table import FormatTable
from lorapipe.dataloader.formats.tokens import take_tokens
from lorapipe.dataloader.source import Source
from lorapipe.objectives import RowKind

_ALPACA_PROMPT = (
    "Below is an instruction that describes a task{pairing}. "
    "Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n{input}### Response:\n"
)


class RowFormatReader:
    """Each row is judged by its own columns, so a file may mix the ways of writing a conversation."""

    def __init__(self, source: Source) -> None:
        self._source, self._table, self._ledger = source, FormatTable(source), Ledger(source.ignore_columns)
        self._messages = MessageReader(source.columns, source.roles, self._ledger)
        self._conversations = ConversationReader(
            self._messages, "all" if source.rows == RowKind.PROMPTS else source.train_on
        )
        self._matches: dict[tuple[str, ...], tuple[str, dict[str, str]]] = {}
        self._variables: set[str] = set()
        self.is_header = self._table.is_header

    def read(self, row: Any, values: dict[str, Any] | None = None) -> tuple[str, Example]:
        """The name of the row's format, and what it holds: nothing, if it is flagged as not to be trained.

        With `values`, the row must have a label, which is put there.
        """
        if isinstance(row, Document) and values is None:
            return "text", (row,)
        row_format, fields = self._open(row)
        example = self._take(row_format, fields)
        if isinstance(example[0], Conversation):
            self._variables.update(example[0].variables)
        if values is not None and len(example) == 1:
            values["label"] = flags.take_verdict(fields)
            example = (Completion("", example[0].text),) if isinstance(example[0], Document) else example
        if fields.left:
            if flags.take_flag(fields) is False:
                return row_format, ()
            if len(example) == 1 and (reply := _last_reply(example[0])) is not None:
                flags.refuse_bad_verdict(fields, reply)
            flags.refuse_unsafe(fields)
            fields.report_unread()
        return row_format, example

    def read_prompt(self, row: Any) -> tuple[Document | Completion | Conversation | Tokens, bool]:
        """Whatever the row's flags say; of a pair, the chosen side. Also whether it was given as messages."""
        row_format, fields = self._open(row)
        has_messages = "messages" in fields or any(
            map(self._messages.holds_messages, map(fields.peek, ("prompt", "chosen")))
        )
        try:
            return self._take(row_format, fields)[0], has_messages
        except BadRowError:
            if row_format != "prompt and completion":
                raise
        # An `answer` may be anything that a reward function can use, such as a list of the right ones.
        return self._take("prompt", self._open(row)[1])[0], has_messages

    def unread(self, template_reads: Callable[[str], bool]) -> list[str]:
        """The columns and fields of the rows so far that made no difference to their tokens."""
        unread = {PREFIX + name for name in self._messages.passed_on if not template_reads(name.casefold())}
        variables = {name for name in self._variables if not template_reads(name)}
        if "chat_template_kwargs" not in self._ledger.ignored:
            unread.update(f"chat_template_kwargs.{name}" for name in variables)
        return sorted(self._ledger.unread | unread)

    def _open(self, row: Any) -> tuple[str, Fields]:
        if isinstance(row, list) and row and isinstance(row[0], dict):
            row = {"messages": row}
        elif isinstance(row, str) and self._source.dataset_type in ("doclist", "textfile"):
            row = {"text": row}
        elif not isinstance(row, dict):
            raise BadRowError(f"a row must be an object with named columns, and is {excerpt(row)}")
        names = tuple(name for name, value in row.items() if value is not None)
        if names not in self._matches:
            self._matches[names] = self._table.match(row)
        row_format, columns = self._matches[names]
        return row_format, Fields(row, dict(columns), "", self._ledger)

    def _take(self, row_format: str, fields: Fields) -> Example:
        match row_format:
            case "pretokenized":
                return take_tokens(fields)
            case "preference":
                return self._conversations.take_pair(fields)
            case "scored pair":
                return self._conversations.take_scored_pair(fields)
            case "text":
                return (Document(as_text(fields.take("text"), "'text'")),)
            case "prompt" | "instruction":
                return (self._conversations.take_question(fields, row_format),)
            case "messages":
                return (self._conversations.take_messages(fields),)
            case "alpaca" if self._source.dataset_type == "alpaca":
                return (_alpaca_completion(fields),)
            case "alpaca":
                reply = "output" if "output" in fields else "completion"
                return (self._conversations.take_exchange(fields, "instruction", reply),)
        return (self._conversations.take_exchange(fields, "prompt", "completion"),)


def _last_reply(part: Any) -> str | None:
    """What `refuse_bad_verdict` compares a `label` with, since a label that equals the reply is no verdict.

    The label of plain text is a class, so text gives None and is not checked. Tokens give "0", to let class 0 pass.
    """
    if isinstance(part, Tokens):
        return "0"
    if isinstance(part, Conversation):
        return part.messages[-1]["content"]
    return part.completion if isinstance(part, Completion) else None


def _alpaca_completion(fields: Fields) -> Completion:
    given = fields.take_text("input")
    prompt = _ALPACA_PROMPT.format(
        pairing=", paired with an input that provides further context" if given else "",
        instruction=as_text(fields.take("instruction"), "'instruction'"),
        input=f"### Input:\n{given}\n\n" if given else "",
    )
    return Completion(prompt, as_text(fields.take("output", "completion"), "'output'"))
