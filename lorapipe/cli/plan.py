"""Say whether and how a run fits, before any weight is loaded. Needs no GPU.

The exit status is 1 if it does not fit.
"""

import json
import logging
import math
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import nullcontext, redirect_stdout, suppress
from typing import TYPE_CHECKING

from lorapipe.cli.imports import without_garbage_collection
from lorapipe.cli.options import add_config_arguments

if TYPE_CHECKING:
    from lorapipe.config import Config
    from lorapipe.planner import Hardware, Report

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--gpus",
        type=_sizes,
        metavar="GIB,...",
        help="plan for GPUs of these sizes, as in 24,24,16 (default: those here)",
    )
    parser.add_argument("--json", action="store_true", help="print the plan as JSON, and all else to stderr")


def run(args: Namespace) -> int:
    from lorapipe.core.console import console

    with redirect_stdout(sys.stderr) if args.json else nullcontext():
        report = _make_report(args)
    if args.json:
        print(json.dumps(report.to_json(), indent=2))
    else:
        console.print(report)
    return 0 if report.plan.fits else 1


def _make_report(args: Namespace) -> "Report":
    from lorapipe.config import load_config
    from lorapipe.distributed.devices import choose_rank_count, count_gpus
    from lorapipe.distributed.logging_setup import muted

    with muted():
        config, _ = load_config(args.config, overrides=args.overrides)
    sizes = args.gpus or config.gpu_memory_gib
    gpus = 0 if args.gpus else count_gpus()
    ranks = len(sizes) if isinstance(sizes, tuple) else choose_rank_count(config.pipeline_stages, None, gpus)
    config, _ = load_config(args.config, overrides=args.overrides, world_size=ranks)

    with without_garbage_collection():
        from lorapipe.dataloader import load_tokenizer, prepare_data
        from lorapipe.distributed.ranks import Ranks
        from lorapipe.models import check_model
        from lorapipe.planner import Planner, Report, tracing_errors

    check_model(config)
    tokenizer = load_tokenizer(config)
    data = prepare_data(config, tokenizer, Ranks())
    planner = Planner(data, _hardware(config, args.gpus, ranks, gpus), len(tokenizer))
    with tracing_errors():
        return Report.of(planner, planner.plan(config))


def _hardware(config: "Config", asked: tuple[float, ...] | None, ranks: int, gpus: int) -> "Hardware":
    """The GPUs asked for; or else what `lorapipe train` would run on here."""
    import torch

    from lorapipe.planner import Device, Hardware
    from lorapipe.planner.hardware import GIB

    if asked:
        return Hardware(tuple(Device(size * GIB) for size in asked))
    if not gpus:
        logger.info("There is no GPU here, so this plan is for the CPU. To plan for GPUs, add --gpus 24,24.")
    # Ranks beyond this machine's GPUs are taken to be on machines like it.
    here = [
        Device.of(torch.device(f"cuda:{index}" if gpus else "cpu"), ranks) for index in range(min(gpus or 1, ranks))
    ]
    return Hardware.configured([here[rank % len(here)] for rank in range(ranks)], config)


def _sizes(text: str) -> tuple[float, ...]:
    with suppress(ValueError):
        sizes = tuple(float(word) for word in text.split(","))
        if all(0 < size < math.inf for size in sizes):
            return sizes
    raise ArgumentTypeError(f"expected each GPU's memory in GiB, as in 24,24,16, not '{text}'")
