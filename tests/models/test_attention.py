import logging

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

from lorapipe.core.token_batch import collate
from lorapipe.models.ops import attention
from lorapipe.models.ops.attention import Scoring, SpanAttention, checked, choose_attention
from tests.support.families import save_family
from tests.support.in_process import WholeModel, micro_batch_of
from tests.support.oracle import assert_same, gradients_of, load_model, make_rows, save_adapter, token_losses

CPU = torch.device("cpu")


def plain_varlen(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size, enable_gqa):
    """The contract of `varlen_attn`: the causal mask is aligned bottom-right, and the window is (left, right)."""
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32
    assert (max_q, max_k) == (cu_seq_q.diff().max(), cu_seq_k.diff().max())
    assert (cu_seq_q[-1], cu_seq_k[-1]) == (len(query), len(key))
    assert enable_gqa or query.shape[1] == key.shape[1]
    left, right = window_size
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    outputs = []
    for row in range(len(cu_seq_q) - 1):
        q, (k, v) = (
            query[cu_seq_q[row] : cu_seq_q[row + 1]],
            (t[cu_seq_k[row] : cu_seq_k[row + 1]] for t in (key, value)),
        )
        ahead = torch.arange(len(k))[None] - (torch.arange(len(q))[:, None] + len(k) - len(q))
        hidden = ((ahead > right) & (right >= 0)) | ((-ahead > left) & (left >= 0))
        scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(hidden, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
    return torch.cat(outputs)


@pytest.mark.parametrize("keys", [{}, {"share_prefixes": False}, {"sample_packing": False}], ids=str)
def test_the_call_to_flash_attention_through_a_stand_in(keys, tmp_path, monkeypatch):
    model, rows = save_family(tmp_path / "model", "qwen2"), make_rows()
    adapter = save_adapter(model, tmp_path / "adapter")
    calls = []

    def counted(*arguments, **options):
        calls.append(options["window_size"])
        return plain_varlen(*arguments, **options)

    monkeypatch.setattr(attention, "choose_attention", lambda *_: SpanAttention(flash=counted))
    reference = load_model(model, adapter)
    expected = gradients_of(reference, token_losses(reference, rows).mean())
    assert_same(WholeModel(model, init_adapter=adapter, **keys).gradients(rows), expected)
    assert calls == [(6, 0), (-1, 0)] * 2


def test_the_call_to_flash_attention_fits_torchs_own_signature():
    spans = collate(micro_batch_of(make_rows()), torch.device("meta"), share_prefixes=True).spans
    query, key = (torch.empty(int(spans.query_lengths.sum()), heads, 16, device="meta").bfloat16() for heads in (4, 2))
    assert SpanAttention(flash=varlen_attn)(query, key, key, spans, Scoring(0.25, window=5)).shape == query.shape


def test_a_kernel_that_fails_its_check_is_dropped_with_a_notice(caplog):
    def window_one_too_wide(*arguments, window_size, **options):
        return plain_varlen(*arguments, window_size=(window_size[0] + (window_size[0] > 0), 0), **options)

    assert checked(SpanAttention(flash=plain_varlen), CPU, torch.float32, 16).flash is plain_varlen
    with caplog.at_level(logging.WARNING):
        assert checked(SpanAttention(flash=window_one_too_wide), CPU, torch.float32, 16).flash is None
    assert "failed its check" in caplog.text


def test_flash_attention_falls_back_with_a_notice(caplog):
    assert choose_attention("flash_attention_2", CPU, torch.float32, 64).name == "SDPA"
    assert "Using SDPA" in caplog.text


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss", "llama"])
def test_rows_of_several_query_blocks(family, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_BLOCK", 16)
    model, rows = save_family(tmp_path / "model", family), make_rows((61, 40))
    adapter = save_adapter(model, tmp_path / "adapter")
    reference = load_model(model, adapter)
    expected = gradients_of(reference, token_losses(reference, rows).mean())
    assert_same(WholeModel(model, init_adapter=adapter).gradients(rows), expected)


@pytest.mark.parametrize("scoring", [Scoring(1.0), Scoring(1.0, window=700), Scoring(1.0, softcap=5.0)], ids=str)
def test_what_is_kept_for_the_backward_pass_grows_linearly(scoring):
    def kept_bytes(length):
        storages = {}
        spans = collate(micro_batch_of([{"input_ids": [1] * length, "labels": [1] * length}]), CPU).spans
        query = torch.randn(length, 1, 8, requires_grad=True)

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            SpanAttention()(query, query, query, spans, scoring)
        return sum(storages.values())

    assert 0 < kept_bytes(3072) <= 3.1 * kept_bytes(1024)


def test_changing_one_packed_row_leaves_the_others_losses_alone(llama, adapter):
    whole, rows = WholeModel(llama, init_adapter=adapter), make_rows((30, 9, 40))
    before = whole.losses(rows).split([20, 6, 27])
    rows[0]["input_ids"][22] += 1
    after = whole.losses(rows).split([20, 6, 27])
    assert not torch.allclose(before[0], after[0])
    torch.testing.assert_close(torch.cat(after[1:]), torch.cat(before[1:]), rtol=1e-6, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("share_prefixes", [False, True])
def test_flash_attention_on_a_gpu(share_prefixes, llama, adapter):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs an Ampere GPU or later")
    keys = {"init_adapter": adapter, "share_prefixes": share_prefixes, "model_weight_dtype": "bfloat16"}
    whole, rows = WholeModel(llama, "cuda:0", **keys), make_rows()
    assert whole.model.attention.flash is varlen_attn
    reference = load_model(llama, adapter)
    assert_same(whole.gradients(rows), gradients_of(reference, token_losses(reference, rows).mean()), tolerance=0.1)
