"""Talk to a model in the terminal, in the chat template that was trained.

/base and /adapter choose who answers, /system TEXT sets the system message, and /reset forgets the conversation.
Ctrl-C stops a reply, and Ctrl-D leaves. From a pipe, each line is a message, and only the replies are printed.
"""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from functools import partial

from lorapipe.cli import launching


def add_arguments(parser: ArgumentParser) -> None:
    launching.add_inference_arguments(parser)
    launching.add_rank_arguments(parser, default="pipeline_stages")


def run(args: Namespace) -> int:
    from lorapipe.distributed.launcher import start_ranks

    load, replies = partial(launching.inference_config, args, [args.adapter] if args.adapter else []), sys.stdout
    with redirect_stdout(sys.stderr):
        if ranks := launching.ranks_to_start(args, load, replicates=False):
            return start_ranks(args.argv, ranks, passes_interrupts=True)
        config = load(launching.world_size())
        with launching.joining(config, "lorapipe.inference") as context, redirect_stdout(replies):
            from lorapipe.inference import chat

            chat(config, launching.adapter_to_run(args, config), context)
    return 0
