"""Signal a run whose output is broken, resume it, and compare it with an uninterrupted run.

    python -m benchmarks.signals [--stages 1 3] [--signals Ctrl-C SIGTERM SIGHUP] [--outputs closed full ...]

Each case starts `lorapipe train` as a shell would. It passes if the command exits with status 0 and leaves a checkpoint
of its last step, and if the resumed run's exports, last checkpoint and metrics are the same, bit for bit.
"""

import argparse
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from benchmarks.faults import RESUME, STEPS_PER_EPOCH, differences, make_config
from lorapipe.distributed.launcher import lorapipe_command
from tests.support.runs import TIME_LIMIT, Run, train, write_config

SIGNALS = {"Ctrl-C": signal.SIGINT, "SIGTERM": signal.SIGTERM, "SIGHUP": signal.SIGHUP}
OUTPUTS = ("closed", "full", "dead-pipe", "unread-pipe", "closed-terminal")
EPOCHS = 12


def make_quiet_config(folder: Path, stages: int) -> dict[str, Any]:
    """Until its last step, only a signal makes this run write a checkpoint."""
    return make_config(folder, EPOCHS) | {
        "pipeline_stages": stages,
        "checkpoint_steps": EPOCHS * STEPS_PER_EPOCH,
        "save_checkpoint_on_epoch_end": False,
        "save_every_n_epochs": 0,
        "save_steps": None,
        "eval_steps": 16,
        "steps_per_print": 1,
    }


@contextmanager
def broken_output(kind: str) -> Iterator[tuple[int, Callable[[], None]]]:
    """A descriptor for the command to print to, and what breaks it in mid-run, if it is not broken from the start."""
    with ExitStack() as stack:
        if kind in ("closed", "full"):
            yield stack.enter_context(Path("/dev/full").open("wb")).fileno(), lambda: None
            return
        ends = os.openpty() if kind == "closed-terminal" else os.pipe()
        reader, writer = (
            stack.enter_context(os.fdopen(end, mode, 0)) for end, mode in zip(ends, ("rb", "wb"), strict=True)
        )
        if kind == "unread-pipe":
            os.set_blocking(writer.fileno(), False)
            while writer.write(bytes(4096)):
                pass
            os.set_blocking(writer.fileno(), True)
        yield writer.fileno(), (lambda: None) if kind == "unread-pipe" else reader.close


def _wait_for_step(step: int, process: subprocess.Popen[bytes], output_dir: Path) -> None:
    deadline = time.monotonic() + TIME_LIMIT
    while not any(log.read_bytes().count(b"\n") > step for log in output_dir.glob("*/metrics.jsonl")):
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"The run did not reach step {step}. Its status is {process.poll()}.")
        time.sleep(0.01)


def interrupt(folder: Path, config: dict[str, Any], signal_name: str, output: str) -> tuple[Run, float]:
    """The stopped run, and the seconds from the signal to its end."""
    path = write_config(folder / "config.toml", {"output_dir": folder / "runs", **config})
    command, env = lorapipe_command(["train", "--config", str(path)])
    env |= {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "TERM": "xterm"}
    env["XDG_CACHE_HOME"] = str(folder / "cache")

    def as_in_a_shell() -> None:
        for number in SIGNALS.values():
            signal.signal(number, signal.SIG_DFL)
        if output == "closed":
            os.closerange(1, 3)

    with (
        broken_output(output) as (descriptor, break_output),
        subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=descriptor,
            stderr=descriptor,
            start_new_session=True,
            preexec_fn=as_in_a_shell,
        ) as process,
    ):
        try:
            _wait_for_step(1, process, folder / "runs")
            break_output()
            _wait_for_step(2, process, folder / "runs")
            # A terminal signals the whole group, and `kill` only the command.
            (os.kill if signal_name == "SIGTERM" else os.killpg)(process.pid, SIGNALS[signal_name])
            signalled = time.monotonic()
            with suppress(subprocess.TimeoutExpired):
                process.wait(TIME_LIMIT)
        finally:
            process.kill()  # Its ranks die with it.
    return Run(folder / "runs", [process.returncode], []), time.monotonic() - signalled


def faults_of(stopped: Run, config: dict[str, Any], expected: Run) -> list[str]:
    step = stopped.metrics[-1]["step"]
    if stopped.statuses != [0]:
        return [f"status {stopped.statuses[0]}"]
    if (stopped.folder / "final").exists():
        return ["it trained to the end"]
    if not (stopped.folder / f"global_step{step}").exists():
        return [f"no checkpoint of step {step}"]
    resumed = train(stopped.output_dir.parent, config, RESUME)
    if f"Resuming from {stopped.folder}/global_step{step}." not in resumed.output:
        return ["it did not resume from that checkpoint"]
    return list(differences(resumed, expected))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--signals", choices=SIGNALS, nargs="+", default=list(SIGNALS))
    parser.add_argument("--outputs", choices=OUTPUTS, nargs="+", default=OUTPUTS)
    args = parser.parse_args()

    passed = []
    for stages in args.stages:
        with tempfile.TemporaryDirectory() as name:
            config = make_quiet_config(Path(name), stages)
            expected = train(Path(name, "uninterrupted"), config)
            for signal_name, output in itertools.product(args.signals, args.outputs):
                stopped, seconds = interrupt(Path(name, f"{signal_name}-{output}"), config, signal_name, output)
                case = f"{stages} stage(s)  {signal_name:8} {output:16} step {stopped.metrics[-1]['step']:2}"
                faults = faults_of(stopped, config, expected)
                print(f"{case}  ended in {seconds:4.1f} s  {'; '.join(faults) or 'bit-identical'}", flush=True)
                passed.append(not faults)
    print(f"{sum(passed)} of {len(passed)} cases passed.")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
