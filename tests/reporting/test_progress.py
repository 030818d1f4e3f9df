import io
from types import SimpleNamespace

import pytest
from rich.console import Console

from lorapipe.core.console import console
from lorapipe.core.state import Metrics
from lorapipe.reporting import progress


def test_plain_lines_in_a_log(run, monkeypatch):
    screen, clock = io.StringIO(), SimpleNamespace(now=0)
    monkeypatch.setattr(progress, "console", Console(file=screen, force_terminal=False, markup=False, soft_wrap=True))
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with run.reporter(start_step=2, steps_per_print=3, logging_steps=100) as reporter:
        clock.now += 1000
        run.evaluate(reporter, 2)
        for number in range(3, 8):
            clock.now += 75
            run.train(reporter, number, **({"loss": None, "grad_norm": None} if number == 6 else {}))
    assert screen.getvalue().splitlines() == [
        "eval at step 2  [red]set loss -2.0000  took 0:00:02",
        "step 3/7  epoch 0.25  loss 3.0000  grad norm 2  lr 5.00e-01  1,234 tokens/s  0:05:00 left",
        "step 6/7  epoch 0.25  skipped  lr 5.00e-01  1,234 tokens/s  0:01:15 left",
        "step 7/7  epoch 0.25  loss 7.0000  grad norm 2  lr 5.00e-01  1,234 tokens/s  took 0:22:55",
    ]


def test_a_bar_on_a_terminal(run, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen = io.StringIO()
    monkeypatch.setattr(
        progress, "console", Console(file=screen, force_terminal=True, force_interactive=True, width=80)
    )
    with run.reporter(run_name="[/my run]") as reporter:
        run.train(reporter, 1, 2)
    for words in "[/my run]", "2/7", "loss 2.0000", "1,234 tokens/s", "left":
        assert words in screen.getvalue()
    assert "step 1/7" not in screen.getvalue()


@pytest.mark.parametrize(("code", "shown"), [("\x1b[2J", r"\x1b[2J"), ("\x9b2J", r"\x9b2J"), ("\u202e", r"\u202e")])
def test_escape_codes_in_a_name_stay_text(run, monkeypatch, code, shown):
    monkeypatch.setenv("TERM", "xterm")
    screen = io.StringIO()
    terminal = type(console)(
        file=screen, force_terminal=True, force_interactive=True, width=80, markup=False, highlight=False
    )
    monkeypatch.setattr(progress, "console", terminal)
    with run.reporter(run_name=f"run{code}") as reporter:
        reporter.evaluation(0, {f"set{code}": Metrics({"loss": 1})}, 0)
        terminal.print(f"notice{code}")
    for name in ("run", "set", "notice"):
        assert name + shown in screen.getvalue()
    assert code not in screen.getvalue()
