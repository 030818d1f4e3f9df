"""The head's pass from logits to log-probabilities, their gradient and their statistics, as one compiled kernel."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lorapipe.models.checks import passes_check, random_tensors, rounding_of, warn_of_dropped_path
from lorapipe.models.compiler import compile_function, mark_dynamic
from lorapipe.models.ops.head import Scores, score, score_in_one_pass

GPU_LOGITS_PER_CHUNK = 2**27
"""No float32 copy of the logits is made, so the chunks can be large enough to keep a GPU's matmuls at full speed."""
_NAME = "the compiled head"
_CHECK_TOKENS = 251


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
            except torch._dynamo.exc.TorchDynamoException as failure:
                warn_of_dropped_path(_NAME, failure)
                self.is_in_use = False
        return score(logits, targets, *settings)

    def _run(self, logits: Tensor, targets: Tensor, settings: tuple[Any, ...]) -> Scores:
        logits, targets = logits.contiguous().detach(), targets.clone()
        mark_dynamic(logits, [0])
        mark_dynamic(targets, [0])
        return self._compiled(logits, targets, *settings)

    def _run_both(self, like: Tensor, settings: tuple[Any, ...]) -> Iterator[tuple[Tensor, Tensor]]:
        (logits,) = random_tensors([(_CHECK_TOKENS, like.shape[1])], like.device, like.dtype)
        logits, targets = 3 * logits, torch.arange(_CHECK_TOKENS, device=like.device) % like.shape[1]
        for found, expected in zip(
            self._run(logits, targets, settings), score(logits, targets, *settings), strict=True
        ):
            if found is not None and expected is not None:
                # The statistics' columns differ too much in size to be compared as one.
                is_statistics = found.shape[1:] == (3,)
                yield from zip(found.mT, expected.mT, strict=True) if is_statistics else [(found, expected)]
