"""The command line: arguments in, and an exit status and at most one error message out.

Each command is a module here. Its docstring is its help, and it has `add_arguments(parser)` and `run(args) -> int`.
All of them are imported to answer `--help`, so heavy imports belong inside `run`.
"""

import re
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module
from inspect import cleandoc
from itertools import dropwhile
from typing import NoReturn

from lorapipe import __version__
from lorapipe.errors import LorapipeError, UserError, did_you_mean

COMMANDS = ("init", "data", "plan", "train", "compare", "chat", "generate", "eval", "merge", "doctor")
"""In the order of `--help`."""


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse would print and exit by itself, once on every rank.
        raise UserError(f"{message}\nSee `{self.prog} --help`.")


def build_parser() -> ArgumentParser:
    parser = _Parser(
        prog="lorapipe", description="Fine-tune language models that are too big for one GPU.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"lorapipe {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"lorapipe.cli.{name}")
        description = cleandoc(module.__doc__ or "")
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    from lorapipe.distributed.logging_setup import report_once, set_up_logging
    from lorapipe.distributed.streams import unfailing_output

    # `deepspeed --module lorapipe train` puts its flag before the command.
    words = list(dropwhile(re.compile(r"--local[-_]rank=\d+").fullmatch, sys.argv[1:] if argv is None else argv))
    with ExitStack() as stack:
        try:
            if words and not words[0].startswith("-") and words[0] not in COMMANDS:
                raise UserError(f"There is no command '{words[0]}'.{did_you_mean(words[0], COMMANDS)}")
            args = build_parser().parse_args(words or ["--help"])
            args.argv = words
            # Where the output is the result, none of it may be dropped.
            if words[0] == "generate" or (words[0] == "train" and not args.debug_dataset):
                stack.enter_context(unfailing_output())
            set_up_logging()
            return args.run(args)
        except LorapipeError as error:
            report_once(error)
            return error.exit_status
        except KeyboardInterrupt:
            report_once(LorapipeError("Interrupted."))
            return 1
