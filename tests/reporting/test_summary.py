import math
import re

import pytest

from tests.saver.fakes import resume, run

CONFIG_FLAGS = ["--config", "my run.toml", "--set", "seed=1"]


def lines_of(outcome, train_flags=("--ranks", "2")):
    text = outcome.summary.describe(CONFIG_FLAGS, train_flags).replace(str(outcome.folder), "RUN")
    return re.sub(r"\d:\d\d:\d\d", "TIME", text).splitlines()


def test_the_losses_outlive_a_resume(tmp_path):
    evals = {0: 3.0, 2: 1.0, 8: 2.0}
    run(tmp_path, evals=evals, killed_after=5)
    assert lines_of(resume(tmp_path, evals=evals)) == [
        "Finished after step 8. 4 steps since the resume took TIME.",
        "Eval loss: 3.0000 at the start, 2.0000 at the end. The best was 1.0000 at step 2.",
        "Best export: RUN/best_loss (step 2)",
        "Final export: RUN/final",
        "Next: lorapipe merge RUN/best_loss RUN/merged",
    ]


def test_a_run_that_ends_worse_than_its_base_says_so_and_is_not_sent_to_merge(tmp_path):
    lines = lines_of(run(tmp_path, evals={0: 1.5, 4: 2.0, 8: 2.25}))
    assert "The model got worse: its eval loss went from 1.5000 at the start to 2.2500 at the end." in lines
    assert lines[-1] == "Next: lorapipe data --config 'my run.toml' --set seed=1"


@pytest.mark.parametrize(
    ("evals", "is_worse"),
    [({2: 1.0, 8: 1.1}, True), ({0: 1.0, 6: math.nan}, True), ({0: 1.0, 8: 1.00001}, False), ({8: 9.0}, False)],
)
def test_worse_means_above_the_first_eval(tmp_path, evals, is_worse):
    assert ("worse" in "".join(lines_of(run(tmp_path, evals=evals)))) == is_worse


def test_without_an_eval_there_are_no_losses(tmp_path):
    assert lines_of(run(tmp_path, max_steps=1)) == [
        "Finished after step 1. 1 step took TIME.",
        "Final export: RUN/final",
        "Next: lorapipe merge RUN/final RUN/merged",
    ]


def test_a_whole_model_is_not_sent_to_merge(tmp_path):
    assert lines_of(run(tmp_path, full_fine_tune=True))[-1] == "Next: tensorboard --logdir RUN"


def test_a_stopped_run_ends_with_the_command_that_resumes_it(tmp_path):
    outcome = run(tmp_path, signal_at=3)
    assert lines_of(outcome) == [
        "Stopped after step 3. 3 steps took TIME.",
        "Next: lorapipe train --config 'my run.toml' --set seed=1 --ranks 2 --resume_from_checkpoint RUN",
    ]
    assert lines_of(outcome, None)[-1] == "Next: launch the run as before, with --resume_from_checkpoint RUN"
