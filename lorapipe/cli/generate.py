"""Answer a file of prompts, on the stages and the quantized weights that train.

The output has each row as it was given, with `completion` and `completion_ids`. After an interruption, the same
command goes on where it was. The keys of [sampling] say how tokens are drawn, as in --set sampling.temperature=0.
"""

import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path

from lorapipe.cli import launching
from lorapipe.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    launching.add_inference_arguments(parser)
    parser.add_argument(
        "--prompts", required=True, metavar="FILE", help="rows in any shape that training reads, or one prompt a line"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="the JSON Lines file to write")
    launching.add_rank_arguments(parser)


def run(args: Namespace) -> int:
    from lorapipe.config.sources.paths import find_data

    try:
        prompts = find_data(args.prompts, [Path.cwd()])
    except UserError as error:
        raise UserError(f"--prompts {args.prompts}: {error}") from None
    _check_output(args.output, Path(prompts), args.config)
    # Where the replies go to standard output, all else must not.
    is_on_stdout = args.output.exists() and os.path.samestat(args.output.stat(), os.fstat(1))
    with redirect_stdout(sys.stderr) if is_on_stdout else nullcontext():
        return _generate(args, prompts)


def _check_output(output: Path, prompts: Path, config: Path | None) -> None:
    if output.is_dir():
        raise UserError(f"--output {output} is a folder. Name a file.")
    target = output.resolve()
    if (
        target.is_relative_to(prompts.resolve())
        or output.absolute().match(str(prompts))
        or (config and target == config.resolve())
    ):
        raise UserError(
            f"--output {output} would overwrite an input of this command, or become one. Name another file."
        )


def _generate(args: Namespace, prompts: str) -> int:
    from lorapipe.distributed.launcher import start_ranks

    load = partial(launching.inference_config, args, [args.adapter] if args.adapter else [])
    if ranks := launching.ranks_to_start(args, load):
        return start_ranks(args.argv, ranks)

    config = load(launching.world_size())
    with launching.joining(config, "lorapipe.inference") as context:
        from lorapipe.inference import generate_file

        generate_file(config, launching.adapter_to_run(args, config), prompts, args.output, context)
    return 0
