from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode

from lorapipe.core import capabilities
from lorapipe.core.capabilities import GEFORCE, Capabilities
from lorapipe.core.token_batch import collate
from lorapipe.models.checks import output_and_gradients, random_tensors, sample_micro_batch
from lorapipe.models.ops.attention import flex, scoring
from lorapipe.models.ops.attention.kernels import SpanAttention, checked, choose_attention
from lorapipe.models.ops.attention.scoring import Scoring
from tests.support.families import save_family
from tests.support.in_process import WholeModel, micro_batch_of
from tests.support.oracle import assert_same, gradients_of, load_model, make_rows, save_adapter, token_losses

CPU = torch.device("cpu")
aten = torch.ops.aten


class PlainVarlen(TorchDispatchMode):
    """The contract of a GPU's flash kernel. Its backward pass trusts the output and log-sum-exp it is given."""

    def __init__(self, extra_window=0):
        super().__init__()
        self.windows, self._extra_window = [], extra_window

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is aten._flash_attention_forward.default:
            self.windows.append(kwargs["window_size_left"])
            scores, _, value = self._scores(*args[:9], **kwargs)
            output = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)
            return output, scores.logsumexp(-1), *[torch.empty(0)] * 3
        if func is aten._flash_attention_backward.default:
            gradient, query, grouped, _, output, log_sum = args[:6]
            scores, key, value = self._scores(*args[1:4], *args[6:12], **kwargs)
            weights = (scores - log_sum[..., None]).exp()
            along = torch.einsum("qhd,khd->hqk", gradient, value) - (gradient * output).sum(-1).T[..., None]
            slopes = weights * along * kwargs["scale"]
            by_key = (torch.einsum("hqk,qhd->khd", *pair) for pair in ((slopes, query), (weights, gradient)))
            by_group = (each.unflatten(1, (grouped.shape[1], -1)).sum(2) for each in by_key)
            return torch.einsum("hqk,khd->qhd", slopes, key), *by_group
        return func(*args, **(kwargs or {}))

    def _scores(self, query, key, value, cu_q, cu_k, max_q, max_k, dropout, is_causal, *, scale, **window):
        assert cu_q.dtype == cu_k.dtype == torch.int32 and is_causal and not dropout
        assert (max_q, max_k, len(query), len(key)) == (cu_q.diff().max(), cu_k.diff().max(), cu_q[-1], cu_k[-1])
        assert window["window_size_right"] == 0
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
        rows_q, rows_k = (torch.repeat_interleave(bounds.diff()) for bounds in (cu_q, cu_k))
        # The causal mask is aligned with the last key.
        behind = (torch.arange(len(query)) - cu_q[rows_q + 1])[:, None] - (torch.arange(len(key)) - cu_k[rows_k + 1])
        visible = (rows_q[:, None] == rows_k) & (behind >= 0)
        if (left := window["window_size_left"]) >= 0:
            visible &= behind <= left + self._extra_window
        return (torch.einsum("qhd,khd->hqk", query, key) * scale).masked_fill(~visible, -torch.inf), key, value


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss"])
@pytest.mark.parametrize("keys", [{}, {"share_prefixes": False}, {"sample_packing": False}], ids=str)
def test_the_call_to_a_gpus_flash_kernel_through_a_stand_in(keys, family, tmp_path):
    model, rows = save_family(tmp_path / "model", family), make_rows()
    adapter = save_adapter(model, tmp_path / "adapter")
    reference, whole = load_model(model, adapter), WholeModel(model, init_adapter=adapter, **keys)
    whole.model.fast_paths = replace(whole.model.fast_paths, attention=SpanAttention(flash="varlen"))
    with PlainVarlen() as kernel:
        found = whole.gradients(rows)
    assert_same(found, gradients_of(reference, token_losses(reference, rows).mean()))
    assert kernel.windows == [6, -1] * 2


@pytest.mark.parametrize("flash", ["cpu", "varlen"])
@pytest.mark.parametrize("window", [None, 9])
def test_sinks_on_the_flash_kernel_are_exact_and_get_their_own_gradient(flash, window):
    spans = collate(sample_micro_batch((40, 90, 33)), CPU, share_prefixes=True).spans
    inputs = random_tensors([*((int(spans.query_lengths.sum()), n, 16) for n in (4, 2, 2)), (4,)], CPU, torch.float32)

    def run(attention):
        return output_and_gradients(lambda *x: attention(*x[:3], spans, Scoring(0.25, window, sinks=x[3])), inputs)

    with PlainVarlen():
        torch.testing.assert_close(run(SpanAttention(flash=flash)), run(SpanAttention()), atol=2e-5, rtol=1e-5)


def test_the_call_to_flash_attention_fits_torchs_own_signature():
    meta = torch.device("meta")
    spans = collate(micro_batch_of(make_rows()), meta, share_prefixes=True).spans
    inputs = random_tensors([(int(spans.query_lengths.sum()), heads, 16) for heads in (4, 2, 2)], meta, torch.bfloat16)
    found = output_and_gradients(lambda *x: SpanAttention(flash="varlen")(*x, spans, Scoring(0.25, window=5)), inputs)
    assert [each.shape for each in found] == [each.shape for each in (inputs[0], *inputs)]


def test_a_kernel_that_fails_its_check_is_dropped_with_a_notice(caplog):
    fast = SpanAttention(flash="varlen")
    with PlainVarlen():
        assert checked(fast, CPU, torch.float32, 16) == fast
    with PlainVarlen(extra_window=1):
        assert checked(fast, CPU, torch.float32, 16) == SpanAttention()
    assert "failed its check" in caplog.text


def test_flash_attention_falls_back_with_a_notice(caplog):
    assert choose_attention("flash_attention_2", capabilities.CPU, torch.float32, 64, is_capped=False).name == "SDPA"
    assert "Using SDPA" in caplog.text


@pytest.mark.parametrize(
    ("gpu", "dtype", "is_capped", "name"),
    [
        (GEFORCE, torch.bfloat16, False, "variable-length flash attention"),
        (GEFORCE, torch.bfloat16, True, "FlexAttention"),
        (GEFORCE, torch.float32, False, "SDPA"),
        (replace(GEFORCE, has_triton=False), torch.bfloat16, True, "eager attention"),
        (Capabilities(is_gpu=True), torch.float16, False, "SDPA"),
        (Capabilities(is_gpu=True), torch.bfloat16, False, "eager attention"),
    ],
)
def test_each_gpu_gets_a_kernel_that_it_has(gpu, dtype, is_capped, name):
    assert choose_attention("auto", gpu, dtype, 128, is_capped=is_capped).name == name


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("lengths", [(40, 700, 33, 420), (256, 128), (30,)], ids=str)
def test_flex_attentions_blocks_are_those_that_torch_finds(lengths, window):
    spans = collate(sample_micro_batch(lengths), CPU, share_prefixes=True).spans
    mask = flex.block_mask(spans, int(spans.query_lengths.sum()), window)
    expected = create_block_mask(mask.mask_mod, None, None, *mask.seq_lengths, device="cpu")
    rows, columns = expected.kv_indices.shape[2:]
    assert torch.equal(mask.to_dense()[..., :rows, :columns], expected.to_dense())
    assert mask.to_dense().sum() == expected.to_dense().sum()
    assert mask.full_kv_num_blocks[..., : rows - 1].tolist() == expected.full_kv_num_blocks[..., : rows - 1].tolist()


@pytest.mark.parametrize("window", [None, 150])
def test_flex_attention_gives_the_plain_paths_capped_scores(window):
    """Its backward pass runs only on a GPU."""
    spans = collate(sample_micro_batch((40, 400, 33)), CPU, share_prefixes=True).spans
    inputs = random_tensors([(int(spans.query_lengths.sum()), heads, 256) for heads in (4, 2, 2)], CPU, torch.float32)
    capped = Scoring(1 / 16, window, softcap=2.0)
    found = torch.compile(flex._attend, backend="aot_eager", fullgraph=True)(*inputs, spans, capped)
    torch.testing.assert_close(found, SpanAttention()(*inputs, spans, capped))


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss", "llama"])
@pytest.mark.parametrize("requested", ["auto", "sdpa"])
def test_rows_of_several_query_blocks(family, requested, tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "QUERY_BLOCK", 16)
    model, rows = save_family(tmp_path / "model", family), make_rows((61, 40))
    adapter = save_adapter(model, tmp_path / "adapter")
    reference = load_model(model, adapter)
    expected = gradients_of(reference, token_losses(reference, rows).mean())
    assert_same(WholeModel(model, init_adapter=adapter, attn_implementation=requested).gradients(rows), expected)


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
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "gemma2"])
def test_the_fast_kernels_on_a_gpu(family, share_prefixes, tmp_path):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs an Ampere GPU or later")
    model, rows = save_family(tmp_path / "model", family), make_rows()
    adapter = save_adapter(model, tmp_path / "adapter")
    keys = {"init_adapter": adapter, "share_prefixes": share_prefixes, "model_weight_dtype": "bfloat16"}
    whole, reference = WholeModel(model, "cuda:0", **keys), load_model(model, adapter)
    assert whole.model.attention_name == ("FlexAttention" if family == "gemma2" else "variable-length flash attention")
    assert_same(whole.gradients(rows), gradients_of(reference, token_losses(reference, rows).mean()), tolerance=0.1)
