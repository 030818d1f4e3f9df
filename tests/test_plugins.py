"""Objectives and architectures from outside the package."""

import math
import sys
from pathlib import Path

import pytest
import torch

from lorapipe import UserError, load_config
from lorapipe.models.architectures import ARCHITECTURES
from lorapipe.objectives import OBJECTIVES
from tests.support.oracle import (
    assert_same,
    assert_step_matches,
    gradients_in,
    gradients_of,
    load_model,
    make_rows,
    one_step,
    save_adapter,
    token_losses,
)
from tests.support.runs import train, write_config, write_rows
from tests.support.tiny import save_tiny_model

EXAMPLES = Path(__file__).parents[1] / "examples/plugins"
ROWS = make_rows()
PAIRS = list(zip(ROWS[::2], ROWS[1::2], strict=True))
PAIR_ROWS = [chosen | {f"rejected_{key}": value for key, value in rejected.items()} for chosen, rejected in PAIRS]
WEIGHTED = """
from lorapipe import Objective
from lorapipe.objectives import Loss

class Weighted(Objective):
    weight: float

    def loss(self, scores):
        return Loss(-self.weight * scores.log_probs.sum(), {"longest": scores.lengths.max().item()})

    def model_post_init(self, _):
        if self.weight == 0:
            raise ValueError("a weight of 0 trains nothing")
"""


@pytest.fixture(autouse=True)
def unregister(monkeypatch):
    """What a test imports must not reach the tests after it."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = [(registry, dict(registry)) for registry in (OBJECTIVES, ARCHITECTURES)]
    yield
    for registry, entries in before:
        registry.clear()
        registry.update(entries)


@pytest.fixture
def load(tmp_path):
    def load(source, plugins=("mine.py",), file="mine.py", **keys):
        (tmp_path / file).write_text(source)
        required = {"model": "owner/name", "output_dir": tmp_path, "datasets": [{"dataset_path": "owner/rows"}]}
        return load_config(write_config(tmp_path / "config.toml", {**required, "plugins": plugins, **keys}))[0]

    return load


def test_the_example_architecture_on_two_stages_matches_the_reference(tmp_path):
    shape = {"sliding_window": 7, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0}
    model = save_tiny_model(tmp_path / "model", "vaultgemma", **shape)
    keys = {"init_adapter": save_adapter(model, tmp_path / "adapter"), "pipeline_stages": 2}
    run = one_step(tmp_path, model, ROWS, plugins=[EXAMPLES / "vaultgemma.py"], **keys)
    assert_step_matches(run, load_model(model, keys["init_adapter"]), ROWS)


def test_the_example_objective_on_two_stages_matches_the_reference(llama, adapter, tmp_path):
    """Step 2 is compared, since at step 1 the model is its own reference."""
    keys = {"init_adapter": adapter, "pipeline_stages": 2, "epochs": 2, "save_every_n_epochs": 1}
    run = one_step(
        tmp_path, llama, PAIR_ROWS, plugins=[EXAMPLES / "ipo.py"], rl={"method": "ipo", "ipo_tau": 0.02}, **keys
    )

    def margins_of(model):
        return torch.stack(
            [token_losses(model, [bad]).sum() - token_losses(model, [good]).sum() for good, bad in PAIRS]
        )

    policy = load_model(llama, run.folder / "epoch1")
    margins = margins_of(policy) - margins_of(load_model(llama, adapter)).detach()
    loss = (margins - 25).square().mean()
    assert_same(gradients_in(run, step=2), gradients_of(policy, loss))
    assert run.series("train/loss") == pytest.approx([25**2, loss.item()], rel=1e-5)
    assert run.series("train/accuracy")[1] == (margins > 0).float().mean()


def test_an_objective_on_single_rows_never_sees_a_filler_and_its_key_may_change_on_resume(llama, adapter, tmp_path):
    (tmp_path / "mine.py").write_text(WEIGHTED)
    config = {
        "model": llama,
        "init_adapter": adapter,
        "datasets": [{"dataset_path": write_rows(tmp_path / "rows.jsonl", ROWS)}],
        "plugins": ["mine.py"],
        "rl": {"method": "weighted", "weight": 3},
        "micro_batch_size_per_gpu": len(ROWS),  # So the second replica has only a filler.
    }
    run = train(tmp_path, config, ranks=2)
    assert run.series("train/loss") == pytest.approx([3 * token_losses(load_model(llama, adapter), ROWS).mean().item()])
    assert run.series("train/longest") == [41]
    resumed = train(tmp_path, config, "--resume_from_checkpoint", "--set=epochs=2", "--set=rl.weight=1")
    assert "rl.weight: 3.0 -> 1.0" in resumed.output


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("return Loss(", "return (", "Weighted.loss must return Loss(tensor)"),
        (".sum()", ".sum().detach()", "Weighted.loss has no gradient"),
        ("scores.log_probs", "scores.reference_log_probs", "needs_reference = True"),
        ('"longest"', '"lr"', "has a metric 'lr'"),
    ],
)
def test_a_mistake_in_the_loss_is_named(right, wrong, message, llama, tmp_path):
    (tmp_path / "mine.py").write_text(WEIGHTED.replace(right, wrong))
    datasets = [{"dataset_path": write_rows(tmp_path / "rows.jsonl", ROWS)}]
    config = {"model": llama, "datasets": datasets, "plugins": ["mine.py"], "rl": {"method": "weighted", "weight": 1}}
    run = train(tmp_path, config, check=False)
    assert run.statuses == [2]
    assert message in run.output


def test_an_edit_to_any_file_of_an_architecture_reaches_the_reference(llama, tmp_path):
    (tmp_path / "mine.py").write_text("import its_helper")
    for cap in 2, 30:
        source = (EXAMPLES / "vaultgemma.py").read_text().replace('"vaultgemma"', '"llama"')
        (tmp_path / "its_helper.py").write_text(source.replace("self.text_config.final_logit_softcapping", str(cap)))
        run = one_step(tmp_path, llama, PAIR_ROWS, plugins=["mine.py"], rl={"method": "dpo"})
        assert run.series("train/loss") == pytest.approx([math.log(2)])


def test_a_key_may_be_an_enum_and_an_edited_file_is_imported_again(load):
    rl = {"method": "weighted", "weight": 1}
    load(WEIGHTED, rl=rl)
    edited = "import enum; Mode = enum.StrEnum('Mode', 'a b')" + WEIGHTED.replace(
        ": float", ": float; mode: Mode = 'a'"
    )
    assert load(edited, rl=rl | {"mode": "b"}).objective.mode.name == "b"
    with pytest.raises(UserError, match="must be 'a' or 'b'"):
        load(edited, rl=rl | {"mode": "c"})


def test_a_key_named_temperature_is_the_plugins_own(load):
    source = """
from lorapipe.objectives.dpo import DPO

class Warm(DPO):
    temperature: float = 2
"""
    assert load(source, rl={"method": "warm", "temperature": 3}).objective.temperature == 3


def test_a_subclass_at_any_depth_registers_itself(load):
    source = """
from lorapipe.models.architectures import GemmaForCausalLMPipe
from lorapipe.objectives.dpo import DPO

class Mine(GemmaForCausalLMPipe):
    model_types = ("mine",)

class Gentle(DPO):
    dpo_beta: float = 0.01

class Gentler(Gentle):
    method = "very-gentle"
"""
    assert load(source, rl={"method": "very-gentle"}).objective.dpo_beta == 0.01
    assert load(source, rl={"method": "dpo"}).objective.dpo_beta == 0.1
    assert list(OBJECTIVES) == ["dpo", "grpo", "kto", "orpo", "simpo", "gentle", "very-gentle"]
    assert ARCHITECTURES["mine"].__name__ == "Mine"


def test_a_module_beside_the_config_is_found_by_name(load):
    config = load(WEIGHTED, ["my_objectives"], "my_objectives.py", rl={"method": "weighted", "weight": 2})
    assert (config.plugins, config.objective.weight) == (("my_objectives",), 2)


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        ("", {"plugins": ["mien.py"]}, "'mien.py': no such file .* Did you mean 'mine.py'"),
        ("", {"plugins": ["no_such_module"]}, "No module named 'no_such_module'"),
        ("", {"plugins": ["./config.toml"]}, "a file that ends in .py"),
        ("", {"plugins": "mine.py"}, "Put it in brackets"),
        ("\n1 / 0", {}, r"ZeroDivisionError: division by zero \(.*mine.py, line 2\)"),
        ("def f(:", {}, r"SyntaxError: .*mine.py, line 1"),
        (WEIGHTED.replace("weight: float", "rows: str = 'pairs'"), {}, "Set it without an annotation"),
        (WEIGHTED.replace("weight: float", "rows = 'pair'"), {}, "'pair' is not a valid RowKind"),
        (WEIGHTED.replace("weight: float", "weight: 'Unknown'"), {}, "Unknown"),
        (WEIGHTED.replace("def loss", "def los").replace("model_post_init", "unused"), {}, "has no method loss"),
        ("raise SystemExit(3)", {}, "SystemExit: 3"),
        (WEIGHTED, {"rl": {"method": "weighted"}}, "rl.weight is missing"),
        (WEIGHTED, {"rl": {"method": "weighted", "weight": "heavy"}}, "rl.weight = 'heavy' must be a number"),
        (WEIGHTED, {"rl": {"method": "weighted", "weight": 0}}, "a weight of 0 trains nothing"),
        (WEIGHTED, {"rl": {"method": "weighted", "wieght": 1}}, "Did you mean 'weight'"),
        (WEIGHTED, {"rl": {"method": "weigthed", "weight": 1}}, "Did you mean 'weighted'"),
    ],
)
def test_a_mistake_is_named_and_nothing_else_is(load, source, keys, message):
    with pytest.raises(UserError, match=f"(?s)has a mistake:.*{message}"):
        load(source, **{"rl": {"method": "weighted", "weight": 1}, **keys})
