"""Finding the data's special tokens whose rows in the embedding or the head were never trained.

Base models often reserve their chat tokens. Such rows stay at zero, or all get the same updates and end up alike. While
they are frozen, no adapter can tell those tokens apart, and so the model cannot learn to stop.
"""

import logging
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from lorapipe.models.skeleton import Skeleton

logger = logging.getLogger(__name__)

NEGLIGIBLE = 0.05
"""A distance, as a share of a typical row's norm. In SmolLM2 the chat tokens are 0.02 from an unused token before
instruction tuning and 0.12 after it, and ordinary tokens are over 0.3 from any other."""
ROWS_AT_ONCE = 2048
MAX_TOKENS = 128
"""Each is compared with the whole table, and data with a codebook for speech has thousands."""


def warn_of_untrained_tokens(
    skeleton: Skeleton, embedding: Tensor | None, head: Tensor | None, names: Mapping[int, str], labels: Collection[int]
) -> None:
    """A table is None if it trains. Only the tokens among the `labels` need their rows of the head."""
    found = {
        "embeddings": _untrained(embedding, list(names)),
        "rows in the head": _untrained(head, [token for token in names if token in labels]),
    }
    faults = [
        f"tokens whose {rows} were never trained, and are frozen: {', '.join(names[token] for token in tokens)}."
        for rows, tokens in found.items()
        if tokens
    ]
    if faults:
        logger.warning(
            "The data holds %s%s Start from the instruct model, or set modules_to_save = %s.",
            " It also holds ".join(faults),
            " The model cannot learn to write those, nor to stop at one." if found["rows in the head"] else "",
            skeleton.token_modules,
        )


@torch.no_grad()
def _untrained(table: Tensor | None, tokens: list[int]) -> list[int]:
    """Those whose row is next to zero, or next to another token's."""
    if table is None or not (tokens := [token for token in tokens if token < len(table)][:MAX_TOKENS]):
        return []
    limit = NEGLIGIBLE * table[:: max(1, len(table) // 4096)].float().norm(dim=1).median()
    rows = table[tokens].float()
    # Each row is next to itself, too.
    neighbours = sum((torch.cdist(rows, block.float()) <= limit).sum(dim=1) for block in table.split(ROWS_AT_ONCE))
    is_untrained = (rows.norm(dim=1) <= limit) | (neighbours > 1)
    return [token for token, flag in zip(tokens, is_untrained.tolist(), strict=True) if flag]
