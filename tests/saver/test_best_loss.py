"""`best_loss/` is the best under today's eval."""

import pytest

from lorapipe.errors import LorapipeError
from tests.saver.fakes import assert_same, resume, run
from tests.saver.test_saving import NO_EPOCH_SAVES, full_disk


@pytest.mark.parametrize("change", [{"eval_rows": "edited"}, {"sliding_window": 16}], ids=str)
@pytest.mark.parametrize("killed_after", [4, 6], ids=["before the checkpoint", "after it"])
def test_a_loss_under_another_eval_does_not_stand(tmp_path, change, killed_after):
    run(tmp_path, evals={0: 2.0, killed_after: 1.0}, killed_after=killed_after)
    outcome = resume(tmp_path, evals={7: 5.0, 8: 6.0}, **change)
    assert (outcome.step_of("best_loss"), outcome.step_of("best_loss.superseded")) == (7, killed_after)
    assert outcome.summary.eval_losses == {7: 5.0, 8: 6.0}


def test_going_back_to_the_first_eval_before_a_new_checkpoint_drops_the_second_ones_best(tmp_path):
    run(tmp_path, evals={2: 3.0}, killed_after=4)
    resume(tmp_path, evals={5: 0.1}, killed_after=5, eval_rows="edited")
    assert resume(tmp_path, evals={6: 2.0}).step_of("best_loss") == 6


@pytest.mark.parametrize("how", ["foreseen", "unforeseen"])
class TestFullDisk:
    @pytest.fixture
    def keys(self, monkeypatch, how):
        """The disk is full at the best eval, of step 4. That of step 6 beats only the one before."""
        with full_disk(how, monkeypatch) as switch:
            evals = {2: 3.0, 4: 1.0, 6: 2.0}
            yield NO_EPOCH_SAVES | {"evals": evals, "before_save": lambda saver, model, step: switch(step == 4)}

    def test_the_best_adapter_is_written_once_there_is_room(self, tmp_path, keys):
        outcome = run(tmp_path / "runs", **keys)
        assert outcome.step_of("best_loss") == 4
        assert_same(outcome.weights("best_loss"), run(tmp_path / "four steps", max_steps=4).weights())

    def test_a_whole_model_takes_the_next_best_and_the_run_fails(self, tmp_path, keys):
        with pytest.raises(LorapipeError, match="final is whole, but the disk failed best_loss"):
            run(tmp_path, full_fine_tune=True, **keys)
        assert resume(tmp_path, full_fine_tune=True, **NO_EPOCH_SAVES).step_of("best_loss") == 6


def test_after_a_kill_the_loss_to_beat_is_that_on_the_disk(tmp_path):
    def fail_only_the_export(saver, model, step):
        if step == 4:
            (saver.folder / ".best_loss.partial").touch()

    keys = {"evals": {2: 3.0, 4: 1.0, 6: 2.0}, "before_save": fail_only_the_export, "checkpoint_steps": 5}
    (run(tmp_path, killed_after=5, **keys).folder / ".best_loss.partial").unlink()
    assert resume(tmp_path, **keys).step_of("best_loss") == 6
