"""Chat tokens that the base model never learned are named before training."""

import pytest
import torch

from tests.support.in_process import WholeModel
from tests.support.oracle import load_model
from tests.support.runs import train, write_rows
from tests.support.tiny import byte_tokenizer

SPECIAL = {257: "<|im_start|>", 258: "<|im_end|>"}
IN_THE_HEAD = "rows in the head were never trained, and are frozen: <|im_end|>. The model cannot learn"


@torch.no_grad()
def with_untrained_rows(model, folder, tokens, *, like=None):
    """At zero, or next to the row of an unused token, as weight decay and the softmax leave them."""
    loaded = load_model(model)
    head = loaded.lm_head.weight
    head[tokens] = 0 if like is None else head[like] * (1 + 0.01 * torch.randn(len(tokens), 64))
    loaded.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("like", [None, 263], ids=["zero", "like an unused token"])
def test_a_row_of_the_head(like, llama, tmp_path, caplog):
    WholeModel(with_untrained_rows(llama, tmp_path, [258], like=like), special_tokens=SPECIAL)
    assert IN_THE_HEAD in caplog.text
    assert "embeddings" not in caplog.text


@pytest.mark.parametrize(
    ("keys", "is_named"),
    [
        ({"modules_to_save": ["embed_tokens"]}, True),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"full_fine_tune": True}, False),
    ],
    ids=str,
)
def test_only_a_frozen_head_is_named(keys, is_named, tied_llama, tmp_path, caplog):
    WholeModel(with_untrained_rows(tied_llama, tmp_path, [258], like=263), special_tokens=SPECIAL, **keys)
    assert (IN_THE_HEAD in caplog.text, "never trained" in caplog.text) == (is_named, is_named)


def test_trained_rows_are_not_named(llama, caplog):
    WholeModel(llama, special_tokens=SPECIAL)
    assert "never trained" not in caplog.text


def test_a_run_names_the_tokens_that_it_trains_though_another_rank_has_the_head(llama, tmp_path):
    """The model is never to write `<|im_start|>`, so that row does not matter."""
    model = with_untrained_rows(llama, tmp_path / "base", [257, 258], like=263)
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    data = write_rows(tmp_path / "chat.jsonl", [{"messages": chat}])
    run = train(tmp_path, {"model": model, "datasets": [{"dataset_path": data}], "pipeline_stages": 2})
    assert " ".join(run.output.split()).count(IN_THE_HEAD) == 1
