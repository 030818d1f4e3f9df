"""`after_export` and `[hub]`."""

from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
from huggingface_hub import HfApi
from pydantic import ValidationError

from lorapipe.errors import LorapipeError, UserError
from lorapipe.saver import check_command, hub
from tests.saver.fakes import make_config, resume, run, snapshot


def shell(script, log):
    """A command whose script finds the export in $1 and the log in $2."""
    return ["sh", "-c", script, "sh", "{dir}", str(log)]


def test_the_command_gets_each_export_in_order_with_no_shell_between(tmp_path):
    log = tmp_path / "log"
    outcome = run(tmp_path / "a $HOME; {b}", after_export=shell('echo "$1" >> "$2"', log))
    assert log.read_text().splitlines() == [str(outcome.folder / name) for name in ("epoch1", "epoch2", "final")]


def test_the_command_is_not_taken_for_a_rank(tmp_path, monkeypatch):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT", "LOCAL_BUCKET"):
        monkeypatch.setenv(name, "0")
    run(tmp_path, max_steps=1, after_export=shell('env > "$2"', tmp_path / "log"))
    names = {line.partition("=")[0] for line in (tmp_path / "log").read_text().splitlines()}
    assert names & {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT", "LOCAL_BUCKET"} == {"LOCAL_BUCKET"}


def test_training_goes_on_beside_the_command_and_its_export_is_not_pruned_under_it(tmp_path):
    script = 'until [ -e "$1/../final" ]; do sleep 0.01; done; ls "$1/README.md" >> "$2"'
    keys = {"max_steps": 3, "save_steps": 1, "keep_states": 1}
    outcome = run(tmp_path, after_export=shell(script, tmp_path / "log"), **keys)
    assert len((tmp_path / "log").read_text().splitlines()) == 4
    assert outcome.entries == ["final", "global_step3", "step3"]


def test_best_loss_does_not_change_under_the_command(tmp_path):
    script = 'sleep 0.1; grep \'"step"\' "$1/lorapipe.json" >> "$2"'
    run(tmp_path, max_steps=3, evals={1: 2.0, 2: 1.0}, after_export=shell(script, tmp_path / "log"))
    assert (tmp_path / "log").read_text().split()[1::2] == ["1,", "2,", "3,"]


def test_a_failed_command_is_reported_and_run_again_on_resume(tmp_path, caplog):
    assert "final" in run(tmp_path, max_steps=1, after_export=["false"]).entries
    assert "after_export ended with status 1" in caplog.text
    for _ in range(2):
        resume(tmp_path, max_steps=1, after_export=shell('basename "$1" >> "$2"', tmp_path / "log"))
    assert (tmp_path / "log").read_text() == "final\n"


def test_a_signal_does_not_wait_for_the_command(tmp_path, caplog):
    assert run(tmp_path, signal_at=5, after_export=["sleep", "9999"]).steps[-1] == 5
    assert "after_export has not finished for epoch1" in caplog.text


def test_a_command_in_one_string_is_refused_before_training():
    with pytest.raises(UserError, match="without a shell"):
        check_command(("python eval.py {dir}",))


@pytest.fixture
def api(monkeypatch):
    """Stands in for the Hub's client, and holds calls to its real signatures."""
    api = create_autospec(HfApi, instance=True)
    api.create_repo.return_value = SimpleNamespace(repo_id="me/adapter")
    api.repo_info.return_value = SimpleNamespace(private=True)
    monkeypatch.setattr(hub, "HfApi", lambda: api)
    monkeypatch.setattr(hub, "get_token", lambda: None)
    return api


def test_nothing_is_uploaded_unless_asked(tmp_path, api):
    run(tmp_path)
    assert api.mock_calls == []


def test_only_the_final_export_is_uploaded_and_privately(tmp_path, api, caplog):
    command = shell('touch "$1/notes.txt"', "")
    final = run(tmp_path, hub={"repo_id": "adapter", "revision": "try1"}, after_export=command).folder / "final"
    assert "hf auth login" in caplog.text
    api.create_repo.assert_called_once_with("adapter", private=True, exist_ok=True)
    api.create_branch.assert_called_once_with("me/adapter", branch="try1", exist_ok=True)
    ((_, sent),) = api.upload_folder.call_args_list
    assert (sent["repo_id"], sent["revision"], sent["folder_path"]) == ("me/adapter", "try1", final)
    assert set(sent["allow_patterns"]) == {path.name for path in final.iterdir()} - {"notes.txt", "lorapipe.json"}


def test_a_public_repository_gets_nothing_unless_private_is_off(tmp_path, api):
    api.repo_info.return_value = SimpleNamespace(private=False)
    with pytest.raises(LorapipeError, match=r"hub\.private = false"):
        run(tmp_path, hub={"repo_id": "me/adapter"})
    api.upload_folder.assert_not_called()
    resume(tmp_path, hub={"repo_id": "me/adapter", "private": False})
    api.upload_folder.assert_called_once()


def test_a_failed_upload_loses_nothing_and_resuming_tries_it_again(tmp_path, api):
    api.upload_folder.side_effect = [ConnectionError("the line is down"), None]
    with pytest.raises(LorapipeError, match=r"(?s)the line is down.*--resume_from_checkpoint"):
        run(tmp_path / "runs", hub={"repo_id": "me/adapter"})
    second = resume(tmp_path / "runs", hub={"repo_id": "me/adapter"})
    assert (second.steps, api.upload_folder.call_count) == ([], 2)
    assert snapshot(second.folder / "final") == snapshot(run(tmp_path / "plain").folder / "final")


@pytest.mark.parametrize("repo_id", ["", "a/b/c", "my model", "me/a--b", "me/.a", "https://example.invalid/me/adapter"])
def test_a_repo_id_that_the_hub_would_refuse_is_refused_at_once(repo_id):
    with pytest.raises(ValidationError, match="owner/name"):
        make_config("runs", hub={"repo_id": repo_id})
