"""`lorapipe doctor` passes a sound machine, and fails one with a fault put in."""

import os
import subprocess
import sys
import threading
from functools import partial
from itertools import combinations

import pytest
import torch.distributed as dist

from lorapipe import cli
from lorapipe.doctor import checks
from lorapipe.doctor.links import partners
from tests.support.runs import Ranks


def command(argv, faults):
    for fault in faults:
        fault()
    return cli.main(argv)


def doctor(folder, ranks, *flags, faults=()):
    statuses, outputs = Ranks(folder, ranks, command, ["doctor", *flags], faults).wait()
    assert "Traceback" not in "".join(outputs), outputs
    return statuses, "".join(outputs)


def test_a_sound_machine_passes(tmp_path):
    statuses, output = doctor(tmp_path, 3)
    assert statuses == [0, 0, 0], output
    for expected in ("deepspeed 0.", "Rank 2 on", "Links: all work", "3 stages under DualPipeV", "3 replicas", "nf4"):
        assert expected in output
    assert output.count("  ok: ") == 4
    assert output.endswith("All checks passed.\n")


def use_dtype(dtype):
    checks.best_dtype = lambda *_: dtype


def scale_gradients(factor):
    """Where a wrong release of DeepSpeed would: after the loss has been noted."""
    from lorapipe.engine.deepspeed_subclasses import StageEngine

    train_on = StageEngine.train_on
    StageEngine.train_on = lambda engine, batches, loss, scale: train_on(engine, batches, loss, factor * scale)


def test_a_wrong_gradient_scale_fails_in_either_precision(tmp_path):
    statuses, output = doctor(tmp_path, 1, faults=[partial(use_dtype, "bfloat16"), partial(scale_gradients, 1.03)])
    assert statuses == [1]
    assert output.count("MISMATCH") == 2
    assert "The norm is 1.03 times the reference's" in output
    assert "error: Training here does not match" in output
    assert "All checks passed" not in output


def test_the_rounding_of_half_precision_is_no_mismatch(tmp_path):
    statuses, output = doctor(tmp_path, 1, faults=[partial(use_dtype, "bfloat16")])
    assert statuses == [0], output
    assert "QLoRA in bfloat16 on 1 stage" in output


def spoil_link_from_2_to_1(how):
    send = dist.send

    def spoiled(tensor, destination):
        if (os.environ["RANK"], destination) != ("2", 1):
            return send(tensor, destination)
        return threading.Event().wait() if how == "hangs" else send(0 * tensor, destination)

    dist.send = spoiled


@pytest.mark.parametrize("how", ["hangs", "delivers wrong values"])
def test_a_bad_link_is_named_with_its_remedy(how, tmp_path):
    flags = ["--link_timeout", "4"] if how == "hangs" else []
    statuses, output = doctor(tmp_path, 3, *flags, faults=[partial(spoil_link_from_2_to_1, how)])
    assert statuses == [1, 1, 1]
    assert output.count("error: ") == 1
    assert f"error: The link between ranks 1 and 2 {how}" in output
    assert "NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1" in output


@pytest.mark.parametrize("count", [2, 3, 4, 7])
def test_every_two_ranks_meet_once(count):
    rounds = list(zip(*(partners(rank, count) for rank in range(count)), strict=True))
    assert all(meetings[partner] == rank for meetings in rounds for rank, partner in enumerate(meetings))
    pairs = [(rank, partner) for meetings in rounds for rank, partner in enumerate(meetings) if rank < partner]
    assert sorted(pairs) == list(combinations(range(count), 2))


@pytest.mark.gpu
def test_the_gpus_pass():
    environment = {name: value for name, value in os.environ.items() if name != "DS_ACCELERATOR"}
    result = subprocess.run(
        [sys.executable, "-m", "lorapipe", "doctor"], env=environment, capture_output=True, text=True, timeout=500
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "compute capability" in result.stdout
