import io
import logging

import pytest
from rich.console import Console

from lorapipe.core import phases
from tests.distributed.waiting import wait_for


@pytest.fixture(autouse=True)
def heard(caplog):
    caplog.set_level(logging.INFO, "lorapipe")


def test_a_log_hears_of_a_long_phase_and_not_of_a_short_one(monkeypatch, caplog):
    monkeypatch.setattr(phases, "console", Console(file=io.StringIO(), force_terminal=False))
    with phases.phase("Short"):
        pass
    monkeypatch.setattr(phases, "FIRST_LINE_SECONDS", 0.01)
    with phases.phase("Loading the weights", 4, "layers") as advance:
        advance(3)
        wait_for(lambda: "Loading the weights: 3 of 4 layers, 0:00:0" in caplog.text)
    assert "Short" not in caplog.text


def test_a_terminal_gets_a_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen = io.StringIO()
    monkeypatch.setattr(phases, "console", Console(file=screen, force_terminal=True, force_interactive=True, width=80))
    with phases.phase("Loading the weights", 4, "layers") as advance:
        advance(4)
    assert "0 of 4 layers" in screen.getvalue()
    assert "4 of 4 layers" in screen.getvalue()
