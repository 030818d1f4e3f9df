"""ZeRO 1, 2 and 3 train as one process of stock Transformers and PEFT does, and share the pipeline's checkpoints."""

import itertools
import math
import os
from functools import partial

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from torch.multiprocessing.reductions import StorageWeakRef

from tests.distributed.waiting import wait_for
from tests.support.families import save_family
from tests.support.oracle import (
    PREFIX,
    assert_same,
    assert_step_matches,
    checkpoint_tensors,
    gradients_in,
    gradients_of,
    load_model,
    make_rows,
    one_step,
    save_adapter,
    token_losses,
)
from tests.support.runs import write_rows

ROWS = make_rows()
CLIP = 0.05
STEPS = 3
"""ZeRO-3 records the order of the layers in its first steps, and fetches ahead from then on."""
# An eps this large keeps the update from magnifying the rounding of the smallest gradients.
ADAM = {"lr": 0.01, "beta1": 0.9, "beta2": 0.99, "eps": 1e-3, "weight_decay": 0.1}


def train_steps(folder, model, steps=STEPS, **keys):
    """Each step is short, and is all rows in four micro-batches: on three replicas, two of them get a filler."""
    keys = {"micro_batch_size_per_gpu": 2, "gradient_clipping": CLIP, "optimizer": ADAM, "ranks": 3, **keys}
    return one_step(
        folder, model, ROWS, epochs=steps, save_checkpoint_on_epoch_end=False, checkpoint_steps=steps, **keys
    )


def assert_trains_like(run, reference, steps=STEPS):
    parameters = dict(reference.named_parameters())
    if isinstance(reference, PeftModel):
        parameters = get_peft_model_state_dict(reference, parameters, save_embedding_layers=False)
    parameters = {name.removeprefix(PREFIX): p for name, p in parameters.items() if p.requires_grad}
    start = {name: parameter.detach().clone() for name, parameter in parameters.items()}
    groups = [{"params": [p], "weight_decay": ADAM["weight_decay"] * (p.ndim > 1)} for p in parameters.values()]
    optimizer = torch.optim.AdamW(groups, ADAM["lr"], (ADAM["beta1"], ADAM["beta2"]), ADAM["eps"])
    losses, norms = [], []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = token_losses(reference, ROWS).mean()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(parameters.values(), CLIP).item())
        optimizer.step()

    assert min(norms) > 2 * CLIP
    assert run.series("train/loss") == pytest.approx(losses, rel=1e-5)
    assert run.series("train/grad_norm") == pytest.approx(norms, rel=1e-5)
    last = run.metrics[-1]["step"]
    weights = checkpoint_tensors(run, "/weight", last)
    # Of the change, since the weights themselves are alike after any small update. Subtracting costs two digits.
    changes = {name: weight - start[name] for name, weight in weights.items()}
    assert_same(changes, {name: parameter.detach() - start[name] for name, parameter in parameters.items()}, 1e-3)
    exported = {name.removeprefix(PREFIX): tensor for name, tensor in run.tensors().items()}
    assert_same(exported, weights, 0)
    return {name: optimizer.state[parameter]["exp_avg"] for name, parameter in parameters.items()}


def take_head_in_small_chunks():
    """So that the replicas take different numbers of them."""
    from lorapipe.models.ops import head

    head.LOGITS_PER_CHUNK, head.MIN_CHUNK_TOKENS = 1, 16


@pytest.mark.parametrize("zero_stage", [1, pytest.param(2, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("is_full", [False, True], ids=["LoRA", "full"])
def test_gradients_and_updates_match_the_reference(zero_stage, is_full, tied_llama, adapter, tmp_path):
    keys = {"full_fine_tune": True} if is_full else {"init_adapter": adapter, "activation_checkpointing": True}
    if zero_stage == 1 and is_full:
        keys |= {"pipeline_stages": 2, "ranks": 4}
    run = train_steps(
        tmp_path,
        tied_llama,
        zero_stage=zero_stage,
        eval_datasets=[{"dataset_path": write_rows(tmp_path / "eval.jsonl", ROWS[:2]), "name": "held"}],
        eval_steps=STEPS,
        eval_before_first_step=True,
        prepare=take_head_in_small_chunks,
        **keys,
    )
    reference = load_model(tied_llama, None if is_full else adapter)
    assert_same(gradients_in(run, STEPS), assert_trains_like(run, reference))
    assert run.series("eval/held/loss")[-1] == pytest.approx(token_losses(reference, ROWS[:2]).mean().item(), rel=1e-5)


@pytest.mark.parametrize("zero_stage", [2, 3])
def test_replicas_may_choose_different_experts(zero_stage, tmp_path):
    model = save_family(tmp_path / "model", "mixtral")
    adapter = save_adapter(model, tmp_path / "adapter")
    run = one_step(tmp_path, model, ROWS, ranks=2, zero_stage=zero_stage, init_adapter=adapter)
    assert_step_matches(run, load_model(model, adapter), ROWS)


def stop_after(last_step):
    from lorapipe.saver import Saver

    after_step = Saver.after_step

    def quitting(saver, step, scalars, **options):
        if step.number == last_step:
            (saver.folder / "save_quit").touch()
        return after_step(saver, step, scalars, **options)

    Saver.after_step = quitting


def test_a_run_resumes_from_zero_into_a_pipeline_and_back(tied_llama, tmp_path):
    """With optimi's AdamW, which keeps its step count and its moments in its own way."""
    layouts = [
        {"zero_stage": 3, "ranks": 2},
        {"pipeline_stages": 2, "ranks": 2},
        {"zero_stage": 3},
        {"zero_stage": 2, "ranks": 2},
    ]
    for step, layout in enumerate(layouts, 1):
        run = train_steps(
            tmp_path,
            tied_llama,
            len(layouts),
            full_fine_tune=True,
            optimizer={**ADAM, "type": "adamw_kahan"},
            resume_from_checkpoint=step > 1,
            prepare=partial(stop_after, step) if step < len(layouts) else None,
            **layout,
        )
        assert run.metrics[-1]["step"] == step
    assert_trains_like(run, load_model(tied_llama), len(layouts))


def spoil_first_loss():
    """On one rank, the loss is infinite though its gradients are not."""
    from lorapipe.trainer.loss import StepLoss

    loss, calls = StepLoss.__call__, itertools.count()

    def spoiled(work, *outputs):
        return loss(work, *outputs) + (math.inf if next(calls) == 0 and os.environ["RANK"] == "1" else 0)

    StepLoss.__call__ = spoiled


@pytest.mark.parametrize(("zero_stage", "keys"), [(2, {"full_fine_tune": True}), (3, {})], ids=["2, full", "3, LoRA"])
def test_bfloat16_trains_and_skips_a_step_that_is_not_finite(zero_stage, keys, llama, adapter, tmp_path):
    keys = keys or {"init_adapter": adapter}
    run = one_step(
        tmp_path,
        llama,
        ROWS,
        ranks=2,
        epochs=2,
        zero_stage=zero_stage,
        model_weight_dtype="bfloat16",
        prepare=spoil_first_loss,
        **keys,
    )
    assert run.output.count("Skipped step") == 1
    assert {int(count) for count in checkpoint_tensors(run, "/optimizer/step", 2).values()} == {1}
    reference = load_model(llama, keys.get("init_adapter"))
    # What bfloat16 itself costs. A wrong scale, or what is left of the skipped step, would be far more.
    assert_same(gradients_in(run, 2), gradients_of(reference, token_losses(reference, ROWS).mean()), 0.1)
    exported = {tensor.dtype for tensor in run.tensors().values()}
    assert exported == {torch.float32 if "init_adapter" in keys else torch.bfloat16}


def count_whole_layers():
    """Print how many decoder layers' matrices are in memory whenever one is built or run, and at the loss."""
    from lorapipe.models.layers import DecoderLayerPipe, HeadPipe
    from lorapipe.models.proof.probe import MLP_WIDTH

    storages, weights = [], set()

    def whole():
        return len({ref.cdata for ref in storages if not ref.expired()})

    def noting(method):
        def noted(layer, *arguments, **options):
            result = method(layer, *arguments, **options)
            up = layer.layer.mlp.up_proj if isinstance(layer, DecoderLayerPipe) else None
            if up and up.out_features > MLP_WIDTH and not up.weight.is_meta:  # Not the proof's, nor the planner's.
                storages.append(StorageWeakRef(up.weight.untyped_storage()))
                weights.add(up.weight)
            # Gloo's thread lets go of a tensor only after the collective has returned. A leak outlasts any wait.
            wait_for(lambda: whole() <= 1, seconds=2)
            print(f"whole layers: {whole()}")
            statuses = [weight.ds_status.name for weight in weights if hasattr(weight, "ds_status")]
            print(f"fetched layers: {len(statuses) - statuses.count('NOT_AVAILABLE')}")
            return result

        return noted

    for kind in (DecoderLayerPipe, HeadPipe):
        kind.__init__, kind.forward = noting(kind.__init__), noting(kind.forward)


def test_under_zero_3_no_rank_holds_the_whole_model(llama, tmp_path):
    run = train_steps(tmp_path, llama, ranks=2, zero_stage=3, full_fine_tune=True, prepare=count_whole_layers)
    whole, fetched = (
        max(int(line.split()[-1]) for line in run.output.splitlines() if line.startswith(f"{kind} layers"))
        for kind in ("whole", "fetched")
    )
    assert whole == 1  # Of four: no layer's weights outlive its turn.
    assert fetched == 2  # The one that runs, and the one that is needed next, which is on its way.


def test_the_cap_on_adapter_norms_reaches_the_shards(llama, adapter, tmp_path):
    keys = {"init_adapter": adapter, "scale_weight_norms": 0.3, "steps": 2}
    expected = train_steps(tmp_path / "plain", llama, ranks=1, **keys)
    run = train_steps(tmp_path / "zero", llama, ranks=2, zero_stage=3, **keys)
    assert expected.series("train/weights_scaled")[0] > 0
    assert_same(run.tensors(), expected.tensors())
