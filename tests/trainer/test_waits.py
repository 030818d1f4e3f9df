"""In a dense step the host does not wait for the device before the gradient's norm, and only a few times after it."""

import json
import os
import traceback
from functools import partial
from weakref import WeakSet

import pytest
import torch
from deepspeed.accelerator import get_accelerator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lorapipe.engine.pipeline.updater import Updater
from lorapipe.trainer import run as loop
from lorapipe.trainer.step import TrainStep
from tests.support.oracle import make_rows
from tests.support.runs import train, write_rows
from tests.support.tiny import save_tiny_model

aten = torch.ops.aten
MADE_ON_HOST = {aten.lift_fresh.default, aten.linspace.default, aten.scalar_tensor.default}
NORM, METRICS, ADAPTER_NORMS = "updater.py:step", "metrics.py:summarize", "step.py:measure"
BETWEEN_HOSTS = "ranks.py:gather"  # It sends pickles over gloo, and never uses the device.


class Recorder(TorchDispatchMode):
    """A CPU has one memory. So a tensor counts as the host's if it was made from Python's or NumPy's values alone."""

    def __init__(self):
        super().__init__()
        self.reads, self.kernels_after_backward, self.is_after_backward = [], [], False
        self._on_host = WeakSet()

    def is_on_host(self, tensor):
        return tensor.untyped_storage() in self._on_host

    def note_read(self):
        ours = [frame for frame in traceback.extract_stack() if f"{os.sep}lorapipe{os.sep}" in frame.filename]
        caller = [frame for frame in ours if frame.filename != __file__][-1]
        place = f"{caller.filename.rpartition(os.sep)[2]}:{caller.name}"
        if place != BETWEEN_HOSTS:
            self.reads.append(place)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        inputs, outputs = ([leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)] for tree in (args, result))
        if op in MADE_ON_HOST or (inputs and all(map(self.is_on_host, inputs))):
            self._on_host.update(tensor.untyped_storage() for tensor in outputs)
        elif needs_values_on_host(op, inputs):
            self.note_read()
        elif self.is_after_backward and not op.is_view:
            self.kernels_after_backward.append(str(op))
        return result


def needs_values_on_host(op, inputs):
    if op is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in inputs[1:])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def before(patch, owner, name, action):
    original = getattr(owner, name)

    def both(*args, **kwargs):
        action(*args)
        return original(*args, **kwargs)

    patch.setattr(owner, name, both)


def record_steps(folder):
    """Each step replaces the file, so the last one stays, in which nothing is set up any more."""
    take_step = loop.take_steps

    def recorded(*args, **kwargs):
        with pytest.MonkeyPatch.context() as patch, Recorder() as recorder:
            for name in ("tolist", "numpy", "cpu"):  # On a CPU these never reach the dispatcher.
                before(patch, torch.Tensor, name, lambda tensor: recorder.is_on_host(tensor) or recorder.note_read())
            before(patch, get_accelerator(), "synchronize", lambda *_: recorder.note_read())
            before(patch, Updater, "step", lambda *_: setattr(recorder, "is_after_backward", True))
            metrics = take_step(*args, **kwargs)
        found = {"reads": recorder.reads, "kernels": recorder.kernels_after_backward}
        (folder / f"waits{os.environ['RANK']}.json").write_text(json.dumps(found))
        return metrics

    loop.take_steps = recorded


def config_for(folder, model, **keys):
    folder.mkdir(exist_ok=True)
    rows = write_rows(folder / "rows.jsonl", make_rows((20, 31, 12, 40) * 6))
    # The clipping and the cap are low enough to act in every step.
    limits = {"gradient_clipping": 1e-3, "scale_weight_norms": 1e-4}
    return {"model": model, "datasets": [{"dataset_path": rows}], "max_steps": 2, **limits, **keys}


def recorded_run(folder, model, ranks=1, **keys):
    train(folder, config_for(folder, model, **keys), ranks=ranks, prepare=partial(record_steps, folder))
    return [json.loads((folder / f"waits{rank}.json").read_text()) for rank in range(ranks)]


def test_reads_and_the_updates_kernels_do_not_grow_with_layers_or_micro_batches(llama, tmp_path):
    shallow = save_tiny_model(tmp_path / "model", num_hidden_layers=2)
    (small,) = recorded_run(tmp_path / "small", shallow, gradient_accumulation_steps=1)
    (large,) = recorded_run(tmp_path / "large", llama, gradient_accumulation_steps=4, activation_checkpointing=True)
    assert small["reads"] == large["reads"] == [NORM, METRICS, ADAPTER_NORMS]
    assert small["kernels"] == large["kernels"]
    assert {"aten._foreach_norm.Scalar", "aten._foreach_mul_.Scalar"} <= set(small["kernels"])


@pytest.mark.parametrize(("schedule", "ranks"), [("1f1b", 4), ("dualpipev", 2)])
def test_stages_and_replicas_add_no_reads(schedule, ranks, llama, tmp_path):
    keys = {"pipeline_stages": 2, "pipeline_schedule": schedule, "gradient_accumulation_steps": 4}
    reads = sorted(rank["reads"] for rank in recorded_run(tmp_path, llama, ranks, **keys))
    assert reads == [[NORM, METRICS, ADAPTER_NORMS]] + [[NORM, ADAPTER_NORMS]] * (ranks - 1)


def forbid_waits_before_the_norm():
    """From the second step on, since the first one compiles and sets up."""
    take_step, take_norm = TrainStep.prepare, Updater._norm

    def forbidding(self, step, **kwargs):
        torch.cuda.set_sync_debug_mode("error" if step.number > 1 else "default")
        return take_step(self, step, **kwargs)

    def allowing(self, loss):
        norm = take_norm(self, loss)
        print("Sync debug mode at the norm:", torch.cuda.get_sync_debug_mode(), flush=True)
        torch.cuda.set_sync_debug_mode("default")
        return norm

    TrainStep.prepare, Updater._norm = forbidding, allowing


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [{}, {"load_in_4bit": True, "activation_checkpointing": True}])
def test_a_gpu_is_not_waited_for_before_the_norm(keys, llama, tmp_path):
    config = config_for(tmp_path, llama, gradient_accumulation_steps=3, **keys)
    run = train(tmp_path, config, prepare=forbid_waits_before_the_norm, gpu=True)
    assert "Sync debug mode at the norm: 2" in run.output
    assert len(run.series("train/grad_norm")) == 2
