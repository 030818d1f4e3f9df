"""Starting, stopping and losing the ranks of a run that really trains."""

import os
import re
import signal
from pathlib import Path

import pytest

from tests.distributed.forked import free_port
from tests.distributed.launchers import TORCHRUN, TRAIN_PY, Job, command_for
from tests.distributed.test_context import mpi_variables, slurm_variables
from tests.distributed.waiting import wait_for
from tests.support.oracle import assert_same, make_rows
from tests.support.runs import Run, start_training, train, write_config, write_rows

ENDLESS = {"max_steps": 100_000}


@pytest.fixture(scope="module")
def config(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return {
        "model": llama,
        "datasets": [{"dataset_path": write_rows(folder / "rows.jsonl", make_rows())}],
        "cache_dir": folder / "cache",
        "pipeline_stages": 2,
        "gradient_accumulation_steps": 3,
        "max_steps": 3,
        "lora_dropout": 0.1,
        "save_every_n_epochs": 0,
        "save_checkpoint_on_epoch_end": False,
    }


@pytest.fixture(scope="module")
def on_one_node(config, tmp_path_factory):
    return train(tmp_path_factory.mktemp("one_node"), config)


@pytest.fixture
def launch(config, tmp_path):
    jobs = []

    def launch(command, **keys):
        path = write_config(tmp_path / f"run{len(jobs)}.toml", {**config, "output_dir": tmp_path / "runs", **keys})
        jobs.append(Job([*command, "--config", path], path.with_suffix(".log")))
        return jobs[-1]

    yield launch
    for job in jobs:
        job.kill()


@pytest.mark.parametrize(("launcher", "how"), [("lorapipe", "SIGTERM"), ("deepspeed", "Ctrl-C")])
def test_a_signal_finishes_the_step_saves_and_stops_every_rank(launcher, how, launch, tmp_path):
    job = launch(command_for(launcher), **ENDLESS)
    job.wait_until_training()
    job.press_ctrl_c() if how == "Ctrl-C" else job.launcher.terminate()
    status = job.finish()

    assert (status == 0) == (launcher == "lorapipe")
    assert "error: " not in job.output
    run = Run(tmp_path / "runs", [status], [job.output])
    last = run.metrics[-1]["step"]
    assert re.findall(r"Stopped after step (\d+)\.", job.output) == [str(last)]
    assert (run.folder / f"global_step{last}/lorapipe.json").exists()


def test_two_nodes_give_the_one_node_result(launch, on_one_node, tmp_path):
    meeting = ["--nnodes", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    nodes = [launch([*TORCHRUN, *meeting, "--node_rank", node, TRAIN_PY]) for node in range(2)]
    statuses = [node.finish() for node in nodes]
    run = Run(tmp_path / "runs", statuses, [node.output for node in nodes])
    assert statuses == [0, 0], run.output
    assert run.series("train/loss") == on_one_node.series("train/loss")
    assert_same(run.tensors(), on_one_node.tensors(), 0)


def be_a_machine_with_its_own_disk():
    from lorapipe.distributed import shared_storage

    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    shared_storage.SHARING_PATIENCE_SECONDS = 0
    if os.environ["RANK"] == "1":
        read_bytes = Path.read_bytes
        Path.read_bytes = lambda path: read_bytes(Path(str(path).replace("/runs/", "/its_own_runs/")))


def test_machines_that_do_not_share_output_dir_are_told_before_anything_loads(config, tmp_path):
    run = train(tmp_path, config, prepare=be_a_machine_with_its_own_disk, check=False)
    assert run.statuses == [2, 2]
    assert run.output.splitlines()[1].startswith(f"error: Rank 1 cannot see {run.output_dir}.")
    assert not any(run.output_dir.iterdir())


def be_a_slurm_task():
    rank, count, port = (int(os.environ.pop(name)) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
        del os.environ[name]
    os.environ.update(slurm_variables(rank, count, port))


def be_under_mpirun():
    """Its one task on this machine is the launcher of all these ranks."""
    os.environ.update(mpi_variables(0, 1, os.environ["MASTER_PORT"]))


def test_a_launcher_under_mpirun_places_the_ranks(config, on_one_node, tmp_path):
    assert_same(train(tmp_path, config, prepare=be_under_mpirun).tensors(), on_one_node.tensors(), 0)


def test_slurms_variables_are_enough_to_train(config, on_one_node, tmp_path):
    assert_same(train(tmp_path, config, prepare=be_a_slurm_task).tensors(), on_one_node.tensors(), 0)


@pytest.mark.parametrize(
    ("number", "timeout_seconds", "expected"),
    [(signal.SIGKILL, 1800, "has died"), (signal.SIGSTOP, 5, "is stuck")],
    ids=["killed", "stopped"],
)
def test_a_lost_rank_ends_the_run_and_its_stage_is_named(number, timeout_seconds, expected, config, tmp_path):
    """No launcher stands by, so the ranks must end each other. Rank 2 of two stages by two replicas is in stage 1."""
    ranks = start_training(tmp_path, {**config, **ENDLESS, "timeout_seconds": timeout_seconds}, ranks=4)
    try:
        wait_for(lambda: ranks.logs[0].exists() and "step 1/" in ranks.logs[0].read_text())
        os.kill(ranks.processes[2].pid, number)
    finally:
        statuses, outputs = ranks.wait()
    assert statuses == [1, 1, -signal.SIGKILL if number == signal.SIGKILL else 1, 1]
    assert re.findall(r"error: (.*? (?:has died|is stuck))", "".join(outputs)) == [f"Stage 1 (rank 2) {expected}"]
    assert ("lorapipe/trainer/run.py" in "".join(outputs)) == (number == signal.SIGSTOP)
