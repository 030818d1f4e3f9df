"""Train a tiny random model of every causal type in Transformers, and write the table of docs/model-types.md.

    python -m benchmarks.every_model [TYPE ...]

Each model trains on three stages, and its gradients are compared with those of stock Transformers and PEFT. With types
named, their results are printed and the page is left alone. The exit status is 1 if any type is wrong.
"""

import argparse
import contextlib
import io
import logging
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0", HF_HUB_DISABLE_PROGRESS_BARS="1", OMP_NUM_THREADS="1")

import transformers

from lorapipe.cli import main as lorapipe
from tests.support import exactness
from tests.support.every_type import CANNOT_BUILD, CAUSAL_TYPES, MULTIMODAL, REQUIRED, save_tiny, tiny_config
from tests.support.tiny import byte_tokenizer

PAGE = Path(__file__).parent.parent / "docs" / "model-types.md"
MARKER = "<!-- `python -m benchmarks.every_model` writes all that follows. -->"
ALL_TYPES = sorted({*CAUSAL_TYPES, *MULTIMODAL})


@dataclass(frozen=True)
class Result:
    model_type: str
    verdict: Literal["exact", "refused", "wrong"]
    detail: str
    """What is in use, the reason for the refusal, or what went wrong."""
    error: float = 0.0


def try_type(model_type: str) -> Result:
    transformers.logging.set_verbosity_error()
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        try:
            return _train_and_compare(model_type, Path(folder))
        except Exception:
            return Result(model_type, "wrong", traceback.format_exc(limit=-2)[-1500:])


def _train_and_compare(model_type: str, folder: Path) -> Result:
    model = folder / "model"
    if model_type in CANNOT_BUILD:  # A refusal needs no weights.
        tiny_config(model_type).save_pretrained(model)
        byte_tokenizer().save_pretrained(model)
    else:
        save_tiny(model, model_type)
    run = exactness.two_steps(folder / "plain", model, check=False)
    printed = " ".join(run.outputs[0].split())
    if refusal := re.search(r"cannot be trained exactly: (.*?)\.(?: |$)", printed):
        return Result(model_type, "refused", re.sub(r" (\(|by \d).*", "", refusal[1]))
    assert not any(run.statuses), run.output
    error = exactness.assert_exact(run, model)
    exactness.assert_merge_has_the_trained_loss(run)
    if model_type in REQUIRED:
        exactness.assert_trains_as_nf4(folder / "nf4", model, run)
        with contextlib.redirect_stdout(io.StringIO()):
            assert lorapipe(["plan", "--config", str(folder / "nf4" / "config.toml"), "--gpus", "24,24,24"]) == 0
    in_use = re.findall(r"and in use: (.*?)\.", printed)[0].split(", ")
    return Result(model_type, "exact", ", ".join(each for each in in_use if re.search("rows|prefixes", each)), error)


def as_markdown(results: list[Result]) -> str:
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in results:
        groups[result.verdict, result.detail].append(f"`{result.model_type}`")

    def table(verdict: str, heading: str) -> list[str]:
        rows = [
            f"| {detail[0].upper()}{detail[1:]} | {', '.join(names)} |"
            for (each, detail), names in sorted(groups.items())
            if each == verdict
        ]
        return [f"## {verdict.capitalize()}", "", f"| {heading} | `model_type` |", "|---|---|", *rows, ""]

    return "\n".join([summary(results), "", *table("exact", "Batches"), *table("refused", "Reason")])


def summary(results: list[Result]) -> str:
    counts = Counter(result.verdict for result in results)
    return (
        f"Of {len(results)} types in Transformers {transformers.__version__}, {counts['exact']} are exact, "
        f"{counts['refused']} are refused and {counts['wrong']} are wrong. The largest relative error of a tensor's "
        f"gradient is {max(result.error for result in results):.1e}."
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    results = []
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
        for result in pool.map(try_type, args.types or ALL_TYPES):
            print(f"{result.model_type:28} {result.verdict:8} {result.error:.1e}  {result.detail}", flush=True)
            results.append(result)
    print(summary(results))
    if any(result.verdict == "wrong" for result in results):
        return 1
    if not args.types:
        PAGE.write_text(f"{PAGE.read_text().partition(MARKER)[0]}{MARKER}\n\n{as_markdown(results)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
