"""How fast, how tightly and in how much memory data is prepared, and whether real files train.

    python -m benchmarks.data FOLDER [--rows 1000000] [--only budgets plan scale peer files]

FOLDER holds `gsm8k_train.jsonl`. `files`, which runs only when named, trains on every data file in it.
The exit status is 0 only if every figure meets its target.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from lorapipe.config import Config
from lorapipe.dataloader import PipelineDataLoader, load_tokenizer, prepare_data, print_summary
from lorapipe.dataloader.batching.sampler import BatchSampler, Budget, Sharing
from lorapipe.dataloader.readers.files import format_of
from lorapipe.dataloader.readers.megatron import IndexedDataset
from lorapipe.dataloader.tokenizing.workers import worker_count
from lorapipe.distributed.ranks import Ranks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GSM8K_COLUMNS = {"prompt": "question", "completion": "answer"}
TOKENS = 2048
REPETITIONS = 3

Figure = tuple[str, bool | None]
"""A line to print, and whether it meets its target, if it has one."""


def config_for(path: Path, cache: Path, columns: dict[str, str] | None = None, **keys: Any) -> Config:
    entry = {"dataset_path": str(path), "columns": columns or {}}
    paths = {"model": MODEL, "output_dir": cache / "runs", "cache_dir": str(cache)}
    return Config.model_validate({**paths, "datasets": [entry], "batch_size_tokens": TOKENS, **keys})


def start(config: Config, tokenizer: Any) -> PipelineDataLoader:
    """All that a run does with its data before its first step."""
    data = prepare_data(config, tokenizer, Ranks())
    loader = PipelineDataLoader(data.train, config, micro_batches_per_step=16, share_prefixes=config.share_prefixes)
    print_summary(data, loader)
    loader.total_steps()
    next(loader.steps())
    return loader


def seconds(work: Callable[..., Any], *arguments: Any) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def budgets(args: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    path = args.folder / "gsm8k_train.jsonl"
    tokenizer = load_tokenizer(config_for(path, scratch))
    for share in (True, False):
        loader = start(config_for(path, scratch, GSM8K_COLUMNS, share_prefixes=share), tokenizer)
        computed, room, _ = loader.token_counts()
        yield (
            f"GSM8K at {TOKENS:,}, share_prefixes = {share}: {computed / room:.1%} full (98%)",
            computed >= 0.98 * room,
        )
    per_token = seconds(lambda: list(loader.steps())) / computed
    yield f"Fetching the steps' rows: {1e-6 / per_token:.1f} million tokens/s", None

    config = config_for(path, scratch, GSM8K_COLUMNS, batch_size_tokens=None, micro_batch_size_per_gpu=4)
    loader = start(config, tokenizer)
    costs = np.array([sum(lengths) for lengths in loader.micro_batch_lengths()])
    lengths = np.random.default_rng(0).permutation(loader.rows.lengths[:, 0])
    drawn = lengths[: len(lengths) // 4 * 4].reshape(-1, 4).sum(axis=1)
    yield f"Micro-batches of 4 rows: costs deviate by {costs.std():.0f} tokens, and {drawn.std():.0f} at random", None


def plan(args: argparse.Namespace, _scratch: Path) -> Iterator[Figure]:
    lengths = np.zeros((args.rows, 2), np.int64)
    lengths[:, 0] = np.random.default_rng(0).lognormal(np.log(300), 0.8, args.rows).clip(2, 2 * TOKENS)
    cases = {"8 rows": Budget(rows=8), "packed tokens": Budget(tokens=TOKENS)}
    cases["padded tokens"] = Budget(tokens=TOKENS, packed=False, group_by_length=True)
    for name, budget in cases.items():
        taken = seconds(BatchSampler(lengths, budget).plan, 0, True)
        yield f"Planning {args.rows:,} rows of log-normal length, {name}: {taken:.2f} s (5 s)", taken < 5
    groups, prefixes = np.arange(args.rows) // 10 + 1, np.full(args.rows, 100)
    lengths[:, 0] += prefixes
    planner = BatchSampler(lengths, Budget(tokens=TOKENS, shares_prefixes=True), Sharing(0 * groups, groups, prefixes))
    taken = seconds(planner.plan, 0, True)
    yield f"  packed tokens, with a shared prefix for each ten rows: {taken:.2f} s (5 s)", taken < 5


def write_sums(path: Path, rows: int) -> Path:
    """Short conversations, nearly all different."""
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(rows):
            terms = [draw.randrange(1000) for _ in range(draw.randint(2, 5))]
            turns = {"user": f"Add {', '.join(map(str, terms))}.", "assistant": f"That makes {sum(terms)}."}
            print(json.dumps({"messages": [{"role": r, "content": text} for r, text in turns.items()]}), file=file)
    return path


def cold_and_cached(config: Config) -> tuple[float, float, float]:
    tokenizer = load_tokenizer(config)
    cold, cached = (seconds(prepare_data, config, tokenizer, Ranks()) for _ in range(2))
    return cold, cached, seconds(start, config, tokenizer)


def scale(args: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    """Each size in a process of its own. Memory is that of the process and its workers, shared pages once."""
    per_row = []
    for rows in (args.rows // 10, args.rows):
        config, peak = config_for(write_sums(scratch / "sums.jsonl", rows), scratch), 0
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            future = pool.submit(cold_and_cached, config)
            while wait([future], timeout=0.25).not_done:
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, sum(p.memory_full_info().pss for p in psutil.Process().children(recursive=True)))
        cold, cached, whole = future.result()
        per_row.append(cold / rows)
        yield f"Preparing {rows:,} chat rows: {cold:.1f} s, {peak / 1e9:.2f} GB at the peak (2 GB)", peak < 2e9
        yield f"  from the cache: {cached:.2f} s, and {whole:.2f} s with the plan and the first step (2 s)", whole < 2
    growth = per_row[1] / per_row[0]
    yield f"Time per row at ten times the rows: {growth:.2f}x (1.2x)", growth <= 1.2


def prepare_with_trl(path: Path, cache: Path, model: Any, tokenizer: Any, processes: int | None) -> None:
    import datasets
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_json(str(path), cache_dir=str(cache))
    settings = SFTConfig(
        str(cache), use_cpu=True, bf16=False, assistant_only_loss=True, dataset_num_proc=processes, max_length=TOKENS
    )
    SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer)


def peer(args: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    """From one file to masked rows, alternately. TRL's time on two rows, its trainer's set-up, is taken off."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    from tests.support.runs import write_rows

    problems = map(json.loads, (args.folder / "gsm8k_train.jsonl").read_text().splitlines())
    chats = [
        {"messages": [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]}
        for row in islice(cycle(problems), args.rows // 100)
    ]
    path, few = write_rows(scratch / "chats.jsonl", chats), write_rows(scratch / "few.jsonl", chats[:2])
    tokenizer = load_tokenizer(config_for(path, scratch))
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=len(tokenizer), **shape))
    set_up = min(
        seconds(prepare_with_trl, few, scratch / f"few{repetition}", model, tokenizer, None) for repetition in range(2)
    )

    times: dict[str, list[float]] = {}
    for repetition in range(REPETITIONS):
        config = config_for(path, scratch / f"ours{repetition}")
        times.setdefault("lorapipe", []).append(seconds(prepare_data, config, tokenizer, Ranks()))
        for processes in dict.fromkeys((None, worker_count())):
            taken = seconds(
                prepare_with_trl, path, scratch / f"trl{repetition}-{processes}", model, tokenizer, processes
            )
            times.setdefault(f"TRL, dataset_num_proc = {processes}", []).append(taken - set_up)
    for name, taken_each in times.items():
        slowest, middle, fastest = (len(chats) / pick(taken_each) for pick in (max, statistics.median, min))
        yield f"{name}: {middle:,.0f} GSM8K chat rows/s ({slowest:,.0f} to {fastest:,.0f})", None
    ours, *theirs = map(statistics.median, times.values())
    yield f"Against TRL's fastest on {worker_count()} cores: {min(theirs) / ours:.2f}x (1x)", min(theirs) >= ours


def files(args: argparse.Namespace, scratch: Path) -> Iterator[Figure]:
    from tests.support.runs import train
    from tests.support.tiny import save_tiny_model

    shape = {"vocab_size": 256_000, "hidden_size": 8, "num_hidden_layers": 2, "max_position_embeddings": 1024}
    model = save_tiny_model(scratch / "model", **shape)
    for path in sorted(args.folder.iterdir()):
        if not format_of(path) or path.suffix in (".md", ".bin"):
            continue
        entry = {"dataset_path": path.absolute(), "columns": GSM8K_COLUMNS if "gsm8k" in path.name else {}}
        config = {"model": model, "tokenizer": MODEL, "datasets": [entry], "max_steps": 2, "pipeline_stages": 2}
        config["chat_template"] = "chatml" if "tools" in path.name else None
        config["rl"] = {"method": "dpo"} if "preferences" in path.name else None
        run = train(scratch / path.stem, config, check=False)
        losses = [] if any(run.statuses) else run.series("train/loss")
        yield f"{path.name}: losses {losses or run.output}", len(losses) == 2 and bool(np.isfinite(losses).all())
        if path.suffix == ".idx":
            yield compare_with_megatron(path)


def compare_with_megatron(path: Path) -> Figure:
    if not find_spec("megatron"):
        return "  not compared with megatron-core, which is not installed", None
    from megatron.core.datasets import indexed_dataset

    ours, theirs = IndexedDataset.open(path), indexed_dataset.IndexedDataset(str(path.with_suffix("")))
    sequences = np.split(ours.tokens, np.cumsum(ours.lengths)[:-1])
    agree = len(sequences) == len(theirs) and all(np.array_equal(own, theirs[at]) for at, own in enumerate(sequences))
    return f"  megatron-core reads the same {len(sequences)} sequences", agree


def main() -> int:
    parts = {part.__name__: part for part in (budgets, plan, scale, peer, files)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only", nargs="+", choices=parts, default=["budgets", "plan", "scale", "peer"])
    args = parser.parse_args()
    verdicts = []
    for name in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            for line, is_met in parts[name](args, Path(scratch)):
                print(line + {True: ": met", False: ": MISSED", None: ""}[is_met], flush=True)
                verdicts.append(is_met)
    return int(False in verdicts)


if __name__ == "__main__":
    sys.exit(main())
