"""Time lorapipe and TRL on the same rows, alternately. Run nothing else meanwhile."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.against_release import make_sides
from benchmarks.speed.cases import CASES, Case
from benchmarks.speed.comparison import compare
from benchmarks.speed.contenders import Lorapipe


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument(
        "--data", type=Path, help="the folder that docs/benchmarks.md describes; default: generated rows"
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--search", action="store_true", help="also try the peer's other settings, once each")
    parser.add_argument(
        "--alternatives",
        metavar="TEXT",
        action="append",
        default=[],
        help="try only those of the other settings whose name has this text; may be repeated",
    )
    parser.add_argument(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="a config key for lorapipe, but not for --release; may be repeated",
    )
    parser.add_argument("--release", metavar="REV", help="also time lorapipe as it was at this git revision")
    return parser.parse_args()


def as_requested(case: Case, args: argparse.Namespace, release: Path | None) -> Case:
    contenders = [
        replace(each, overrides=tuple(args.set)) if isinstance(each, Lorapipe) else each for each in case.contenders
    ]
    if release:
        ours = case.contenders[0]
        settings = {key: value for key, value in ours.settings.items() if key != "compile"}  # It may lack that key.
        contenders.insert(1, replace(ours, name=f"lorapipe {args.release}", settings=settings, source=release))
    texts = args.alternatives or [""] * args.search
    alternatives = [each for each in case.alternatives if any(text in each.name for text in texts)]
    if args.alternatives and not alternatives:
        print("No alternative matches. There are:", "; ".join(each.name for each in case.alternatives) or "none")
    return replace(case, contenders=contenders, alternatives=alternatives)


def main() -> None:
    args = parse_arguments()
    if not args.data:
        print("No --data, so the rows are generated.")
    with tempfile.TemporaryDirectory() as scratch:
        release = make_sides(Path(scratch), args.release)[0].source if args.release else None
        for name in args.cases:
            folder = Path(scratch) / name
            folder.mkdir()
            compare(as_requested(CASES[name](folder, args.data), args, release), args.runs)


if __name__ == "__main__":
    main()
