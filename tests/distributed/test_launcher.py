"""The launcher behind `lorapipe train`, over stand-in ranks that import nothing heavy."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from textwrap import dedent

import psutil
import pytest

from lorapipe import __version__
from lorapipe.distributed.launcher import start_ranks
from lorapipe.distributed.processes import is_alive
from tests.distributed.waiting import wait_for

SUPERVISOR = """
import sys
from lorapipe.errors import LorapipeError
from lorapipe.distributed import launcher
launcher.GRACE_SECONDS = 0.5
try:
    sys.exit(launcher.supervise([sys.executable, "-c", sys.argv[1]], 2))
except LorapipeError as error:
    sys.exit(str(error))
"""
PRELUDE = """
import os, signal, socket, sys, time
rank = int(os.environ["RANK"])
def say(text):
    os.write(1, f"{text}\\n".encode())
"""
IGNORE_ALL = """
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
    signal.signal(number, lambda number, _: say(signal.Signals(number).name))
say("ready")
time.sleep(600)
"""


@pytest.fixture
def supervise():
    started = []

    def supervise(program):
        command = [sys.executable, "-c", SUPERVISOR, PRELUDE + dedent(program)]
        started.append(
            psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True)
        )
        return started[-1]

    yield supervise
    for process in started:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def next_two_lines(process):
    return [process.stdout.readline().strip() for _ in range(2)]


def finish(process):
    """Reads to the end of the pipe, which comes only when every process that shares it has gone."""
    output = process.stdout.read()
    return process.wait(), output


def test_ranks_import_nothing_from_the_working_directory(tmp_path, monkeypatch, capfd):
    (tmp_path / "lorapipe.py").write_text("print('a stray file')")
    monkeypatch.chdir(tmp_path)
    assert start_ranks(["--version"], 1) == 0
    assert capfd.readouterr().out == f"lorapipe {__version__}\n"


def test_ranks_get_their_places_and_a_port_that_rank_0_can_listen_on(supervise):
    process = supervise("""
        if rank == 0:
            socket.create_server((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        say([os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")])
    """)
    status, output = finish(process)
    assert status == 0
    assert sorted(output.splitlines()) == [str([rank, rank, "2", "127.0.0.1"]) for rank in "01"]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("sys.exit(2)", (2, "")),
        ("sys.exit(7)", (1, "")),
        ("os.kill(os.getpid(), 9)", (1, "Rank 1 was ended by signal 9 (Killed).\n")),
    ],
)
def test_a_failed_rank_ends_even_a_stopped_one(supervise, ending, expected):
    assert finish(supervise(f"{ending} if rank else os.kill(os.getpid(), signal.SIGSTOP)")) == expected


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_waits_as_long_as_saving_takes(supervise, number):
    process = supervise("""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        say("ready")
        signal.sigwait([signal.SIGTERM])
        time.sleep(1 - rank)
        say("saved")
    """)
    next_two_lines(process)
    process.send_signal(number)
    assert finish(process) == (0, "saved\nsaved\n")


def test_a_second_ctrl_c_ends_ranks_that_ignore_everything(supervise):
    process = supervise(IGNORE_ALL)
    next_two_lines(process)
    process.send_signal(signal.SIGINT)
    assert next_two_lines(process) == ["SIGTERM"] * 2
    time.sleep(1.2)
    process.send_signal(signal.SIGINT)
    assert finish(process) == (1, "SIGQUIT\nSIGQUIT\nStopped without saving.\n")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a child's life to its parent's")
def test_no_rank_survives_a_killed_supervisor(supervise):
    process = supervise(IGNORE_ALL)
    next_two_lines(process)
    ranks = process.children()
    os.kill(ranks[0].pid, signal.SIGSTOP)
    process.kill()
    assert len(ranks) == 2
    wait_for(lambda: not any(map(is_alive, ranks)))
