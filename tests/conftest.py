import pytest
import torch


def pytest_configure():
    # The ranks need the cores more.
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.support.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def tied_llama(tmp_path_factory):
    from tests.support.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tied_llama"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def adapter(llama, tmp_path_factory):
    """Fits both models."""
    from tests.support.oracle import save_adapter

    return save_adapter(llama, tmp_path_factory.mktemp("adapter"))
