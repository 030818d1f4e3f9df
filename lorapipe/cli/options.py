"""Flags that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from lorapipe.errors import UserError


def add_config_arguments(parser: ArgumentParser, *, required: bool = True) -> None:
    about = "the run's TOML file" + ("" if required else " (default: the settings of the export given as --adapter)")
    parser.add_argument("--config", type=Path, required=required, metavar="FILE", help=about)
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="overrides",
        metavar="KEY=VALUE",
        help="override a key of the file, as in --set optimizer.lr=1e-4; repeatable",
    )


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ArgumentTypeError(f"expected a whole number above 0, not '{text}'")
    return int(text)


def check_launched_ranks(requested: int | None, launched: int) -> None:
    if requested not in (None, launched):
        raise UserError(f"--ranks {requested}: the launcher has already started {launched}. Leave --ranks out.")
