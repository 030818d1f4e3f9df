"""One piece of work, as lorapipe's config and as the same rows for the peer."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.speed.rows import Row
from lorapipe.config import load_config
from lorapipe.core.batch import Step
from lorapipe.dataloader import PipelineDataLoader, load_tokenizer, prepare_data
from lorapipe.distributed.ranks import Ranks
from tests.support.runs import write_config, write_rows

RANK = 16


@dataclass(frozen=True)
class Job:
    folder: Path
    model: str
    rows: list[Row]
    batching: dict[str, Any]
    """lorapipe's keys for it. They decide which rows each step has, and the peer is given the same."""
    steps: int
    warm_up_steps: int = 1
    dtype: str = "float32"
    nf4: bool = False
    rate: float = 1e-4
    is_about_memory: bool = False

    @property
    def is_dpo(self) -> bool:
        return "chosen" in self.rows[0]

    @cached_property
    def config_path(self) -> Path:
        config = {
            "model": self.model,
            "output_dir": self.folder / "runs",
            "cache_dir": self.folder / "cache",
            "datasets": [{"dataset_path": write_rows(self.folder / "rows.jsonl", self.rows)}],
            "model_weight_dtype": self.dtype,
            "load_in_4bit": self.nf4,
            "lora_rank": RANK,
            "lora_alpha": RANK,
            "max_steps": self.steps,
            "save_every_n_epochs": 0,
            "save_checkpoint_on_epoch_end": False,
            "optimizer": {"lr": self.rate},
            "rl": {"method": "dpo", "dpo_beta": 0.1} if self.is_dpo else None,
            **self.batching,
        }
        return write_config(self.folder / "config.toml", config)

    @cached_property
    def planned_steps(self) -> list[Step]:
        config, _ = load_config(self.config_path)
        data = prepare_data(config, load_tokenizer(config), Ranks())
        count = config.gradient_accumulation_steps
        return list(PipelineDataLoader(data.train, config, micro_batches_per_step=count, share_prefixes=True).steps())

    @property
    def timed_steps(self) -> list[Step]:
        return self.planned_steps[self.warm_up_steps :]

    @property
    def tokens(self) -> int:
        """The timed rows' own tokens, whoever computes them and however."""
        return sum(step.tokens for step in self.timed_steps)

    @cached_property
    def peer_path(self) -> Path:
        def rows_of(steps: list[Step]) -> list[Row]:
            rows = [row for step in steps for row in step.rows]
            if self.is_dpo:
                return [self.rows[row.index] for row in rows]
            sequences = [row.sequences[0] for row in rows]
            return [{"input_ids": each.input_ids.tolist(), "labels": each.labels.tolist()} for each in sequences]

        facts = {"model": self.model, "dtype": self.dtype, "nf4": self.nf4, "rank": RANK, "rate": self.rate}
        facts |= {"warm_up": rows_of(self.planned_steps[: self.warm_up_steps]), "timed": rows_of(self.timed_steps)}
        path = self.folder / "peer.json"
        path.write_text(json.dumps(facts | {"steps": len(self.timed_steps)}))
        return path
