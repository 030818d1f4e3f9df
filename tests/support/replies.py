"""The commands that run a model, and stock `generate` to hold them against."""

import json
import random
import sys
from functools import partial

import torch

from tests.support.runs import Ranks, Run, _command, write_config, write_rows

STOP_IDS = [258, *range(3, 256, 16)]
"""So many that a random model's replies end at all lengths."""
NEW_TOKENS = 14
GREEDY = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "batch_size": 4}


def make_prompts(lengths=(3, 41, 24, 1, 30, 33, 5, 27, 9, 12)):
    """Those of 24 tokens or more begin alike, and the last repeats the first."""
    generator = random.Random(0)
    common = generator.sample(range(3, 256), 20)
    prompts = [(common * (length >= 24) + generator.sample(range(3, 256), length))[:length] for length in lengths]
    return [*prompts, prompts[0]]


PROMPTS = make_prompts()


def with_many_stop_tokens(folder):
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOP_IDS}))
    return folder


@torch.no_grad()
def stock_replies(model, prompts=PROMPTS, new_tokens=NEW_TOKENS):
    """One row at a time."""
    replies = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        settings = {"max_new_tokens": new_tokens, "do_sample": False, "pad_token_id": 0}
        replies.append(model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :].tolist())
    return replies


def _redirect(stdin, stdout, prepare):
    sys.stdin, sys.stdout = stdin.open(), stdout.open("a")
    if prepare:
        prepare()


def run_command(folder, command, config, *flags, ranks=None, stdin="", prepare=None, check=True, gpu=False):
    """What Python writes to standard output goes to `folder/stdout`, and the rest to the run's outputs."""
    folder.mkdir(parents=True, exist_ok=True)
    argv = [command, *(["--config", write_config(folder / "config.toml", config)] if config else []), *flags]
    (folder / "stdin").write_text(stdin)
    (folder / "stdout").write_text("")
    prepare = partial(_redirect, folder / "stdin", folder / "stdout", prepare)
    count = ranks or (config or {}).get("pipeline_stages", 1)
    run = Run(folder, *Ranks(folder, count, _flushing, list(map(str, argv)), prepare, gpu=gpu).wait())
    assert not (check and any(run.statuses)), f"Exit statuses {run.statuses}:\n{run.output}"
    return run


def _flushing(argv, prepare):
    try:
        return _command(argv, prepare)
    finally:
        sys.stdout.flush()


def printed(run):
    return (run.output_dir / "stdout").read_text()


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_generate(folder, config, rows, *flags, **options):
    folder.mkdir(parents=True, exist_ok=True)
    files = ["--prompts", write_rows(folder / "prompts.jsonl", rows), "--output", folder / "replies.jsonl"]
    return run_command(folder, "generate", config, *files, *flags, **options)


def generate(folder, config, *flags, prompts=PROMPTS, **options):
    run_generate(folder, config, [{"input_ids": prompt} for prompt in prompts], *flags, **options)
    return [row["completion_ids"] for row in read_rows(folder / "replies.jsonl")]
