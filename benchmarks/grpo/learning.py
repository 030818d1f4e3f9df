"""Whether SmolLM2-135M-Instruct learns on two stages by GRPO to open with a short sentence, and by KTO a style.

    python -m benchmarks.grpo.learning [grpo] [kto]

The exit status is 0 only if GRPO goes from under 30% to over 80% on held-out prompts within 20 minutes, and KTO makes
held-out liked replies likelier and disliked ones less likely.
"""

import json
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

import lorapipe
from benchmarks.data import MODEL
from benchmarks.grpo import rewards

TOPICS = (
    *("rivers", "bread", "volcanoes", "chess", "bees", "the moon", "trains", "coffee", "deserts", "violins"),
    *("glass", "owls", "rain", "bicycles", "libraries", "salt", "glaciers", "paper", "horses", "clocks"),
    *("forests", "bridges", "cheese", "comets", "wool", "maps", "whales", "tea", "lighthouses", "rice"),
    *("caves", "pianos", "ants", "rainbows", "ships", "honey", "castles", "snow", "gold", "kites"),
)
TRAINED, HELD_OUT = TOPICS[:28], TOPICS[28:]
QUESTIONS = ("Tell me about {}.", "What do you know about {}?", "Describe {}.", "Why do people care about {}?")


def train(folder: Path, make_rows: Any, **keys: Any) -> tuple[list[dict[str, Any]], float]:
    """The lines of the metrics that have an eval, and the minutes that the whole command took."""
    for name, topics in ("train", TRAINED), ("held_out", HELD_OUT):
        rows = [
            row for topic, question in product(topics, QUESTIONS) for row in make_rows(question.format(topic), topic)
        ]
        (folder / f"{name}.json").write_text(json.dumps(rows))
    config = {
        "model": MODEL,
        "output_dir": folder / "runs",
        "datasets": [{"dataset_path": folder / "train.json"}],
        "eval_datasets": [{"name": "held_out", "dataset_path": folder / "held_out.json"}],
        "pipeline_stages": 2,
        "eval_before_first_step": True,
        "save_every_n_epochs": 0,
        "timeout_seconds": 300,
    }
    began = time.monotonic()
    metrics = lorapipe.train(config | keys).metrics
    return [line for line in metrics if "eval/held_out/loss" in line], (time.monotonic() - began) / 60


def grpo(folder: Path) -> bool:
    evals, minutes = train(
        folder,
        lambda question, _: [{"prompt": question}],
        rl={
            "method": "grpo",
            "rewards": [f"{rewards.__file__}:opens_with_a_short_sentence"],
            "eval_num_generations": 2,
        },
        sampling={"max_new_tokens": 20},
        optimizer={"lr": 5e-4},
        global_batch_size=8,
        max_steps=28,
        eval_steps=14,
    )
    shares = {line["step"]: line["eval/held_out/reward"] for line in evals}
    print(
        f"GRPO, in {minutes:.1f} minutes:", ", ".join(f"{share:.0%} at step {step}" for step, share in shares.items())
    )
    return shares[0] < 0.3 and shares[max(shares)] > 0.8 and minutes <= 20


def kto(folder: Path) -> bool:
    def make_rows(question: str, topic: str) -> list[dict[str, Any]]:
        replies = {True: f"Many people find {topic} interesting.", False: f"Well. Let me see. Hmm, {topic}. Who knows."}
        return [{"prompt": question, "completion": reply, "label": label} for label, reply in replies.items()]

    keys = {"micro_batch_size_per_gpu": 4, "global_batch_size": 16, "max_steps": 8, "optimizer": {"lr": 1e-4}}
    evals, minutes = train(folder, make_rows, rl={"method": "kto"}, **keys)
    names = "loss", "reward_chosen", "reward_rejected"
    first, (loss, liked, disliked) = evals[0]["eval/held_out/loss"], (evals[-1][f"eval/held_out/{n}"] for n in names)
    print(f"KTO, in {minutes:.1f} minutes: loss {first:.3f} to {loss:.3f}; rewards {liked:+.2f} and {disliked:+.2f}")
    return liked > 0 > disliked


def main() -> int:
    passed = True
    for name in sys.argv[1:] or ("grpo", "kto"):
        with tempfile.TemporaryDirectory() as scratch:
            passed &= {"grpo": grpo, "kto": kto}[name](Path(scratch))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
