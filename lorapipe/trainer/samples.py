"""Answering `sample_prompts` with the model as it is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lorapipe.core.phases import phase
from lorapipe.core.prompt import Prompt
from lorapipe.core.state import Sample
from lorapipe.generation import Decoder, Reply


@dataclass(frozen=True)
class SampleWriter:
    prompts: Sequence[Prompt]
    decoder: Decoder
    tokenizer: Any
    seed: int
    stop_requested: Callable[[], bool]

    def run(self, step_number: int) -> list[Sample]:
        """Collective. A request to stop does not wait for the replies, and leaves only those that are whole."""
        replies = [
            Reply(prompt, self.tokenizer, seed=self.seed, row=row, step=step_number)
            for row, prompt in enumerate(self.prompts)
        ]
        with phase("Answering sample_prompts", len(replies), "prompts") as advance:
            for reply in self.decoder.stream(replies, self.stop_requested):
                advance(reply.is_finished)
        finished = (reply for reply in replies if reply.is_finished)
        return [Sample(reply.row, reply.prompt_text, reply.as_row()) for reply in finished]
