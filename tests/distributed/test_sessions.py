import os
import subprocess
import sys

import psutil
import pytest

from lorapipe.distributed.processes import is_alive
from tests.distributed.waiting import wait_for

# `timeout` puts its command into another process group.
SCRIPT = 'sleep 600 & echo $! > "$1.1"; timeout 600 sleep 600 & echo $! > "$1.2"; echo $$ > "$1.3"; wait'
RUN = """
import os, sys
from lorapipe.distributed.sessions import Session
session = Session(["sh", "-c", sys.argv[1], "sh", sys.argv[2]], os.environ)
os.mkdir(sys.argv[2] + "_is_guarded")
sys.stdin.read()
session.terminate()
"""


@pytest.mark.parametrize("ending", ["SIGKILL", "terminate"])
def test_a_command_and_all_that_it_started_end_with_the_run(tmp_path, ending):
    command = [sys.executable, "-c", RUN, SCRIPT, str(tmp_path / "pid")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=env, start_new_session=True) as run:
        wait_for(lambda: (tmp_path / "pid.3").exists() and (tmp_path / "pid.3").read_text())
        wait_for((tmp_path / "pid_is_guarded").exists)
        started = psutil.Process(run.pid).children(recursive=True)
        assert {int(path.read_text()) for path in tmp_path.glob("pid.*")} <= {process.pid for process in started}
        if ending == "SIGKILL":
            run.kill()
    try:
        wait_for(lambda: not any(map(is_alive, started)), seconds=30)
    finally:
        for process in filter(is_alive, started):
            process.kill()
