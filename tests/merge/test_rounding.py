"""Rounding a merge to half precision."""

import pytest
import torch

from lorapipe.errors import UserError
from lorapipe.merge import merge_adapter
from lorapipe.merge.rounding import Rounder
from tests.merge.support import merge
from tests.support.oracle import load_model, save_adapter
from tests.support.stored_formats import tensors_in

HALVES = [torch.bfloat16, torch.float16]


@pytest.fixture(scope="module")
def base(tied_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bfloat16")
    load_model(tied_llama, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def slight(base, tmp_path_factory):
    """Most of its changes are below half a step."""
    return save_adapter(base, tmp_path_factory.mktemp("slight"), lora_alpha=0.02)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("start", [1.0, -1.0, 0.0, 0.3, -2e-7], ids=str)
@pytest.mark.parametrize("direction", [torch.inf, -torch.inf], ids=["up", "down"])
def test_each_neighbour_comes_as_often_as_it_is_near(dtype, start, direction):
    near = torch.tensor(start, dtype=dtype)
    far = torch.nextafter(near, torch.tensor(direction, dtype=dtype))
    rounded = Rounder("stochastic", dtype, "weight")(torch.lerp(near.float(), far.float(), 0.125).expand(40_000))
    assert ((rounded == near) | (rounded == far)).all()
    assert (rounded == far).float().mean() == pytest.approx(0.125, abs=0.007)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_value_of_the_dtype_stays_as_it_is(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    rounded = Rounder("stochastic", dtype, "weight")(values.float())
    torch.testing.assert_close(rounded, values, rtol=0, atol=0, equal_nan=True)


def test_nothing_is_rounded_up_to_infinity():
    assert (Rounder("stochastic", torch.float16, "weight")(torch.full((1000,), 65519.0)) == 65504).all()


def share_kept(base, exact, merged):
    before, after = load_model(base).state_dict(), load_model(merged).state_dict()
    wanted, got = (torch.cat([(each[name] - before[name]).flatten() for name in before]) for each in (exact, after))
    return (got @ wanted / (wanted @ wanted)).item()


def test_the_default_keeps_a_change_that_nearest_drops(base, slight, tmp_path, caplog):
    exact = load_model(base, slight).merge_and_unload().state_dict()
    merge(slight, tmp_path / "default")
    assert "rounding error" not in caplog.text
    merge(slight, tmp_path / "nearest", "--rounding", "nearest")
    assert share_kept(base, exact, tmp_path / "default") == pytest.approx(1, abs=0.05)
    assert share_kept(base, exact, tmp_path / "nearest") < 0.3
    assert {tensor.dtype for tensor in tensors_in(tmp_path / "default").values()} == {torch.bfloat16}
    nearest = tensors_in(tmp_path / "nearest")
    torch.testing.assert_close(nearest, {name: exact[name].bfloat16() for name in nearest}, rtol=0, atol=0)


def test_the_bits_depend_on_the_name_of_a_weight_alone(slight, tmp_path):
    merge_adapter(slight, tmp_path / "first")
    torch.manual_seed(5)
    merge_adapter(slight, tmp_path / "second", max_shard_bytes=50_000, rounding="stochastic")
    torch.testing.assert_close(tensors_in(tmp_path / "first"), tensors_in(tmp_path / "second"), rtol=0, atol=0)
    assert not torch.equal(*(Rounder("stochastic", torch.bfloat16, name)(torch.full((99,), 0.3)) for name in "ab"))


def test_whole_modules_keep_their_change_and_stay_tied(base, tmp_path):
    keys = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True, "lora_alpha": 0}
    adapted = load_model(base, save_adapter(base, tmp_path / "adapter", **keys))
    adapted.get_input_embeddings().weight.data.copy_(load_model(base).lm_head.weight * 1.001)
    adapted.save_pretrained(tmp_path / "adapter")
    merge_adapter(tmp_path / "adapter", tmp_path / "merged")
    assert "lm_head.weight" not in tensors_in(tmp_path / "merged")
    exact = adapted.merge_and_unload().state_dict()
    assert share_kept(base, exact, tmp_path / "merged") == pytest.approx(1, abs=0.1)


def test_an_unknown_rounding_is_refused(slight, tmp_path):
    with pytest.raises(UserError, match="'stochastic' or 'nearest', and is 'up'"):
        merge_adapter(slight, tmp_path / "out", rounding="up")
    with pytest.raises(UserError, match="--rounding"):
        merge(slight, tmp_path / "out", "--rounding", "up")
