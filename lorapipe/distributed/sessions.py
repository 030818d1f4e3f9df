"""A command that ends with this process, and so does all that it has started, even when this process gets SIGKILL.

Linux's parent-death signal would reach the command alone, and not the children of a shell script. So the command
gets a session of its own, and this file runs beside it as a script that kills the session when its input closes.
A SIGKILL in the instant before that script is told of the command leaves the command to run to its end.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

GRACE_SECONDS = 2


class Session:
    def __init__(self, arguments: Sequence[str], env: Mapping[str, str]) -> None:
        self._guard = subprocess.Popen([sys.executable, "-P", __file__], stdin=subprocess.PIPE, start_new_session=True)
        try:
            self._process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, env=env, start_new_session=True)
        except BaseException:
            self._dismiss_guard()
            raise
        assert self._guard.stdin
        os.write(self._guard.stdin.fileno(), str(self._process.pid).encode())

    def poll(self) -> int | None:
        """The command's exit status, once it has one. What it has left running on purpose then stays."""
        if (status := self._process.poll()) is not None:
            self._dismiss_guard()
        return status

    def terminate(self) -> None:
        _signal_session(self._process.pid, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE_SECONDS)
        _signal_session(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._dismiss_guard()

    def _dismiss_guard(self) -> None:
        with self._guard:
            self._guard.kill()


def _signal_session(leader: int, number: int) -> None:
    # The leader's group first: that is one call, which no new child can slip past.
    with suppress(OSError):
        os.killpg(leader, number)
    for pid in psutil.pids():
        with suppress(OSError):
            if os.getsid(pid) == leader and os.getpgid(pid) != leader:
                os.kill(pid, number)


if __name__ == "__main__" and (given := sys.stdin.read()):
    _signal_session(int(given), signal.SIGKILL)
