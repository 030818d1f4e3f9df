"""Running a case's contenders alternately, and printing how they compare."""

from statistics import median

from benchmarks.speed.cases import Case
from benchmarks.speed.contenders import Contender, ContenderFailed, Lorapipe, Result, Trl
from benchmarks.speed.job import Job
from benchmarks.speed.operations import matmul_rate, needed_work

TARGET_OVER_RIVALS = 1.2

Results = dict[str, list[Result]]


def compare(case: Case, runs: int) -> None:
    job = case.job
    print(
        f"{job.model}, {job.dtype}{', nf4' * job.nf4}: {sum(len(step.rows) for step in job.timed_steps)} rows of "
        f"{job.tokens:,} tokens in all are timed"
    )
    rate = matmul_rate(job.dtype)
    results = _measure(case, runs)
    rate = max(rate, matmul_rate(job.dtype))
    ours = case.contenders[0]
    _print_table(job, results, _seconds(results[ours.name]))
    if case.rivals:
        _print_target(case, results)
    _print_work(job, ours, results[ours.name], rate)


def _measure(case: Case, runs: int) -> Results:
    results: Results = {}
    for contender in case.contenders:
        _run(contender, case.job, results)
    for contender in case.alternatives + case.rivals:
        if not contender.is_installed():
            print(f"  Skipped {contender.name}: {contender.needs} is not installed.")
            continue
        try:
            _run(contender, case.job, results)
        except ContenderFailed as failure:
            print(f"  Left out, since {failure}", flush=True)

    # Of the other settings, only one that beats the chosen ones is worth more runs.
    peers: list[Contender] = [each for each in case.contenders + case.alternatives if isinstance(each, Trl)]
    fastest = [_fastest(peers, results), _fastest(case.rivals, results)]
    repeated = case.contenders + [each for each in fastest if each and each not in case.contenders]
    for contender in repeated * (runs - 1):
        _run(contender, case.job, results)
    return results


def _run(contender: Contender, job: Job, results: Results) -> None:
    result = contender.run(job)
    print(
        f"  run {len(results.get(contender.name, ())) + 1}, {contender.name}: {job.tokens / result.seconds:,.1f} "
        f"tokens/s, {result.busy_cores:.2f} cores busy",
        flush=True,
    )
    ours = next(iter(results.values()), [result])[0]
    if result.trained_parameters != ours.trained_parameters:
        raise ContenderFailed(
            f"{contender.name} trains {result.trained_parameters:,} parameters, not {ours.trained_parameters:,}."
        )
    results.setdefault(contender.name, []).append(result)


def _fastest(contenders: list[Contender], results: Results) -> Contender | None:
    finished = [contender for contender in contenders if contender.name in results]
    return min(finished, key=lambda contender: _seconds(results[contender.name]), default=None)


def _seconds(results: list[Result]) -> float:
    return median(result.seconds for result in results)


def _print_table(job: Job, results: Results, our_seconds: float) -> None:
    print("\n| Contender | Runs | Median tokens/s | Range | Ours is | Peak GiB | Loss |\n" + "|---" * 7 + "|")
    for name, found in results.items():
        speeds = [job.tokens / result.seconds for result in found]
        print(
            f"| {name} | {len(found)} | {median(speeds):,.1f} | {min(speeds):,.1f} to {max(speeds):,.1f} "
            f"| {job.tokens / our_seconds / median(speeds):.2f}x | {median(r.peak_gib for r in found):.2f} "
            f"| {found[0].loss:.3f} |"
        )
    print(f"\nEach trains {next(iter(results.values()))[0].trained_parameters:,} parameters.")
    for name, found in results.items():
        if count := max(result.recompilations for result in found):
            print(f"Not a fair figure: {name} had {count} recompilations while it was timed.")
    if job.is_about_memory:
        growth = {name: median(r.peak_gib - r.begin.resident_gib for r in found) for name, found in results.items()}
        print("Peak above the loaded model:", "; ".join(f"{name} {gib:.2f} GiB" for name, gib in growth.items()))


def _print_target(case: Case, results: Results) -> None:
    rival = _fastest(case.rivals, results)
    if not rival:
        print(f"Neither Unsloth nor TRL with Liger ran, so the target of {TARGET_OVER_RIVALS}x is not checked.")
        return
    print(f"Of Unsloth and TRL with Liger, the fastest that ran is {rival.name}.")
    for ours in (contender for contender in case.contenders if isinstance(contender, Lorapipe)):
        ratio = _seconds(results[rival.name]) / _seconds(results[ours.name])
        verdict = "meets" if ratio >= TARGET_OVER_RIVALS else "misses"
        print(f"  {ours.name} is {ratio:.2f}x that, which {verdict} the target of {TARGET_OVER_RIVALS}x.")


def _print_work(job: Job, ours: Contender, results: list[Result], rate: float) -> None:
    work = needed_work(job)
    print(
        f"\nWe compute {work.computed_tokens / job.tokens:.1%} of the rows' tokens, and "
        f"{work.padding_tokens / work.computed_tokens:.1%} of that is padding."
    )
    idle = [median(shares) for shares in zip(*(result.idle_shares for result in results), strict=True)]
    print("Idle share by stage:", ", ".join(f"{share:.1%}" for share in idle))
    if not job.is_dpo:
        used = work.operations / _seconds(results) / ours.ranks
        print(
            f"The job needs {work.operations / job.tokens / 1e9:.3f} GFLOP a token. We do {used / 1e9:,.1f} GFLOP/s "
            f"of those, {used / rate:.1%} of the measured {rate / 1e9:,.1f}.\n"
        )
