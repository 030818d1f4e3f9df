"""Real runs under the real launchers, each command in a process group of its own, as a shell would start it."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from lorapipe.distributed.processes import is_alive
from tests.distributed.forked import free_port
from tests.distributed.waiting import wait_for

TRAIN_PY = Path(__file__).parents[2] / "train.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
_MARK = "LORAPIPE_TEST_JOB"


def command_for(launcher, ranks=2):
    port = ["--master_port", free_port()]
    return {
        "lorapipe": [sys.executable, "-m", "lorapipe", "train", "--ranks", ranks],
        "deepspeed": [Path(sys.executable).with_name("deepspeed"), "--num_gpus", ranks, *port, TRAIN_PY],
        "torchrun": [*TORCHRUN, "--nproc_per_node", ranks, *port, TRAIN_PY],
    }[launcher]


class Job:
    def __init__(self, command, log):
        self._log = log
        variables = {_MARK: str(log), "OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        with log.open("w") as file:
            self.launcher = subprocess.Popen(
                list(map(str, command)),
                stdout=file,
                stderr=file,
                env=os.environ | variables,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
            )

    @property
    def output(self):
        return self._log.read_text()

    def processes(self):
        """All that the command has started, orphans too."""
        self.launcher.poll()
        marked = [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(_MARK) == str(self._log)]
        return list(filter(is_alive, marked))

    def wait_until_training(self):
        wait_for(lambda: "step 1/" in self.output or self.launcher.poll() is not None, seconds=300)
        assert self.launcher.poll() is None, self.output

    def press_ctrl_c(self):
        os.killpg(self.launcher.pid, signal.SIGINT)

    def finish(self):
        """The launcher's status, once no process is left."""
        status = self.launcher.wait(timeout=300)
        wait_for(lambda: not self.processes())
        return status

    def kill(self):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
