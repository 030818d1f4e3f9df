import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lorapipe.core.batch import MIN_SHARED_PREFIX, MicroBatch
from lorapipe.core.token_batch import collate
from tests.support.in_process import micro_batch_of

CPU = torch.device("cpu")

# Runs of two tokens give many common beginnings, duplicates, and rows that are wholly another's prefix.
runs = st.tuples(st.integers(1, 2), st.sampled_from([1, MIN_SHARED_PREFIX - 1, MIN_SHARED_PREFIX]))
sequences = st.lists(runs, min_size=1, max_size=4).map(lambda runs: [token for token, n in runs for _ in range(n)])


@settings(derandomize=True, deadline=None)
@given(st.lists(sequences, min_size=1, max_size=6), st.sampled_from(["padded", "packed", "shared"]))
def test_each_trained_token_is_predicted_from_exactly_the_tokens_before_it(all_ids, mode):
    rows = [{"input_ids": ids, "labels": [-100 if t % 3 == 2 else i for t, i in enumerate(ids)]} for ids in all_ids]
    batch = collate(micro_batch_of(rows), CPU, packed=mode != "padded", share_prefixes=mode == "shared")
    ids, spans = batch.input_ids.flatten(), batch.spans

    keys = spans.key_index.split(spans.key_lengths.tolist())
    seen_by = [
        span_keys[: end + 1]
        for span_keys, queries in zip(keys, spans.query_lengths, strict=True)
        for end in range(len(span_keys) - queries, len(span_keys))
    ]
    assert [seen[-1] for seen in seen_by] == list(range(len(ids)))
    assert [
        (ids[seen_by[predictor]].tolist(), batch.position_ids.flatten()[predictor].item(), target)
        for predictor, target in zip(batch.predictors.tolist(), batch.targets.tolist(), strict=True)
    ] == [
        (row["input_ids"][:t], t - 1, label) for row in rows for t, label in enumerate(row["labels"]) if t and label > 0
    ]
    assert batch.multiplicity.sum() == sum(map(len, all_ids))
    if mode == "packed":
        assert len(ids) == sum(map(len, all_ids))


def test_a_prefix_is_laid_down_once_whatever_the_order():
    prefix = list(range(MIN_SHARED_PREFIX))
    rows = [{"input_ids": ids, "labels": ids} for ids in ([*prefix, 1], [99] * 20, [*prefix, 2, 3], prefix)]
    assert collate(micro_batch_of(rows), CPU, share_prefixes=True).input_ids.numel() == MIN_SHARED_PREFIX + 1 + 20 + 2


def test_a_filler_is_one_token_that_counts_for_nothing():
    batch = collate(MicroBatch(), CPU)
    assert (batch.input_ids.numel(), len(batch.targets)) == (1, 0)
    assert not np.any(batch.multiplicity.numpy())
