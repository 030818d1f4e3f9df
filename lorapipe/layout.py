"""How a model is laid over the ranks."""

from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class Layout:
    stage_layers: tuple[int, ...]
    """Decoder layers on each stage. The first also has the embedding, and the last the head."""
    recomputed_layers: tuple[int, ...]
    """How many of each stage's decoder layers, from its first, are recomputed in the backward pass."""
    replicas: int

    @property
    def stages(self) -> int:
        return len(self.stage_layers)

    @property
    def bounds(self) -> list[int]:
        """Where each stage begins among all pipeline layers, and where the last one ends."""
        *ends, last_end = accumulate(self.stage_layers)
        return [0, *(end + 1 for end in ends), last_end + 2]

    def recomputes(self, pipeline_layer: int) -> bool:
        starts = accumulate(self.stage_layers, initial=1)
        return any(
            0 <= pipeline_layer - start < count for start, count in zip(starts, self.recomputed_layers, strict=False)
        )
