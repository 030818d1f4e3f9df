"""Attention of each row's newest token to the keys in its cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lorapipe.models.ops.attention.scoring import Scoring


def cached_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    """From [rows, heads, 1, size] to [rows, 1, heads, value size]. `visible` is [rows, tokens so far].

    A windowed layer's cache may have dropped the oldest keys, so all is lined up at the newest.
    """
    rows, heads, _, size = query.shape
    reach = min(key.shape[2], scoring.window or key.shape[2])
    key, value, visible = key[:, :, -reach:], value[:, :, -reach:], visible[:, None, None, -reach:]
    # The queries that share a key head stand in the place of tokens, so that no key is repeated.
    query = query.reshape(rows, key.shape[1], -1, size)
    if scoring.is_plain_softmax:
        output = F.scaled_dot_product_attention(query, key, value, visible, scale=scoring.scale)
    else:
        output = _weights(query, key, visible, scoring).to(value.dtype) @ value
    return output.reshape(rows, 1, heads, -1)


def _weights(query: Tensor, key: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    scores = ((query * scoring.scale) @ key.mT).float()
    if scoring.softcap is not None:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    total = scores.logsumexp(dim=-1, keepdim=True)
    if scoring.sinks is not None:
        total = total.logaddexp(scoring.sinks.float().view(*query.shape[1:3], 1))
    return (scores - total).exp()
