"""A resumed run keeps what an earlier lorapipe chose for it."""

from types import SimpleNamespace

import pytest

from lorapipe.core.capabilities import Capabilities
from lorapipe.distributed.ranks import Ranks
from lorapipe.planner import Device, Hardware
from lorapipe.trainer.model_setup import _as_begun
from tests.support.families import save_family
from tests.support.in_process import make_config

OLD_GPU = Hardware((Device(2**34, Capabilities(is_gpu=True)),))


def resumed(config, **resolved):
    checkpoint = SimpleNamespace(progress=SimpleNamespace(settings={}, resolved=resolved))
    return _as_begun(config, SimpleNamespace(checkpoint=checkpoint), OLD_GPU, Ranks())


@pytest.mark.parametrize(
    ("family", "resolved", "packs"),
    [
        ("qwen3_5_text", {}, False),
        ("qwen3_5_text", {"packs_rows": False}, False),
        ("qwen3_5_text", {"packs_rows": True}, True),
        ("llama", {}, True),
    ],
)
def test_rows_that_were_padded_under_a_token_budget_stay_padded(family, resolved, packs, tmp_path):
    config = make_config(save_family(tmp_path, family), batch_size_tokens=64)
    assert resumed(config, **resolved).sample_packing == packs


@pytest.mark.parametrize(("asked", "expected"), [(None, "bfloat16"), ("float16", "float16")])
def test_bfloat16_stays_on_a_gpu_whose_default_is_now_float16(asked, expected):
    assert resumed(make_config(model_weight_dtype=asked), model_weight_dtype="bfloat16").model_weight_dtype == expected
