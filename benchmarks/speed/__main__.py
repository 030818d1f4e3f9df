"""Time lorapipe and TRL on the same rows, alternately. Run nothing else meanwhile."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.against_release import make_sides
from benchmarks.speed.cases import CASES, Case
from benchmarks.speed.contenders import Result, Trl
from benchmarks.speed.operations import matmul_rate, needed_work


def compare(case: Case, runs: int, search: bool) -> None:
    job, contenders = case.job, case.contenders + case.alternatives * search
    print(
        f"{job.model}, {job.dtype}{', nf4' * job.nf4}: {sum(len(step.rows) for step in job.timed_steps)} rows of "
        f"{job.tokens:,} tokens in all are timed"
    )
    rate = matmul_rate(job.dtype)
    results: dict[str, list[Result]] = {contender.name: [] for contender in contenders}
    for run in range(1, runs + 1):
        for contender in contenders:
            results[contender.name].append(result := contender.run(job))
            speed = job.tokens / result.seconds
            print(
                f"  run {run}, {contender.name}: {speed:,.1f} tokens/s, {result.busy_cores:.2f} cores busy", flush=True
            )
        if run == 1:  # Of the peer's other settings, only one that beats the chosen ones is worth more runs.
            peers = [contender for contender in contenders if isinstance(contender, Trl)]
            fastest = min(peers, key=lambda peer: results[peer.name][0].seconds)
            contenders = case.contenders + [fastest] * (fastest not in case.contenders)
    rate = max(rate, matmul_rate(job.dtype))

    ours = results[contenders[0].name]
    our_seconds = median(result.seconds for result in ours)
    print("\n| Contender | Runs | Median tokens/s | Range | Ours is | Peak GiB | Loss |\n" + "|---" * 7 + "|")
    for name, found in results.items():
        speeds = [job.tokens / result.seconds for result in found]
        print(
            f"| {name} | {len(found)} | {median(speeds):,.1f} | {min(speeds):,.1f} to {max(speeds):,.1f} "
            f"| {job.tokens / our_seconds / median(speeds):.2f}x | {median(r.peak_gib for r in found):.2f} "
            f"| {found[0].loss:.3f} |"
        )
    if job.is_about_memory:
        growth = {name: median(r.peak_gib - r.begin.resident_gib for r in found) for name, found in results.items()}
        print("\nPeak above the loaded model:", "; ".join(f"{name} {gib:.2f} GiB" for name, gib in growth.items()))

    work = needed_work(job)
    print(
        f"\nWe compute {work.computed_tokens / job.tokens:.1%} of the rows' tokens, and "
        f"{work.padding_tokens / work.computed_tokens:.1%} of that is padding."
    )
    idle = [median(shares) for shares in zip(*(result.idle_shares for result in ours), strict=True)]
    print("Idle share by stage:", ", ".join(f"{share:.1%}" for share in idle))
    if not job.is_dpo:
        used = work.operations / our_seconds / contenders[0].ranks
        print(
            f"The job needs {work.operations / job.tokens / 1e9:.3f} GFLOP a token. We do {used / 1e9:,.1f} GFLOP/s "
            f"of those, {used / rate:.1%} of the measured {rate / 1e9:,.1f}.\n"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument(
        "--data", type=Path, help="the folder that docs/benchmarks.md describes; default: generated rows"
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--search", action="store_true", help="also try the peer's other settings, once each")
    parser.add_argument("--release", metavar="REV", help="also time lorapipe as it was at this git revision")
    args = parser.parse_args()
    if not args.data:
        print("No --data, so the rows are generated.")
    with tempfile.TemporaryDirectory() as scratch:
        release = make_sides(Path(scratch), args.release)[0].source if args.release else None
        for name in args.cases:
            folder = Path(scratch) / name
            folder.mkdir()
            case = CASES[name](folder, args.data)
            if release:
                case.contenders.insert(1, replace(case.contenders[0], name=f"lorapipe {args.release}", source=release))
            compare(case, args.runs, args.search)


if __name__ == "__main__":
    main()
