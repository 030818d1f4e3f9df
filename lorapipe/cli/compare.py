"""Show runs side by side, best first, with the settings on which they differ.

The order is by the best eval loss. Runs that have none follow, by their recent
training loss, and runs that diverged come last.
"""

import json
import logging
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="FOLDER", help="a run's folder, or any folder that has runs under it"
    )
    parser.add_argument("--json", action="store_true", help="print the runs as JSON, and all else to stderr")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="also draw the loss curves, as .png, .svg or .pdf, among others"
    )


def run(args: Namespace) -> int:
    from lorapipe.comparison import Comparison
    from lorapipe.core.console import console

    # The log prints to standard output, which is kept for the result.
    with redirect_stdout(sys.stderr):
        comparison = Comparison.of(args.folders)
        if args.plot:
            from lorapipe.comparison.plot import write_plot

            write_plot(comparison, args.plot)
        if args.json:
            for caution in comparison.cautions:
                logger.warning("%s", caution)
    if args.json:
        print(json.dumps(comparison.to_json(), indent=2))
    else:
        console.print(comparison)
    return 0
