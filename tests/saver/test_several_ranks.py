import json
import multiprocessing
import os
import resource
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from lorapipe.distributed import shared_storage
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import LorapipeError, UserError
from lorapipe.saver.shards import write_model
from tests.saver.fakes import NAMES, assert_same, resume, run


@pytest.fixture
def on_ranks(tmp_path_factory):
    """Call `work(ranks)` in forked ranks. Its assertions hold on each, or the test fails."""

    def start(count, work):
        store = tmp_path_factory.mktemp("store") / "file"

        def main(rank):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), count, rank)
            work(Ranks(rank, count, rank))
            dist.barrier()

        processes = [multiprocessing.get_context("fork").Process(target=main, args=(rank,)) for rank in range(count)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        assert [process.exitcode for process in processes] == [0] * count

    return start


def test_a_signal_on_any_rank_stops_all_and_any_number_of_ranks_resumes(tmp_path, on_ranks):
    def stop_at(step, ranks):
        is_last_rank = ranks.rank == ranks.world_size - 1
        assert resume(tmp_path / "runs", ranks=ranks, signal_at=step if is_last_rank else None).steps[-1] == step

    on_ranks(4, lambda ranks: stop_at(2, ranks))  # One rank more than there are parameters.
    on_ranks(2, lambda ranks: stop_at(5, ranks))
    outcome, expected = resume(tmp_path / "runs"), run(tmp_path / "whole")
    assert outcome.steps == [6, 7, 8]
    for export in ("epoch1", "final"):
        assert_same(outcome.weights(export), expected.weights(export))


def test_a_full_model_is_written_by_the_ranks_that_hold_it(tmp_path, on_ranks):
    on_ranks(4, lambda ranks: run(tmp_path / "runs", ranks=ranks, full_fine_tune=True, save_dtype="bfloat16"))
    (final,) = tmp_path.glob("runs/*/final")
    index = json.loads((final / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {name: f"model-0000{i}-of-00003.safetensors" for i, name in enumerate(NAMES, 1)}
    assert index["metadata"]["total_size"] == 3 * 600 * 2
    assert json.loads((final / "config.json").read_text())["dtype"] == "bfloat16"
    for name, weight in run(tmp_path / "whole").weights().items():
        assert_same(load_file(final / index["weight_map"][name]), {name: weight.bfloat16()})


def test_a_full_disk_under_one_rank_fails_the_save_on_all(tmp_path, on_ranks):
    def work(ranks):
        def fill_disk(saver, model, step):
            if step == 2 and ranks.rank == 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))

        with pytest.raises(LorapipeError, match="stops unsaved"):
            run(tmp_path, ranks=ranks, checkpoint_steps=1, keep_states=1, signal_at=3, before_save=fill_disk)

    on_ranks(2, work)
    assert [path.name for path in tmp_path.glob("*/*") if path.is_dir()] == ["global_step1"]


def test_a_rank_that_fails_still_draws_the_tensors_that_others_wait_on(tmp_path, on_ranks):
    def work(ranks):
        def gathered_tensors():
            for index in range(3):
                ranks.gather(index)
                yield f"{ranks.rank}.{index}", torch.tensor(float("nan") if ranks.rank == 1 else 0.0)

        with pytest.raises(LorapipeError, match=r"1\.0 holds NaN"):
            write_model(tmp_path, gathered_tensors(), ranks)

    on_ranks(2, work)


def test_damage_that_one_rank_finds_sends_all_to_the_checkpoint_before(tmp_path, on_ranks):
    folder = run(tmp_path, checkpoint_steps=1, killed_after=2).folder
    (folder / "global_step2/state-00001-of-00001.safetensors").write_bytes(b"")

    def work(ranks):
        assert resume(tmp_path, ranks=ranks, killed_after=2).steps == [2]

    on_ranks(2, work)


@pytest.mark.parametrize("start", [run, resume])
def test_storage_that_a_rank_cannot_see_is_named(tmp_path, on_ranks, monkeypatch, start):
    run(tmp_path, killed_after=4)
    monkeypatch.setattr(shared_storage, "SHARING_PATIENCE_SECONDS", 0)

    def on_another_machine(path):
        raise FileNotFoundError(path)

    def work(ranks):
        if ranks.rank == 1:
            monkeypatch.setattr(Path, "read_bytes", on_another_machine)
        with pytest.raises(UserError, match=r"Rank 1 cannot see .*storage that they share"):
            start(tmp_path, ranks=ranks)

    on_ranks(2, work)


def test_an_ordinary_step_costs_one_message(tmp_path):
    messages = []

    class CountingRanks(Ranks):
        def gather(self, value):
            messages.append(value)
            return [value]

        def broadcast(self, value):
            return self.gather(value)[0]

    run(tmp_path, ranks=CountingRanks(), killed_after=3, before_save=lambda *_: messages.clear())
    assert len(messages) == 1
