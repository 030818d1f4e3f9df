"""Score the eval sets with the base model and with each adapter, after one load."""

import json
import math
import sys
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from lorapipe.cli import launching
from lorapipe.cli.options import add_config_arguments
from lorapipe.errors import UserError

if TYPE_CHECKING:
    from lorapipe.inference.scores import Scores

_SHOWN = ("loss", "reward", "completion_length", "reward_accuracy", "perplexity", "top1_accuracy")
"""The table has the first three of these that there are."""


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser, required=False)
    parser.add_argument(
        "--adapter", action="append", default=[], metavar="DIR", help="an export, or any PEFT LoRA folder; repeatable"
    )
    parser.add_argument("--json", action="store_true", help="print all metrics as JSON, and all else to stderr")
    launching.add_rank_arguments(parser)


def run(args: Namespace) -> int:
    from lorapipe.distributed.launcher import start_ranks

    load = partial(launching.inference_config, args, list(map(Path, args.adapter)), scores=True)
    with redirect_stdout(sys.stderr) if args.json else nullcontext():
        if ranks := launching.ranks_to_start(args, load):
            return start_ranks(args.argv, ranks)
        config = load(launching.world_size())
        adapters = _by_name(args.adapter or [*filter(None, [config.init_adapter])])
        with launching.joining(config, "lorapipe.inference") as context:
            from lorapipe.inference import score_adapters

            scores = score_adapters(config, adapters, context)
    if context.ranks.is_main:
        (_print_json if args.json else _print_table)(scores)
    return 0


def _by_name(exports: list[str]) -> dict[str, Path | None]:
    from lorapipe.config.sources.export import is_adapter

    if whole := next((name for name in exports if not is_adapter(Path(name))), None):
        if len(exports) > 1:
            raise UserError(f"{whole} is a whole model, which cannot share a load with others. Score it alone.")
        return {whole: None}
    if "base" in exports:
        raise UserError("--adapter base: that is the base model's name in the results. Write ./base.")
    return {"base": None} | {name: Path(name) for name in exports}


def _print_json(scores: "Scores") -> None:
    finite = {
        model: {name: {key: x if math.isfinite(x) else None for key, x in own.items()} for name, own in sets.items()}
        for model, sets in scores.items()
    }
    print(json.dumps(finite, indent=2))


def _print_table(scores: "Scores") -> None:
    from rich import box
    from rich.table import Column, Table

    from lorapipe.core.console import console

    present = {metric for sets in scores.values() for metrics in sets.values() for metric in metrics}
    shown = [metric for metric in _SHOWN if metric in present][:3]
    metrics = (Column(metric, justify="right") for metric in shown)
    table = Table(Column("eval set", overflow="fold"), *metrics, Column("model", overflow="fold"), box=box.SIMPLE_HEAD)
    for eval_set in next(iter(scores.values())):
        for model, sets in scores.items():
            table.add_row(eval_set, *(f"{sets[eval_set].get(metric, math.nan):.4f}" for metric in shown), model)
    console.print(table)
