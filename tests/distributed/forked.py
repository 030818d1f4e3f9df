"""Ranks forked from the test process, so that each costs milliseconds instead of an import of torch."""

import os
import socket
import sys
import time
import traceback
from contextlib import suppress

import psutil
from deepspeed.accelerator import set_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

import lorapipe.distributed.groups  # noqa: F401  Imported once here, not once a rank.
from lorapipe.distributed.context import join_run
from lorapipe.distributed.logging_setup import report_once, set_up_logging
from lorapipe.distributed.placement import Placement
from lorapipe.errors import LorapipeError
from tests.distributed.waiting import wait_for


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torch_variables(rank, count, port):
    return Placement(rank, count, rank, count, "127.0.0.1", port).variables()


class ForkedRanks:
    """Runs `body(context)` on each rank. No launcher stands by, so the ranks must end each other."""

    def __init__(
        self, folder, count, body, *, timeout_seconds=600, variables=torch_variables, before=None, after=None, only=None
    ):
        self._folder = folder
        port = free_port()
        self.pids = []
        for rank in only or range(count):
            if pid := os.fork():
                self.pids.append(pid)
                continue
            status = 70
            try:
                self._become(rank, variables(rank, count, port))
                if before:
                    before(rank)
                with join_run(timeout_seconds) as context:
                    body(context)
                if after:
                    after(context)
                status = 0
            except LorapipeError as error:
                report_once(error)
                status = error.exit_status
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        self._processes = [psutil.Process(pid) for pid in self.pids]

    def _become(self, rank, variables):
        os.environ.update(variables)
        set_accelerator(CPU_Accelerator())
        log = os.open(self._folder / f"rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
        set_up_logging()

    @property
    def output(self):
        return "".join(path.read_text() for path in sorted(self._folder.glob("rank*.log")))

    def wait_until_ready(self):
        wait_for(lambda: self.output.count("ready\n") == len(self.pids))

    def signal_all(self, number):
        for pid in self.pids:
            os.kill(pid, number)

    def statuses(self):
        return [int(process.wait(timeout=60)) for process in self._processes]

    def kill(self):
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
                process.wait()


def ready():
    print("ready")


def sleep_forever():
    while True:
        time.sleep(1)
