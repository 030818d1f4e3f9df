import pytest

from tests.dataloader.support import Workspace


@pytest.fixture
def space(tmp_path, llama):
    return Workspace(tmp_path, llama)
