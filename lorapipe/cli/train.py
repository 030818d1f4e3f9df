"""Train a model, starting one rank per GPU unless a launcher has done so."""

import json
import logging
from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from lorapipe.cli import launching
from lorapipe.cli.options import add_config_arguments, positive

if TYPE_CHECKING:
    from lorapipe.config import Config, ConfigSource

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_config_arguments(parser)
    launching.add_rank_arguments(parser)
    parser.add_argument(
        "--resume_from_checkpoint",
        nargs="?",
        const=True,
        metavar="DIR",
        help="go on from DIR, or from the newest whole checkpoint in output_dir",
    )
    parser.add_argument("--debug_dataset", type=positive, metavar="N", help="print N training rows and stop")
    parser.add_argument("--no_quantiles", action="store_true", help="leave the quantiles out of the metrics")
    parser.add_argument(
        "--deepspeed_config", type=Path, metavar="FILE", help="a DeepSpeed JSON file; its values win over the TOML"
    )
    # Users of DeepSpeed pass this by habit.
    parser.add_argument("--deepspeed", action="store_true", help=SUPPRESS)


def run(args: Namespace) -> int:
    from lorapipe.distributed.launcher import start_ranks

    if ranks := launching.ranks_to_start(args, lambda world_size: _load(args, world_size)[0]):
        return start_ranks(args.argv, ranks)
    return _train(args, *_load(args, launching.world_size()))


def _load(args: Namespace, world_size: int | None) -> "tuple[Config, ConfigSource]":
    from lorapipe.config import load_config

    overrides = list(args.overrides)
    if args.resume_from_checkpoint is not None:
        # JSON's `true` and its strings are TOML too.
        overrides.append(f"resume_from_checkpoint={json.dumps(args.resume_from_checkpoint, ensure_ascii=False)}")
    return load_config(args.config, overrides=overrides, deepspeed_config=args.deepspeed_config, world_size=world_size)


def _train(args: Namespace, config: "Config", source: "ConfigSource") -> int:
    with launching.joining(config, "lorapipe.trainer") as context:
        from lorapipe.core.run_files import GIVEN_CONFIG, SWEEP_CONFIG
        from lorapipe.dataloader import print_samples
        from lorapipe.distributed.outcome import record_run_folder
        from lorapipe.distributed.shared_storage import check_output_dir
        from lorapipe.saver import find_resumes
        from lorapipe.trainer import build_job, conclude_sweep, load_data, train

        if args.debug_dataset:
            resumes = find_resumes(config, context.ranks, will_write=False)
            _, tokenizer, data = load_data(config, context.ranks, resumes)
            if context.ranks.is_main:
                print_samples(data, tokenizer, args.debug_dataset)
        else:
            check_output_dir(config.output_dir, context.ranks)
            with build_job(config, source, context, quantiles=not args.no_quantiles) as job:
                summary, *_ = summaries = train(job.runs, context, job.memory)
                if config.sweep:
                    summary = conclude_sweep(job.runs, summaries, job.sweep_folders, context.ranks)
            record_run_folder(summary.folder)
            stored_config = summary.folder / (SWEEP_CONFIG if config.sweep else GIVEN_CONFIG)
            logger.info("%s", summary.describe(*_repeated_flags(args, stored_config)))
    return 0


def _repeated_flags(args: Namespace, stored_config: Path) -> tuple[list[str], list[str] | None]:
    """The flags that give this run's config, and the others of `train`; None if it takes a launcher to repeat it."""
    from lorapipe.config.load import ONE_TIME_KEYS
    from lorapipe.distributed.outcome import is_scratch_file
    from lorapipe.distributed.placement import Placement, find_placement

    config_flags = ["--config", str(stored_config if is_scratch_file(args.config) else args.config)]
    for flag in args.overrides:
        if flag.partition("=")[0].strip() not in ONE_TIME_KEYS:
            config_flags += ["--set", flag]
    place = find_placement() or Placement()
    others = ["--ranks", str(place.world_size)] * (place.world_size > 1 or args.ranks is not None)
    others += ["--deepspeed_config", str(args.deepspeed_config)] * bool(args.deepspeed_config)
    others += ["--no_quantiles"] * args.no_quantiles
    return config_flags, others if place.local_size == place.world_size else None
