"""Answer a file of prompts, on the stages and the quantized weights that train.

The output has each row as it was given, with `completion` and `completion_ids`. After an interruption, the same
command goes on where it was. The keys of [sampling] say how tokens are drawn, as in --set sampling.temperature=0.
"""

from argparse import ArgumentParser, Namespace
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
    from lorapipe.distributed.launcher import start_ranks

    try:
        prompts = find_data(args.prompts, [Path.cwd()])
    except UserError as error:
        raise UserError(f"--prompts {args.prompts}: {error}") from None
    if args.output.resolve() in [Path(path).resolve() for path in (prompts, args.config) if path]:
        raise UserError(f"--output {args.output} would overwrite an input of this command. Name another file.")
    load = partial(launching.inference_config, args, [args.adapter] if args.adapter else [])
    if ranks := launching.ranks_to_start(args, load):
        return start_ranks(args.argv, ranks)

    config = load(launching.world_size())
    with launching.joining(config, "lorapipe.inference") as context:
        from lorapipe.inference import generate_file

        generate_file(config, launching.adapter_to_run(args, config), prompts, args.output, context)
    return 0
