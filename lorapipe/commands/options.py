"""The flags of every command that reads a config."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lorapipe.config import Config


def add_config_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, required=True, metavar="FILE", help="the run's TOML file")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="overrides",
        metavar="KEY=VALUE",
        help="override a key of the file, as in --set optimizer.lr=1e-4; repeatable",
    )


def config_from(args: Namespace) -> "Config":
    from lorapipe.config import load_config

    config, _ = load_config(args.config, overrides=args.overrides)
    return config
