"""One case of `python -m benchmarks.signals` through the real command, and what makes the others pass."""

import os
import subprocess
import sys

import pytest

from benchmarks.signals import OUTPUTS, broken_output, faults_of, interrupt, make_quiet_config
from tests.support.runs import train

PRINTER = """
import os, sys
from lorapipe.core.console import console
from lorapipe.distributed import streams
streams.PATIENCE_SECONDS = 0.05
with streams.unfailing_output():
    with open(sys.argv[1], "w") as file:
        for number in range(500):
            console.print(str(number) * 100)
            print("\\udcff", file=sys.stderr, flush=True)
        file.write(str(file.fileno()))
"""


def test_ctrl_c_under_a_tee_that_has_died_saves_a_run_that_resumes_exactly(tmp_path):
    config = make_quiet_config(tmp_path, stages=1)
    stopped, _ = interrupt(tmp_path / "stopped", config, "Ctrl-C", "dead-pipe")
    assert faults_of(stopped, config, train(tmp_path / "uninterrupted", config)) == []


def print_to(output, marker, **options):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(
        [sys.executable, "-c", PRINTER, marker], stdout=output, env=env, timeout=60, check=True, **options
    )


@pytest.mark.parametrize("kind", OUTPUTS)
def test_printing_neither_fails_nor_blocks(tmp_path, kind):
    with broken_output(kind) as (descriptor, break_output):
        break_output()
        close = (lambda: os.closerange(1, 3)) if kind == "closed" else None
        print_to(descriptor, tmp_path / "done", stderr=descriptor, preexec_fn=close)
    # A file that took a closed stream's number would get the libraries' output.
    assert int((tmp_path / "done").read_text()) > 2


def test_output_that_works_gets_every_line_in_order(tmp_path):
    with (tmp_path / "log").open("w") as log:
        print_to(log, tmp_path / "done", stderr=subprocess.DEVNULL)
    assert (tmp_path / "log").read_text().splitlines() == [str(number) * 100 for number in range(500)]
