"""A run of the release, resumed by a lorapipe that reads its unchanged files in another way."""

import shutil

from tests.promises.support import on_ranks
from tests.promises.test_run_folder import STORED, files_in, stored_folder
from tests.support.runs import Run


def train_reading_otherwise(how, *flags):
    from lorapipe.cli import main
    from lorapipe.dataloader.batching import mixing
    from lorapipe.errors import UserError

    resize = mixing.resize

    def otherwise(rows, count):
        if how == "refused":
            raise UserError("Row 1 is marked as disliked.")
        return resize(rows, count - 1)

    mixing.resize = otherwise
    one_stage = ["--set=pipeline_stages=1", "--set=stage_layers=[2]"]
    return main(["train", "--config", "config.toml", "--resume_from_checkpoint", *one_stage, *flags])


def test_it_says_so_and_can_go_on_with_its_weights_and_optimizer_state(tmp_path):
    project = shutil.copytree(STORED, tmp_path / "project")
    shutil.copyfile(stored_folder("lora") / "config.toml", project / "config.toml")
    run = Run(project / "lora", [], [])
    for how, cause in (("refused", "disliked"), ("a row fewer", "this lorapipe corrects how")):
        output = on_ranks(project, train_reading_otherwise, how, status=2)
        assert cause in output
        assert "--set allow_changed_data=true" in output
    assert files_in(run.folder / "global_step3") == files_in(stored_folder("lora") / "global_step3")

    flags = ["--set=allow_changed_data=true", "--set=max_steps=4", "--set=force_constant_lr=1e-30"]
    output = on_ranks(project, train_reading_otherwise, "a row fewer", *flags)
    assert "goes on with other training data" in output
    assert (run.folder / "best_loss.superseded").exists()
    before, after = run.tensors("global_step3"), run.tensors("global_step4")
    steps = [int(after[name]) for name in before if name.endswith("/optimizer/step")]
    assert set(steps) == {4}
    assert all(after[name].equal(tensor) for name, tensor in before.items() if name.endswith("/weight"))
