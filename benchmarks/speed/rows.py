"""The benchmark's rows: from a folder of public data, or else generated in the same shape."""

import json
import random
from pathlib import Path
from typing import Any

Row = dict[str, Any]

_WORDS = "the a of and has each more than how many does she he buys left in total per day week books apples 2 5 12 40"
_ROLES = {"human": "user", "gpt": "assistant", "system": "system"}


def math_rows(data: Path | None, count: int, system_prompt: str | None = None) -> list[Row]:
    """The first rows of GSM8K's training split, as conversations."""
    if data:
        problems = [json.loads(line) for line in (data / "gsm8k_train.jsonl").read_text().splitlines()[:count]]
    else:
        draw = random.Random(0)
        problems = [{"question": _text(draw, 30, 85), "answer": _text(draw, 40, 190)} for _ in range(count)]
    system = [_turn("system", system_prompt)] if system_prompt else []
    return [{"messages": [*system, _turn("user", p["question"]), _turn("assistant", p["answer"])]} for p in problems]


def preference_rows(data: Path | None) -> list[Row]:
    if not data:
        draw = random.Random(0)
        return [
            {
                "prompt": [_turn("user", _text(draw, 30, 400))],
                **{side: [_turn("assistant", _text(draw, 50, 400))] for side in ("chosen", "rejected")},
            }
            for _ in range(60)
        ]
    return [
        {
            "prompt": [_turn(_ROLES[turn["from"]], turn["value"]) for turn in pair["conversations"]],
            **{side: [_turn("assistant", pair[side]["value"])] for side in ("chosen", "rejected")},
        }
        for pair in json.loads((data / "sharegpt_preferences.json").read_text())
    ]


def prose(data: Path | None) -> str:
    return (data / "shakespeare.txt").read_text() if data else _text(random.Random(1), 20_000, 20_000)


def _turn(role: str, content: str) -> Row:
    return {"role": role, "content": content}


def _text(draw: random.Random, fewest_words: int, most_words: int) -> str:
    return " ".join(draw.choices(_WORDS.split(), k=draw.randint(fewest_words, most_words)))
