"""`lorapipe chat`: rank 0 reads and prints, and every rank keeps the same conversation."""

import re
import sys
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from lorapipe.config import Config
from lorapipe.core.escaping import printable
from lorapipe.dataloader.examples import BadRowError, Message
from lorapipe.dataloader.prompts import PromptEncoder
from lorapipe.distributed.context import RankContext
from lorapipe.distributed.logging_setup import remember_terminal
from lorapipe.errors import LorapipeError, UserError
from lorapipe.generation import Decoder, Reply
from lorapipe.inference.build import load_decoders, prepare_configs

HELP = """\
/base         answer with the base model
/adapter      answer with the adapter
/system TEXT  set the system message; without TEXT, go back to the template's own
/reset        forget the conversation
/quit         leave, as Ctrl-D does. Ctrl-C stops a reply."""


def chat(config: Config, adapter: Path | None, context: RankContext) -> None:
    with redirect_stdout(sys.stderr):  # Standard output holds the replies alone.
        adapters = {"adapter": adapter, "base": None} if adapter else {"base": None}
        configs, tokenizer = prepare_configs(config, list(adapters.values()), context)
        if not tokenizer.chat_template:
            raise UserError(
                f"{config.model} has no chat template, as is usual for a base model. Add --set chat_template=chatml, "
                "or continue plain text with `lorapipe generate`."
            )
        encoder = PromptEncoder(configs[0], tokenizer)
        decoders = load_decoders(configs, tokenizer, [encoder.encode("Hello")], context)
    context.signals.keep_interrupts()
    _Chat(dict(zip(adapters, decoders, strict=True)), encoder, tokenizer, config.seed, context).run()


class _Chat:
    def __init__(
        self, decoders: dict[str, Decoder], encoder: PromptEncoder, tokenizer: Any, seed: int, context: RankContext
    ) -> None:
        self._decoders, self._encoder, self._tokenizer, self._seed = decoders, encoder, tokenizer, seed
        self._ranks, self._signals = context.ranks, context.signals
        self._speaker = next(iter(decoders))
        self._system: list[Message] = []
        self._turns: list[Message] = []
        self._replies = 0
        self._is_typed = self._ranks.is_main and sys.stdin.isatty() and sys.stdout.isatty()

    def run(self) -> None:
        if self._is_typed:
            remember_terminal()
            with suppress(ImportError):
                import_module("readline")  # It gives `input` line editing and a history.
            self._tell(HELP)
        while (line := self._ranks.run_on_rank0(self._read)) is not None:
            if command := re.fullmatch(r"/([A-Za-z]+)(?:\s+(.*))?", line.rstrip()):
                if command[1].lower() in ("quit", "exit"):
                    return
                self._obey(command[1].lower(), command[2] or "")
            elif line.strip():
                self._answer(line.strip())

    def _read(self) -> str | None:
        try:
            with self._signals.raising_interrupts():
                return input(f"\n{self._speaker}> " if self._is_typed else "")
        except KeyboardInterrupt:
            self._tell("\nCtrl-D or /quit leaves.")
            return ""
        except UnicodeDecodeError:
            raise UserError(f"The input is not {sys.stdin.encoding} text.") from None
        except EOFError:
            self._show("\n" * self._is_typed)
            return None

    def _obey(self, command: str, text: str) -> None:
        if command in self._decoders:
            self._speaker = command
        elif command == "adapter":
            self._tell("There is no adapter. Start the chat with --adapter.")
        elif command == "system":
            self._system = [{"role": "system", "content": text}] if text else []
        elif command == "reset":
            self._turns = []
        else:
            self._tell(HELP if command == "help" else f"There is no command /{command}.\n{HELP}")

    def _answer(self, question: str) -> None:
        turns = [*self._turns, {"role": "user", "content": question}]
        try:
            prompt = self._encoder.encode([*self._system, *turns])
        except BadRowError as error:
            self._tell(f"That was not sent: {error}. /reset starts a new conversation.")
            return
        # Rank 0's prompt, since the template may write the date.
        reply = Reply(
            replace(self._ranks.broadcast(prompt), row={}), self._tokenizer, seed=self._seed, row=self._replies
        )
        self._replies, shown = self._replies + 1, ""
        self._signals.take_interrupt()  # One that came at the prompt.
        for _ in self._decoders[self._speaker].stream([reply], self._is_interrupted):
            shown = self._show_more(reply.settled_text, shown)
        self._show_more(f"{reply.settled_text}\n", shown)
        if not reply.has_stopped:
            self._tell("[cut off: see sampling.max_new_tokens]" if reply.is_finished else "[stopped]")
        if reply.settled_text.strip():
            self._turns = [*turns, {"role": "assistant", "content": reply.settled_text}]

    def _is_interrupted(self) -> bool:
        return self._ranks.is_main and self._signals.take_interrupt()

    def _show_more(self, text: str, shown: str) -> str:
        self._show(text[len(shown) :])
        return max(text, shown, key=len)

    def _show(self, text: str) -> None:
        try:
            if self._ranks.is_main:
                print(printable(text), end="", flush=True)
        except OSError as error:
            raise LorapipeError(f"The reply cannot be written: {error.strerror}.") from error

    def _tell(self, notice: str) -> None:
        if self._ranks.is_main:
            print(printable(notice), file=sys.stderr, flush=True)
