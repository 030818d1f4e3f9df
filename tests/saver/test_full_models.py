"""The export of a full fine-tune is, to stock Transformers, the model that was trained."""

import pytest
import torch

from lorapipe.distributed.ranks import Ranks
from lorapipe.models import ModelExport
from lorapipe.saver.shards import write_model
from tests.support.families import FAMILIES, save_family
from tests.support.in_process import WholeModel
from tests.support.oracle import load_model


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_every_family_with_its_frozen_weights(family, tmp_path):
    base, out = save_family(tmp_path / "base", family), tmp_path / "out"
    trained = WholeModel(base, full_fine_tune=True, layers_to_transform=[1, 2])
    for parameter in trained.parameters.values():
        parameter.add_(1)
    exported = ModelExport(trained.model, lambda: iter(trained.parameters.items()), Ranks())
    out.mkdir()
    exported.write_configs(out)
    write_model(out, exported.export_tensors(), Ranks())

    expected = load_model(base)
    for name in trained.parameters:
        expected.get_parameter(name).add_(1)
    result = load_model(out)
    torch.testing.assert_close(result.state_dict(), expected.state_dict(), rtol=0, atol=0)
    # Phi-3 keeps one of the keys for Transformers 4 as an attribute.
    apart = dict.fromkeys(["_name_or_path", *["partial_rotary_factor"] * (family == "phi3")])
    assert result.config.to_dict() | apart == expected.config.to_dict() | apart
