"""A reply's reasoning, which data holds in a field or between tags, and which templates mark in their own ways."""

import re
from dataclasses import dataclass

from lorapipe.dataloader.examples import Message

_INLINE = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_LONGEST_EMPTY_THOUGHT = 100


@dataclass(frozen=True)
class ThoughtMarks:
    open: str = "<think>\n"
    close: str = "\n</think>\n\n"

    def restore(self, text: str, start: int, prompted: str, reasoning: str) -> tuple[str, int]:
        """Write `reasoning` into the reply at `start`, as the model would after this generation prompt.

        Returns the text and the reply's new start. An empty thought that the template wrote there makes way.
        """
        opener, closer = (re.escape(mark.strip()) for mark in (self.open, self.close))
        empty = re.compile(rf"(?:{opener}\s*)?(?:{closer}\s*)?\Z").search(
            text, max(start - _LONGEST_EMPTY_THOUGHT, 0), start
        )
        rest = re.compile(rf"( *)\s*(?:{opener}\s*)?(?:{closer}\s*)?").match(text, start)
        assert empty is not None and rest is not None  # Both patterns match nothing at all.
        given = re.search(rf"{opener}\s*\Z", prompted)
        before = text[: empty.start()] + (given.group() if given else "")
        opening = "" if given else rest.group(1) + self.open
        return f"{before}{opening}{reasoning}{self.close}{text[rest.end() :]}", len(before)


def split_reasoning(message: Message) -> tuple[str, str]:
    """The reasoning and the answer. Templates take all before the closing tag for reasoning."""
    thought, is_inline, answer = message["content"].partition("</think>")
    if "reasoning_content" in message or not is_inline:
        return message.get("reasoning_content", "").strip(), message["content"]
    return thought.rpartition("<think>")[2].strip(), answer


def with_reasoning_apart(message: Message) -> Message:
    """For a template that would leave the tags in the answer, after a thought of its own."""
    inline = _INLINE.match(message["content"])
    if not inline or message["role"] != "assistant" or "reasoning_content" in message:
        return message
    return {**message, "content": message["content"][inline.end() :], "reasoning_content": inline.group(1).strip()}
