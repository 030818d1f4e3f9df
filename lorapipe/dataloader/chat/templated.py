"""Prompts that have been through a chat template already, and must not go through one again."""

import re

from lorapipe.dataloader.chat.grammar import Grammar
from lorapipe.dataloader.chat.rendered import Rendered, Reply
from lorapipe.dataloader.examples import Conversation

OPENS_A_CHAT = re.compile(
    r"\s*(<s>|<bos>|<\|begin_of_text\|>)?\s*"
    r"(<\|(im_start|start_header_id|start|system|user)\|>|\[INST\]|<start_of_turn>|<\|turn>|<\uff5c)"
)
"""How the best-known templates begin."""


def render_templated(grammar: Grammar, conversation: Conversation) -> Rendered | None:
    """The prompt as it is, and the reply with one stop token. None unless the prompt is in this very template."""
    if len(conversation.messages) != 2 or conversation.tools:
        return None
    question, reply = conversation.messages
    prompt, completion = question["content"], reply["content"]
    header = grammar.header.strip() or grammar.after_user.certain.strip()
    if not header or (header not in prompt and header not in completion):
        return None
    is_plain_reply = reply["role"] == "assistant" and not reply.keys() & {"tool_calls", "reasoning_content"}
    if question["role"] != "user" or not is_plain_reply or conversation.trained != (1,) or conversation.masked:
        return None
    if completion.lstrip().startswith(header) and OPENS_A_CHAT.match(prompt):
        cut = completion.index(header)
        cut += max(len(header), grammar.shared(grammar.header, completion, cut))
        prompt, completion = prompt + completion[:cut], completion[cut:]
    if header not in prompt:
        return None
    # What follows the header is an opened thought, or the first words of the reply.
    begun = prompt.rpartition(header)[2]
    is_open = not any(stop in begun for stop in grammar.text_closing.stops)
    if not (begun.strip() in grammar.after_user.prompted or (is_open and OPENS_A_CHAT.match(prompt))):
        return None
    prompt = prompt if prompt.startswith(grammar.bos) else grammar.bos + prompt
    text = prompt + grammar.without_stop(completion) + grammar.reply_ending
    stop = next((stop for stop in grammar.text_closing.stops if text.endswith(stop) and stop in grammar.markers), "")
    return Rendered(
        text, [Reply(len(prompt), len(text), stop)], ["prompts already in the chat template, used as they are"]
    )
