"""A rank's ancestors and descendants, so that none outlives the others."""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

# These leave their ranks running when they die. mpirun and Slurm clean up by themselves.
_LAUNCHERS = {
    "deepspeed",
    "ds",
    "deepspeed.launcher.runner",
    "deepspeed.launcher.launch",
    "torchrun",
    "torch.distributed.run",
    "torch.distributed.launch",
}


def die_with(parent_pid: int, signal_number: int = signal.SIGKILL) -> None:
    """In a new child, have Linux signal it when its parent dies. SIGKILL reaches even a stopped or a blocked one."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal_number)
    if os.getppid() != parent_pid:
        os._exit(1)


def find_launchers() -> list[psutil.Process]:
    """The launchers among this process's ancestors. A shell is none: it may end and leave a run going on purpose."""
    launchers = []
    with suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            if _program(ancestor.cmdline()) in _LAUNCHERS:
                launchers.append(ancestor)
    return launchers


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_descendants(pid: int) -> None:
    with suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()


def _program(command: list[str]) -> str:
    """The script or module that an interpreter's command line runs."""
    if not command or not Path(command[0]).name.lower().startswith("python"):
        return ""
    return next((Path(word).name for word in command[1:] if not word.startswith("-")), "")
