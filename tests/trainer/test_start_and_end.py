"""What a real run finds out before it loads, and what it says from its first line to its last."""

import errno
import json
import os
import shlex
import sys
from functools import partial

import pytest

from tests.distributed.waiting import wait_for
from tests.promises.support import lorapipe
from tests.saver.test_real_runs import before_saving, terminate_last_rank
from tests.support.hub import serving, use_hub
from tests.support.oracle import make_rows
from tests.support.runs import train, write_rows


@pytest.fixture
def config(llama, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", make_rows())
    return {"model": llama, "datasets": [{"dataset_path": rows}], "cache_dir": tmp_path / "cache", "max_steps": 2}


def next_command(output):
    program, *words = shlex.split(output.splitlines()[-1].removeprefix("Next: "))
    assert program == "lorapipe"
    return words


def test_each_next_command_works_and_a_changed_eval_file_starts_the_best_afresh(config, tmp_path):
    held_out = write_rows(tmp_path / "held_out.jsonl", make_rows((20, 21)))
    config |= {"eval_datasets": [{"name": "held_out", "dataset_path": held_out}], "eval_steps": 1}
    stopped = train(tmp_path, config, "--set", "seed=3", prepare=partial(before_saving, 1, terminate_last_rank))
    write_rows(held_out, make_rows((22, 23)))

    output = lorapipe(tmp_path, *next_command(stopped.output))
    assert "the best loss starts afresh" in output
    assert f"Eval loss: {stopped.series('eval/held_out/loss')[-1]:.4f} at the end." in output
    assert f"Best export: {stopped.folder}/best_loss (step 2)" in output
    lorapipe(tmp_path, *next_command(output))
    assert (stopped.folder / "merged/config.json").exists()


def make_read_only(folder):
    """As a mount is, since permissions do not hold for root."""

    def refuse(event, arguments):
        if event == "os.mkdir" and str(arguments[0]).startswith(str(folder)):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    sys.addaudithook(refuse)


def test_a_read_only_output_dir_is_named_before_anything_loads(config, tmp_path):
    (tmp_path / "runs").mkdir()
    run = train(tmp_path, config, prepare=partial(make_read_only, tmp_path / "runs"), check=False)
    assert run.statuses == [2]
    assert f"output_dir = '{run.output_dir}' cannot be written to: Read-only file system." in run.output
    assert "Checking" not in run.output


def watch_loading(url, cache, marker):
    """It marks when the weights have loaded, and holds the last layer until the log has heard of the others."""
    from lorapipe.core import phases
    from lorapipe.models import CausalLMPipe

    use_hub(url, cache)
    phases.FIRST_LINE_SECONDS = 0.05
    build_layer = CausalLMPipe.build_layer

    def watched(model, index):
        layer = build_layer(model, index)
        if (
            index == 5
            and model.device.type == "cpu"
            and "Loading owner/tiny" in (log := marker.with_name("rank0.log")).read_text()
        ):
            wait_for(lambda: "Loading the weights: 4 of 4 layers" in log.read_text(), seconds=30)
            marker.touch()
        return layer

    CausalLMPipe.build_layer = watched


def test_loading_shows_its_progress_and_after_it_a_run_needs_no_network(config, llama, tmp_path):
    late_requests, marker = [], tmp_path / "loaded"
    with serving(llama) as hub:
        hub.is_down = lambda: marker.exists() and not late_requests.append(hub.requests[-1])
        prepare = partial(watch_loading, hub.url, tmp_path / "hub", marker)
        run = train(tmp_path, config | {"model": "owner/tiny"}, prepare=prepare)
    assert marker.exists()
    assert late_requests == []
    exported, base = (
        json.loads((folder / "generation_config.json").read_text()) for folder in (run.folder / "final", llama)
    )
    assert exported["transformers_version"] == base["transformers_version"]
