"""Reward functions, good and bad. Those that record their calls write beside the file that `log` names."""

import json
import os
import signal
import time
from pathlib import Path


def evens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / 3 for ids in completion_ids]


def abstains(completions):
    return [None] * len(completions)


def recorded(prompts, completions, completion_ids, log, kind, trainer_state, log_metric, log_extra, **columns):
    """Rows of the kind 'flat' get no spread from it, and it does not judge the first sample of the others."""
    call = {"step": trainer_state.global_step, "prompts": prompts, "completions": completions, "ids": completion_ids}
    with Path(log[0]).open("a") as file:
        file.write(json.dumps(call | {"kind": kind, **columns}) + "\n")
    log_metric("judged", len(kind))
    log_extra("kind", kind)
    return judge(completion_ids, kind)


def judge(completion_ids, kind, **_):
    rows = enumerate(zip(completion_ids, kind, strict=True))
    return [0.1 if own == "flat" else None if place % 4 == 0 else sum(ids) % 7 for place, (ids, own) in rows]


async def short(completion_ids, kind):
    return [None if own == "flat" else -len(ids) / 10 for ids, own in zip(completion_ids, kind, strict=True)]


def faulty(completion_ids, fault, **_):
    if "raise" in fault:
        raise KeyError("answer")
    if "hang" in fault:
        time.sleep(1000)
    if "crash" in fault:
        os._exit(1)
    return [{"nan": float("nan"), "text": "1"}.get(own, 1) for own in fault if own != "count"]


def while_asked(completion_ids, trainer_state, trigger, **_):
    """At step 3, does what the file `trigger` says, if it is there."""
    path = Path(trigger[0])
    if trainer_state.global_step == 2 and path.exists():
        if path.read_text() == "raise":
            raise ValueError("no")
        os.kill(os.getppid(), getattr(signal, path.read_text()))
        time.sleep(1000)
    return evens(completion_ids)
