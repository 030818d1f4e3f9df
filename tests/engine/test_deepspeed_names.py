"""An override of a name that DeepSpeed has dropped would never be called, and nothing else would say so.

What our subclasses use is compared with DeepSpeed's own modules and engines, once those have trained for a step.
"""

import ast
import inspect
import itertools
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.pipe.dualpipev import DualPipeVEngine, DualPipeVModule
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from lorapipe.distributed.context import join_run
from lorapipe.engine.deepspeed_subclasses import StageEngine, StageModule, VEngine, VModule, link_optimizer_state
from tests.support.runs import Ranks

STOCK = {StageModule: PipelineModule, StageEngine: PipelineEngine, VModule: DualPipeVModule, VEngine: DualPipeVEngine}
MODULE_OF = {StageEngine: StageModule, VEngine: VModule}
SET_FOR_DEEPSPEED = {StageModule: {"parts"}, StageEngine: {"grad_layer", "loss"}}

each_subclass = pytest.mark.parametrize("ours", STOCK)


def train_stock_engines(folder):
    found = {}
    with join_run(60) as context:
        for module_class, engine_class in (PipelineModule, PipelineEngine), (DualPipeVModule, DualPipeVEngine):
            called = set()
            sys.setprofile(lambda frame, *_, called=called: called.add(frame.f_code.co_qualname))
            layers = [torch.nn.Linear(2, 2) for _ in range(4)]
            module = module_class(layers, num_stages=2, loss_fn=torch.nn.MSELoss(), partition_method="uniform")
            settings = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 4}
            engine = engine_class(
                args=None,
                model=module,
                optimizer=torch.optim.AdamW(module.parameters()),
                mpu=module.mpu(),
                config=settings,
                config_class=DeepSpeedConfig(settings, module.mpu()),
            )
            engine.train_batch(itertools.repeat((torch.ones(1, 2), torch.ones(1, 2))))
            sys.setprofile(None)
            for instance in module, engine:
                found[type(instance).__name__] = {"attributes": dir(instance), "called": list(called)}
        found = context.ranks.gather(found)
        if context.ranks.is_main:
            (folder / "found.json").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """For each subclass, the attributes of DeepSpeed's own instance on all ranks, and the functions that ran on any."""
    folder = tmp_path_factory.mktemp("stock")
    statuses, outputs = Ranks(folder, 2, train_stock_engines, folder).wait()
    assert statuses == [0, 0], "".join(outputs)
    ranks = json.loads((folder / "found.json").read_text())
    return {
        ours: SimpleNamespace(
            attributes=set.intersection(*(set(rank[theirs.__name__]["attributes"]) for rank in ranks)),
            called=set.union(*(set(rank[theirs.__name__]["called"]) for rank in ranks)),
        )
        for ours, theirs in STOCK.items()
    }


def nodes(code, kind):
    return [node for node in ast.walk(ast.parse(inspect.getsource(code))) if isinstance(node, kind)]


def attributes(code, owner, use):
    found = nodes(code, ast.Attribute)
    return {node.attr for node in found if ast.unparse(node.value) == owner and isinstance(node.ctx, use)}


def own_names(ours):
    """What our classes define or set for themselves."""
    return {
        name
        for kind in STOCK.keys() & ours.__mro__
        for name in vars(kind).keys() | attributes(kind, "self", ast.Store) - SET_FOR_DEEPSPEED.get(kind, set())
    }


def private_methods(ours):
    methods = (name for name, value in vars(ours).items() if inspect.isfunction(value))
    return [name for name in methods if name.startswith("_") and not name.startswith("__")]


@each_subclass
def test_each_private_method_overrides_one_that_deepspeed_calls_with_the_same_arguments(ours, stock):
    for name in private_methods(ours):
        theirs = getattr(STOCK[ours], name)
        assert theirs.__qualname__ in stock[ours].called
        own = list(inspect.signature(getattr(ours, name)).parameters)
        assert own == list(inspect.signature(theirs).parameters)[: len(own)], name
        inspect.signature(theirs).bind(*own)


@pytest.mark.parametrize("engine", MODULE_OF)
def test_the_schedule_reaches_each_override(engine):
    expected = {step: getattr(engine, handler.__name__) for step, handler in STOCK[engine]._INSTRUCTION_MAP.items()}
    assert expected == engine._INSTRUCTION_MAP


@each_subclass
def test_each_attribute_that_we_read_exists(ours, stock):
    assert attributes(ours, "self", ast.Load) - own_names(ours) <= stock[ours].attributes
    assert attributes(ours, "super()", ast.Load) <= set(dir(STOCK[ours]))
    if module := MODULE_OF.get(ours):
        used = attributes(ours, "self.module", ast.Load) | attributes(ours, "module", ast.Load)
        assert used - own_names(module) <= stock[module].attributes


@each_subclass
def test_we_set_those_of_deepspeeds_attributes_that_we_mean_to_and_no_others(ours, stock):
    assert attributes(ours, "self", ast.Store) & stock[ours].attributes == SET_FOR_DEEPSPEED.get(ours, set())


@each_subclass
def test_each_call_into_deepspeed_fits_its_signature(ours):
    for call in nodes(ours, ast.Call):
        owner, _, name = ast.unparse(call.func).rpartition(".")
        is_inherited = owner == "super()" or (owner == "self" and name not in own_names(ours))
        if is_inherited and inspect.isfunction(method := getattr(STOCK[ours], name, None)):
            is_unpacked = any(isinstance(argument, ast.Starred) for argument in call.args)
            bind = inspect.signature(method).bind_partial if is_unpacked else inspect.signature(method).bind
            bind("self", *call.args, **{keyword.arg: None for keyword in call.keywords})


def test_zeros_optimizer_has_the_method_that_links_its_state():
    (name,) = attributes(link_optimizer_state, "zero_optimizer", ast.Load)
    inspect.signature(getattr(DeepSpeedZeroOptimizer, name)).bind("self")
