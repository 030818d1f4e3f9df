"""The check of the cache, and what it measures."""

import pytest
import torch

from lorapipe.models.decoding.budget import CacheBudget
from lorapipe.models.decoding.passes import GroupPasses
from lorapipe.models.wiring.calls import leaves
from tests.support.every_type import save_tiny
from tests.support.in_process import WholeModel


@pytest.mark.parametrize(
    ("model_type", "caching"),
    [("gemma3_text", "packed"), ("deepseek_v3", "packed"), ("qwen3_next", "padded"), ("mamba", "unpadded")],
)
def test_the_predicted_cache_covers_the_real_one_closely(tmp_path, model_type, caching):
    whole = WholeModel(save_tiny(tmp_path, model_type))
    model, rows = whole.model, [[5 + row] * 30 for row in range(3)]
    proof = model.prove_decoding()
    assert proof.caching == caching
    group, most = GroupPasses(model.decoding_path(caching), whole.layers.eval()), 0
    with torch.no_grad():
        group.prefill((), rows, slice(None))
        for _ in range(70):
            rows = [[*row, 9] for row in rows]
            group.step((), rows, None)
            tensors = leaves([vars(layer) for layer in group.cache.layers]).values()
            most = max(
                most, sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())
            )
    budget = CacheBudget(model.config.sampling, proof, model.dtype)
    assert 0.99 * most <= len(rows) * budget.row_bytes(range(len(whole.layers)), 100) <= 1.1 * most


def test_a_model_whose_cache_is_of_its_own_kind_goes_without(tmp_path):
    assert WholeModel(save_tiny(tmp_path, "minimax")).model.prove_decoding().caching == "none"
