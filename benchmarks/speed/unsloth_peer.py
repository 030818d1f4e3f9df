"""Unsloth on a job's rows, with the arguments of peer.py. It must be imported before the libraries that it patches."""

import os
import sys
from pathlib import Path
from typing import Any

os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"
os.environ["UNSLOTH_COMPILE_LOCATION"] = str(Path(sys.argv[1]).with_name("unsloth_cache"))

from unsloth import FastLanguageModel

# isort: split
import peer
import torch


def load(job: dict[str, Any], settings: dict[str, Any]) -> Any:
    recomputation = "unsloth" if settings["gradient_checkpointing"] else False
    model, _ = FastLanguageModel.from_pretrained(
        job["model"],
        # It joins a micro-batch's rows into one, and would cut what is longer than this.
        max_seq_length=settings["per_device_train_batch_size"] * max(len(row["input_ids"]) for row in job["timed"]),
        dtype=getattr(torch, job["dtype"]),
        load_in_4bit=job["nf4"],
        use_gradient_checkpointing=recomputation,
    )
    lora = peer.lora_settings(job, model)
    return FastLanguageModel.get_peft_model(model, use_gradient_checkpointing=recomputation, **lora)


if __name__ == "__main__":
    peer.main(load)
