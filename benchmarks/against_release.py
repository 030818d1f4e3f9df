"""The working tree against a release, both through the real command line.

python -m benchmarks.against_release weights [CASE ...] [--release REV]
python -m benchmarks.against_release start [--repetitions N] [--release REV]

`weights` trains tiny models with each, and exits with 1 unless the results are the same bit for bit. It gives a
difference as a share of the norm of the release's tensor.
`start` times a second start of the demo, up to its first step. Run nothing else meanwhile.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch
from safetensors.torch import load_file

from tests.support.families import save_family
from tests.support.oracle import make_rows, relative_errors
from tests.support.runs import Run, write_config, write_rows

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "47cf260"
TIME_LIMIT = 900
STEPS = 6
DEMO = ROOT / "examples/demo/config.toml"
MILESTONES = ("Loading", "Training to step", "step 1/")


@dataclass(frozen=True)
class Case:
    ranks: int
    keys: dict[str, Any]
    family: str = "llama"


CASES = {
    "qlora": Case(
        3, {"pipeline_stages": 3, "load_in_4bit": True, "lora_dropout": 0.1, "activation_checkpointing": True}
    ),
    "experts": Case(4, {"pipeline_stages": 2, "load_balancing_loss_coef": 0.02}, "mixtral"),
    "dpo": Case(2, {"pipeline_stages": 2, "rl": {"method": "dpo", "dpo_beta": 0.2}}),
    "zero3": Case(2, {"full_fine_tune": True, "zero_stage": 3}),
    "orpo": Case(1, {"rl": {"method": "orpo", "orpo_lambda": 0.3}}),
    "focal": Case(1, {"loss_type": "focal_loss_star", "focal_loss_gamma": 1.5}),
    "dora": Case(2, {"pipeline_stages": 2, "use_dora": True, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "float16": Case(2, {"pipeline_stages": 2, "pipeline_schedule": "dualpipev", "model_weight_dtype": "float16"}),
}


@dataclass(frozen=True)
class Side:
    name: str
    source: Path
    """The folder that holds the package."""
    scratch: Path

    @contextmanager
    def python(self, *arguments: object) -> Iterator[subprocess.Popen[str]]:
        """Python with this side's package. It and its ranks are killed on leaving, or at the time limit."""
        self.scratch.mkdir(exist_ok=True)
        with subprocess.Popen(
            [sys.executable, "-P", *map(str, arguments)],
            cwd=self.scratch,
            env=os.environ | {"PYTHONPATH": str(self.source), "PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process:

            def kill() -> None:
                if process.poll() is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)

            timer = threading.Timer(TIME_LIMIT, kill)
            timer.start()
            try:
                yield process
            finally:
                timer.cancel()
                kill()
                if process.stdout and not process.stdout.closed:
                    process.stdout.read()  # It ends when the last rank has gone.

    def output_of(self, *arguments: object) -> str:
        with self.python(*arguments) as process:
            output, _ = process.communicate()
        if process.returncode:
            raise SystemExit(f"{output}\nThe {self.name} ended with status {process.returncode}.")
        return output

    def train_arguments(self, config: Path, output_dir: Path) -> list[object]:
        folders = ["--set", f"output_dir={output_dir}", "--set", f"cache_dir={self.scratch / 'cache'}"]
        return ["-m", "lorapipe", "train", "--config", config, *folders]


def make_sides(folder: Path, revision: str) -> tuple[Side, Side]:
    source = folder / "unpacked"
    source.mkdir()
    archive = subprocess.run(["git", "-C", ROOT, "archive", revision], stdout=subprocess.PIPE, check=False)
    if archive.returncode:
        raise SystemExit(f"--release {revision}: git cannot unpack it.")
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    sides = Side("release", source, folder / "release"), Side("working tree", ROOT, folder / "tree")
    for side in sides:
        # An installed lorapipe could otherwise be compared with itself.
        imported = Path(side.output_of("-c", "import lorapipe; print(lorapipe.__file__)").strip())
        if not imported.is_relative_to(side.source):
            raise SystemExit(f"The {side.name} imports {imported}, which is not in {side.source}.")
    return sides


def case_rows(count: int, seed: int, pairs: bool) -> list[dict[str, list[int]]]:
    rows = make_rows([6 + 17 * index % 53 for index in range(count)], seed)
    if pairs:
        for row in rows:
            prompt = row["labels"].count(-100)
            reply = row["input_ids"][: prompt + 1 : -1]
            row["rejected_input_ids"] = row["input_ids"][:prompt] + reply
            row["rejected_labels"] = [-100] * prompt + reply
    return rows


def write_case(folder: Path, case: Case) -> Path:
    folder.mkdir()
    pairs = "rl" in case.keys
    config = {
        "model": save_family(folder / "model", case.family),
        "datasets": [{"dataset_path": write_rows(folder / "train.jsonl", case_rows(44, 0, pairs))}],
        "eval_datasets": [{"dataset_path": write_rows(folder / "eval.jsonl", case_rows(7, 1, pairs))}],
        "sample_packing": True,
        "micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": 4,
        "max_steps": STEPS,
        "optimizer": {"lr": 3e-3},
        "lr_scheduler": "cosine",
        "warmup_steps": 2,
        "eval_steps": 3,
        "eval_before_first_step": True,
        "save_steps": 2,
        "save_every_n_epochs": 0,
    }
    return write_config(folder / "config.toml", config | case.keys)


def bits(tensor: torch.Tensor) -> object:
    """Unlike the tensor, these tell 0 from -0, and one dtype from another."""
    return tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes()


def results_of(run: Run) -> dict[str, dict[str, torch.Tensor]]:
    files = (run.folder / f"global_step{STEPS}").glob("*.safetensors")
    state = {name: tensor for file in files for name, tensor in load_file(file).items() if "/optimizer/" in name}
    losses = {
        f"{tag} at step {line['step']}": torch.tensor(value, dtype=torch.float64)
        for line in run.metrics
        for tag, value in line.items()
        if tag.endswith(("loss", "grad_norm"))
    }
    final, early = run.tensors(), run.tensors("step2")
    if not (final and state and losses):
        raise SystemExit(f"{run.folder} lacks its weights, its optimizer state or its losses.")
    if still := [name for name in final if torch.equal(final[name], early[name])]:
        raise SystemExit(f"{len(still)} of {len(final)} weights did not move after step 2, such as {still[0]}.")
    if not all(tensor.isfinite().all() for tensor in final.values()):
        raise SystemExit(f"The weights in {run.folder} are not finite.")
    return {"weights": final, "optimizer state": state, "losses and norms": losses}


def compare_weights(folder: Path, sides: tuple[Side, Side], names: list[str]) -> int:
    configs = {name: write_case(folder / name, case) for name, case in CASES.items() if name in names}
    print("| Case | Ranks | Weights | Optimizer state | Losses and gradient norms |\n|---|---|---|---|---|", flush=True)
    differences = []
    for name, config in configs.items():
        case, results = CASES[name], []
        for side in sides:
            side.output_of(*side.train_arguments(config, side.scratch / name), "--ranks", case.ranks)
            results.append(results_of(Run(side.scratch / name, [], [])))
        cells = []
        for part, before in results[0].items():
            after = results[1][part]
            if before.keys() != after.keys():
                raise SystemExit(f"{name}, {part}: only one side has {min(before.keys() ^ after.keys())}.")
            if wrong := [key for key in before if bits(before[key]) != bits(after[key])]:
                furthest = max(relative_errors(after, before).values())
                cells.append(f"{len(wrong)} of {len(before)} differ, by up to {furthest:.0e}")
            else:
                cells.append(f"all {len(before)} the same")
            differences += [f"{name}, {part}: {key}" for key in wrong[:3]]
        print(f"| {name} | {case.ranks} | {' | '.join(cells)} |", flush=True)
    if differences:
        print("\nThe first differences:", *differences, sep="\n  ")
    return int(bool(differences))


def time_start(side: Side) -> list[float]:
    """The seconds from the start of the process to each of the milestones' lines."""
    seen: dict[str, float] = {}
    lines = []
    began = time.perf_counter()
    with side.python(*side.train_arguments(DEMO, side.scratch / "runs")) as process:
        for line in process.stdout or ():
            lines.append(line)
            for milestone in filter(line.startswith, MILESTONES):
                seen.setdefault(milestone, time.perf_counter() - began)
            if MILESTONES[-1] in seen:
                break
    if missing := [milestone for milestone in MILESTONES if milestone not in seen]:
        raise SystemExit(f"{''.join(lines)}\nThe {side.name} printed no line that begins with '{missing[0]}'.")
    return [seen[milestone] for milestone in MILESTONES]


def time_imports(side: Side) -> float:
    """The seconds that the demo's two ranks need for nothing but the libraries' imports, side by side."""
    libraries = "torch, deepspeed, transformers.models.llama.modeling_llama, peft, bitsandbytes"
    program = f"import gc, os; gc.disable(); import {libraries}; os._exit(0)"
    began = time.perf_counter()
    with side.python("-c", program) as first, side.python("-c", program) as second:
        for process in first, second:
            process.communicate()
    return time.perf_counter() - began


def compare_starts(sides: tuple[Side, Side], repetitions: int) -> int:
    def show(label: str, side: Side, seconds: list[float]) -> None:
        print(f"| {label} | {side.name} | {' | '.join(f'{value:.2f} s' for value in seconds)} |", flush=True)

    print(f"| Start | Side | {' | '.join(f'`{text}`' for text in MILESTONES)} |\n|---|---|---|---|---|", flush=True)
    for side in sides:
        # As an installation does. Under PYTHONDONTWRITEBYTECODE a start would not, and only one side might have it.
        side.output_of("-m", "compileall", "-q", side.source / "lorapipe")
        show("warming", side, time_start(side))
    times: dict[Side, list[list[float]]] = {side: [] for side in sides}
    imports = []
    for repetition in range(1, repetitions + 1):
        imports.append(time_imports(sides[1]))
        for side in sides:
            times[side].append(time_start(side))
            show(str(repetition), side, times[side][-1])
    medians = [[median(column) for column in zip(*times[side], strict=True)] for side in sides]
    for side, seconds in zip(sides, medians, strict=True):
        show("median", side, seconds)
    print(f"\nTo its first step, the working tree takes {medians[1][-1] / medians[0][-1]:.2f} of the release's time.")
    print(
        f"The libraries' imports alone take {median(imports):.2f} s, or {median(imports) / medians[0][-1]:.2f} of it."
    )
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    weights, start = commands.add_parser("weights"), commands.add_parser("start")
    weights.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)} (default: all)")
    start.add_argument("--repetitions", type=int, default=5, metavar="N", help="timed starts of each (default: 5)")
    for command in weights, start:
        command.add_argument("--release", default=RELEASE, metavar="REV", help="a git revision (default: %(default)s)")
    args = parser.parse_args()
    if args.command == "weights" and (unknown := [name for name in args.cases if name not in CASES]):
        parser.error(f"there is no case {unknown[0]}. Choose from {', '.join(CASES)}.")
    if args.command == "start" and args.repetitions < 1:
        parser.error("--repetitions must be at least 1.")

    with tempfile.TemporaryDirectory() as scratch:
        sides = make_sides(Path(scratch), args.release)
        if args.command == "start":
            return compare_starts(sides, args.repetitions)
        return compare_weights(Path(scratch), sides, args.cases or list(CASES))


if __name__ == "__main__":
    sys.exit(main())
