"""From a command that runs a model to its ranks, which it starts unless a launcher has done so."""

import logging
import threading
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from lorapipe import __version__
from lorapipe.cli.imports import without_garbage_collection
from lorapipe.cli.options import add_config_arguments, check_launched_ranks, positive

if TYPE_CHECKING:
    from lorapipe.config import Config
    from lorapipe.distributed.context import RankContext

logger = logging.getLogger(__name__)

_FIRST_LINE_SECONDS = 0.5
_IMPORTING = "Importing torch, Transformers and DeepSpeed"


def add_rank_arguments(parser: ArgumentParser, default: str = "one per GPU, or pipeline_stages on a CPU") -> None:
    parser.add_argument("--ranks", type=positive, metavar="N", help=f"processes to start (default: {default})")
    # Launchers pass this by habit. The environment holds the same fact.
    parser.add_argument("--local_rank", "--local-rank", type=int, help=SUPPRESS)


def add_inference_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser, required=False)
    parser.add_argument("--adapter", type=Path, metavar="DIR", help="an export of a run, or any PEFT LoRA folder")


def ranks_to_start(args: Namespace, load: Callable[[int | None], "Config"], *, replicates: bool = True) -> int | None:
    """None if this process is a rank itself. `load` checks the config for a number of ranks."""
    from lorapipe.distributed.devices import check_gpus_suffice, choose_rank_count, configure_allocator, count_gpus
    from lorapipe.distributed.logging_setup import muted
    from lorapipe.distributed.placement import find_placement

    configure_allocator()
    with muted("lorapipe.config.findings"):  # Each rank reads the config again, and rank 0 gives its notices then.
        if placement := find_placement():
            check_launched_ranks(args.ranks, placement.world_size)
            with _announcing(f"{_IMPORTING}."):
                load(placement.world_size)
            check_gpus_suffice(placement.local_size, count_gpus())
            return None
        with _announcing(f"lorapipe {__version__} is starting{f' {args.config}' if args.config else ''}."):
            stages = load(args.ranks).pipeline_stages
        ranks = choose_rank_count(stages, args.ranks, count_gpus())
        ranks = ranks if replicates or args.ranks or stages == "auto" else stages
        load(ranks)
    return ranks if ranks > 1 else None


def world_size() -> int:
    from lorapipe.distributed.placement import Placement, find_placement

    return (find_placement() or Placement()).world_size


@contextmanager
def joining(config: "Config", package: str) -> Iterator["RankContext"]:
    """Meet the other ranks, and import the package that does the command's work."""
    from lorapipe.core.phases import phase
    from lorapipe.distributed.context import join_run

    with ExitStack() as stack:
        with without_garbage_collection(), phase(_IMPORTING):
            context = stack.enter_context(join_run(config.timeout_seconds, trains=config.trains))
            import_module(package)
        yield context


def inference_config(args: Namespace, exports: Sequence[Path], ranks: int | None, *, scores: bool = False) -> "Config":
    from lorapipe.config.inference import load_inference_config

    return load_inference_config(args.config, exports, args.overrides, scores=scores, world_size=ranks)


def adapter_to_run(args: Namespace, config: "Config") -> Path | None:
    """An export of a whole model is the config's `model` by now."""
    from lorapipe.config.sources.export import is_adapter

    if args.adapter:
        return args.adapter if is_adapter(args.adapter) else None
    return Path(config.init_adapter) if config.init_adapter else None


@contextmanager
def _announcing(line: str) -> Iterator[None]:
    """Print the line once the block has succeeded, or sooner if it is slow: a plugin may import torch."""
    announce = cache(lambda: logger.info("%s", line))
    timer = threading.Timer(_FIRST_LINE_SECONDS, announce)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
    announce()
