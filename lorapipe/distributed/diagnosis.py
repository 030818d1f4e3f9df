"""Why a run has to end, and which stage is to blame."""

import sys
import threading
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from types import FrameType

from lorapipe.errors import LorapipeError

_COMMUNICATION_MODULES = ("torch.distributed", "deepspeed.comm", "deepspeed.runtime.pipe")
_STACK_DEPTH = 25
_STACKS_SHOWN = 4


class Kind(IntEnum):
    """A lower kind explains the higher ones: a death resets connections, and launchers answer it with signals."""

    DEATH = 0
    ERROR = 1
    STALL = 2
    SIGNAL = 3


@dataclass(frozen=True, order=True)
class Cause:
    """Of all that the ranks report, the user sees the one that sorts first: by kind, and then by time."""

    kind: int
    at: float = field(default_factory=time.time, kw_only=True)
    message: str
    exit_status: int = 1


@dataclass(frozen=True)
class Pulse:
    """What a rank tells the others about its main thread."""

    stage: int | None = None
    stalled: bool = False
    waiting: bool = False
    """On another rank, as far as can be told."""
    stack: str = ""


def failure(name: str, error: BaseException) -> Cause:
    if isinstance(error, LorapipeError):
        return Cause(Kind.ERROR, str(error), error.exit_status)
    return Cause(Kind.ERROR, f"{name} failed.\n{''.join(traceback.format_exception(error)).rstrip()}")


def death(name: str) -> Cause:
    return Cause(
        Kind.DEATH,
        f"{name} has died, or its machine is out of reach. "
        "If nobody killed it, the usual cause is that the machine ran out of memory; `dmesg` there will say.",
    )


def silence(name: str, seconds: float) -> Cause:
    return Cause(
        Kind.STALL,
        f"{name} is stuck: it has not answered for {seconds:g} s (timeout_seconds). "
        "Its process is stopped, or frozen in native code.",
    )


def stall(pulses: Mapping[str, Pulse], seconds: float) -> Cause:
    """No rank has made progress. `pulses` holds every rank's, by name."""
    stuck = {name: pulse for name, pulse in pulses.items() if not pulse.waiting}
    lines = [f"The run has made no progress for {seconds:g} s (timeout_seconds)."]
    if not stuck:
        lines.append(
            "Every rank is waiting for another or for its GPU, so a link may be at fault. "
            "Try NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1."
        )
    for name, pulse in list((stuck or pulses).items())[:_STACKS_SHOWN]:
        lines.append(f"{name} is {'stuck' if stuck else 'waiting'} at:\n{pulse.stack.rstrip()}")
    return Cause(Kind.STALL, "\n".join(lines))


def main_stack() -> str:
    return "".join(traceback.format_stack(_main_frame(), limit=_STACK_DEPTH))


def is_communicating() -> bool:
    return str(_main_frame().f_globals.get("__name__")).startswith(_COMMUNICATION_MODULES)


def gpu_has_work_queued(device: int) -> bool:
    """NCCL calls return at once, so a rank that waits on one blocks later, at any line that needs a result."""
    import torch

    return torch.cuda.is_initialized() and not torch.cuda.default_stream(device).query()


def _main_frame() -> FrameType:
    return sys._current_frames()[threading.main_thread().ident or 0]
