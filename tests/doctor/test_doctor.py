"""`lorapipe doctor` passes a sound machine, and fails one with a fault put in."""

import os
import subprocess
import sys
from functools import partial

import pytest

from lorapipe import cli
from lorapipe.doctor import checks
from tests.distributed.faults import spoil_link_from_2_to_1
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

    def scaled(feed):
        return feed._replace(loss=lambda *arguments: factor * feed.loss(*arguments))

    run = StageEngine.run_forward_and_backward
    StageEngine.run_forward_and_backward = lambda engine, feeds: run(engine, list(map(scaled, feeds)))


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


@pytest.mark.parametrize("how", ["hangs", "delivers wrong values"])
def test_a_bad_link_is_named_with_its_remedy(how, tmp_path):
    flags = ["--link_timeout", "4"] if how == "hangs" else []
    statuses, output = doctor(tmp_path, 3, *flags, faults=[partial(spoil_link_from_2_to_1, how)])
    assert statuses == [1, 1, 1]
    assert output.count("error: ") == 1
    assert f"error: The link between ranks 1 and 2 {how}" in output
    assert "NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1" in output


@pytest.mark.gpu
def test_the_gpus_pass():
    environment = {name: value for name, value in os.environ.items() if name != "DS_ACCELERATOR"}
    result = subprocess.run(
        [sys.executable, "-m", "lorapipe", "doctor"], env=environment, capture_output=True, text=True, timeout=500
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "compute capability" in result.stdout
