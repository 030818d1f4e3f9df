"""Reward functions that fail, and those of the examples."""

import runpy
from pathlib import Path

import psutil
import pytest

from lorapipe.errors import RewardError, UserError
from lorapipe.objectives.policy import RewardSettings
from lorapipe.rewards.functions import RewardBatch, RewardFunctions
from tests.support import rewards


def functions(*names, seconds=60):
    return RewardFunctions(RewardSettings(names, seconds), lambda: None, lambda: False)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"raised KeyError: 'answer' \(.*rewards.py, line \d+\)"),
        ("hang", "gave no answer within rl.reward_timeout_seconds = 0.5"),
        ("crash", "ended its process"),
        ("nan", "returned nan instead of a finite number or None"),
        ("text", "returned '1' instead of a finite number or None"),
        ("count", "returned 4 rewards for 6 completions"),
    ],
)
def test_a_function_that_fails_is_named_with_its_row(fault, message):
    faults = [each for each in ("none", fault, "none") for _ in range(2)]
    keywords = {"completions": [""] * 6, "completion_ids": [[1]] * 6, "fault": faults}
    batch, before = (
        RewardBatch(keywords, [f"data row {1 + place // 2}" for place in range(6)]),
        psutil.Process().children(),
    )
    faulty = functions(f"{rewards.__file__}:faulty", seconds=0.5 if fault == "hang" else 60)
    with faulty, pytest.raises(RewardError, match=rf"rewards.py:faulty {message} on data row 2\.$"):
        faulty(batch, {})
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import nowhere", r"importing it failed with ModuleNotFoundError.*own.py, line 1"),
        ("def rewrad(): pass", "there is no function reward in it. Did you mean 'rewrad'"),
        ("import os; os._exit(0)", "importing them crashed"),
    ],
)
def test_a_file_that_cannot_give_its_function_is_refused(tmp_path, code, message):
    (tmp_path / "own.py").write_text(code)
    with pytest.raises(UserError, match=message), functions(f"{tmp_path}/own.py:reward"):
        pass


def test_a_column_is_found_in_any_case_and_an_extra_hides_nothing(tmp_path):
    (tmp_path / "own.py").write_text("def reward(answer, log_extra): log_extra('prompt', answer); return answer")
    with functions(f"{tmp_path}/own.py:reward") as own:
        own.check_columns(["Answer"])
        scored = own(RewardBatch({"completions": [""], "Answer": [3]}, ["row 1"]), {})
    assert scored.about(0) == {"extra_prompt": 3, "rewards": {"reward": 3}}


def test_the_examples_judge_text_and_messages_alike():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/rewards/word_problems.py"))
    texts = ["2 and 3, so\n#### 1,200", "It is 1200.0.", "#### 1200", "So\n#### 7", "No idea"]
    for completions in (texts, [[{"role": "assistant", "content": text}] for text in texts]):
        assert example["numeric_answer"](completions, ["3 x 400\n#### 1200"] * 4 + ["none"]) == [1, 1, 1, 0, None]
        assert example["ends_with_answer_line"](completions) == [1, 0, 0, 1, 0]
