"""An override of a name that DeepSpeed has dropped would never be called, and nothing else would say so."""

import ast
import inspect
from pathlib import Path

import deepspeed
import pytest

from lorapipe.engine import deepspeed_subclasses
from lorapipe.engine.deepspeed_subclasses import StageEngine, StageModule, VEngine


def private(names):
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


@pytest.mark.parametrize("ours", [StageModule, StageEngine, VEngine])
def test_each_private_method_overrides_one_with_the_same_arguments(ours):
    theirs = ours.__bases__[0]
    for name in private(name for name, value in vars(ours).items() if inspect.isfunction(value)):
        own, stock = (list(inspect.signature(getattr(kind, name)).parameters) for kind in (ours, theirs))
        assert own == stock[: len(own)], name


@pytest.mark.parametrize("engine", [StageEngine, VEngine])
def test_the_schedule_reaches_each_override(engine):
    assert engine._INSTRUCTION_MAP.keys() == engine.__bases__[0]._INSTRUCTION_MAP.keys()
    for handler in engine._INSTRUCTION_MAP.values():
        assert handler is getattr(engine, handler.__name__)


def test_each_private_attribute_that_we_read_still_exists():
    tree = ast.parse(inspect.getsource(deepspeed_subclasses))
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    ours = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    source = "".join(path.read_text() for path in (Path(deepspeed.__file__).parent / "runtime").rglob("*.py"))
    borrowed = private(node.attr for node in attributes) - ours
    assert "_local_start" in borrowed
    assert not [name for name in borrowed if name not in source]
