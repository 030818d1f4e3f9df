"""The head's pass from logits to log-probabilities, their gradient and their statistics, as one compiled kernel."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lorapipe.models.checks import passes_check, random_tensors, rounding_of, warn_of_dropped_path
from lorapipe.models.compiler import CompilationError, compile_function, mark_dynamic
from lorapipe.models.ops.head import Scores, chunk_tokens, score, score_in_one_pass

GPU_LOGITS_PER_CHUNK = 2**27
"""No float32 copy of the logits is made, so the chunks can be large enough to keep a GPU's matmuls at full speed."""
_NAME = "the compiled head"
_CHECK_TOKENS, _COMPARED_TOKENS = 347, 16
"""The kernel is compiled for `_CHECK_TOKENS`. For fewer tokens than twice a GPU's multiprocessors, the compiler would
split it in two."""


class CompiledScorer:
    """Each variant is checked before its first use, which also compiles it for the same size in every run."""

    def __init__(self, backend: Any = "inductor", *, is_checked: bool = True) -> None:
        self._compiled = compile_function(score_in_one_pass, backend)
        self._is_checked, self._checked, self.is_in_use = is_checked, set[tuple[Any, ...]](), True

    def __call__(self, logits: Tensor, targets: Tensor, *settings: Any) -> Scores:
        if self.is_in_use and self._is_checked and settings not in self._checked:
            self._checked.add(settings)
            self.is_in_use = passes_check(_NAME, lambda: self._run_both(logits, settings), rounding_of(logits.dtype))
        # torch would compile a size of 0 or 1 apart.
        if self.is_in_use and len(targets) > 1:
            try:
                return self._run(logits, targets, settings)
            except CompilationError as failure:
                warn_of_dropped_path(_NAME, failure)
                self.is_in_use = False
        # The plain path copies its logits to float32, for which a chunk of this size leaves no room.
        size = chunk_tokens(logits.shape[1], None)
        pieces = [score(*piece, *settings) for piece in zip(logits.split(size), targets.split(size), strict=True)]
        joined: list[Any] = [None if parts[0] is None else torch.cat(parts) for parts in zip(*pieces, strict=True)]
        return Scores(*joined)

    def _run(self, logits: Tensor, targets: Tensor, settings: tuple[Any, ...]) -> Scores:
        logits, targets = logits.contiguous().detach(), targets.clone()
        mark_dynamic(logits, [0])
        mark_dynamic(targets, [0])
        return self._compiled(logits, targets, *settings)

    def _run_both(self, like: Tensor, settings: tuple[Any, ...]) -> Iterator[tuple[Tensor, Tensor]]:
        (logits,) = random_tensors([(_CHECK_TOKENS, like.shape[1])], like.device, like.dtype)
        logits, targets = logits.mul_(3), torch.arange(_CHECK_TOKENS, device=like.device) % like.shape[1]
        # This may be the step's fullest moment, so the plain path takes only the last few tokens.
        plain = score(logits[-_COMPARED_TOKENS:], targets[-_COMPARED_TOKENS:], *settings)
        for whole, expected in zip(self._run(logits, targets, settings), plain, strict=True):
            if whole is not None and expected is not None:
                found = whole[-_COMPARED_TOKENS:]
                # The statistics' columns differ too much in size to be compared as one.
                yield from (
                    zip(found.mT, expected.mT, strict=True) if expected is plain.statistics else [(found, expected)]
                )
