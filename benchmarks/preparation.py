"""How long the working tree takes to prepare data, against a release, and whether both get the same rows.

    python -m benchmarks.preparation [FILE ...] [--rows N] [--repetitions N] [--release REV]

The files are generated. The exit status is 0 only if all rows are the same, and no file takes over 10% longer.
"""

import argparse
import csv
import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.against_release import RELEASE, Side, make_sides
from benchmarks.data import MODEL

FILES = ("chats.jsonl", "tools.jsonl", "alpaca.csv", "chats.parquet", "tokens.jsonl", "tokens.parquet", "book.txt")
TARGET = 1.1

# Only what both sides have. The first, short preparation pays for the imports.
PROGRAM = """
import sys, tempfile, time
from lorapipe.config import Config
from lorapipe.dataloader import load_tokenizer, prepare_data
try:
    from lorapipe.ranks import Ranks
except ImportError:
    from lorapipe.distributed.ranks import Ranks
model, *paths = sys.argv[1:]
for path in paths:
    for limit in ({"max_rows": 2}, {}):
        with tempfile.TemporaryDirectory() as cache:
            entry = {"dataset_path": path, **limit}
            config = Config(model=model, output_dir=cache, cache_dir=cache, chat_template="chatml", datasets=[entry])
            tokenizer = load_tokenizer(config)
            began = time.perf_counter()
            data = prepare_data(config, tokenizer, Ranks())
            seconds = time.perf_counter() - began
    print("prepared", seconds, data.fingerprint)
"""


def write_files(folder: Path, count: int) -> None:
    draw = random.Random(0)
    words = ("the", "river", "seven", "carries", "42", "stones,", "slowly", "north.", "Why", "because")

    def text(length: int) -> str:
        return " ".join(draw.choices(words, k=length))

    def chat() -> list[dict[str, Any]]:
        return [{"role": "user", "content": text(20)}, {"role": "assistant", "content": text(40)}]

    def tool_talk() -> dict[str, Any]:
        call = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": json.dumps({"q": text(4)})}}
        turns = [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": text(9)},
        ]
        question, answer = chat()
        return {"messages": [question, *turns, answer], "tools": [{"name": "find", "description": "Finds."}]}

    rows = {
        "chats": [{"id": number, "messages": chat()} for number in range(count)],
        "tools": [tool_talk() for _ in range(count // 2)],
        "tokens": [{"input_ids": draw.choices(range(9000), k=200)} for _ in range(2 * count)],
    }
    for name, table in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in table))
        pq.write_table(pa.Table.from_pylist(table), folder / f"{name}.parquet")
    with (folder / "alpaca.csv").open("w", newline="") as file:
        cells = [[text(10), text(10), text(40)] for _ in range(count)]
        csv.writer(file).writerows([["instruction", "input", "output"], *cells])
    (folder / "book.txt").write_text("\n".join(text(100) for _ in range(count)))


def prepare(side: Side, paths: list[Path]) -> list[tuple[float, str]]:
    lines = [line.split() for line in side.output_of("-c", PROGRAM, MODEL, *paths).splitlines()]
    return [(float(line[1]), line[2]) for line in lines if line[:1] == ["prepared"]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", metavar="FILE", help=f"of {', '.join(FILES)} (default: all)")
    parser.add_argument("--rows", type=int, default=15_000)
    parser.add_argument("--repetitions", type=int, default=5)
    parser.add_argument("--release", default=RELEASE, metavar="REV")
    args = parser.parse_args()
    names = args.files or FILES
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_files(folder, args.rows)
        sides = make_sides(folder, args.release)
        runs = [[prepare(side, [folder / name for name in names]) for side in sides] for _ in range(args.repetitions)]

    print("| File | Release, s | Working tree, s | Ratio | Same rows |\n|---|---|---|---|---|")
    passed = True
    for number, name in enumerate(names):
        before, after = (median(run[side][number][0] for run in runs) for side in range(2))
        is_same = len({results[number][1] for run in runs for results in run}) == 1
        passed &= is_same and after <= TARGET * before
        print(f"| `{name}` | {before:.2f} | {after:.2f} | {after / before:.2f} | {'yes' if is_same else 'no'} |")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
