"""What DeepSpeed's ZeRO-2 and ZeRO-3 hold on a device beside the weights and the activations."""

from collections.abc import Sequence
from dataclasses import dataclass

from lorapipe.engine.zero.engine import bucket_size
from lorapipe.planner.dry_model import Weights

FLOAT32 = 4


@dataclass(frozen=True)
class ZeroMemory:
    """In bytes."""

    share: float
    """This rank's part of the trained weights, in float32."""
    optimizer: float
    """Both moments of that part, and the copy of it that is stepped."""
    gradients: float
    buffers: float
    """The bucket that gradients collect in, and under ZeRO-3 the layers that are gathered."""
    exchange: float
    """What is copied to gather a layer or to reduce its gradients. The layer's own scratch space is free by then."""
    update: float

    @classmethod
    def of(
        cls, layers: Sequence[Weights], whole: Weights, *, zero_stage: int, replicas: int, itemsize: int, is_gpu: bool
    ) -> "ZeroMemory":
        """`layers` begin with the embedding and end with the head. `itemsize` is that of the trained weights."""
        elements, is_float32 = whole.trained // itemsize, itemsize == FLOAT32
        share, bucket = FLOAT32 * elements / replicas, FLOAT32 * bucket_size(elements)
        # A gradient that is larger than the bucket goes alone.
        message = max(bucket, FLOAT32 * whole.largest_trained // itemsize)
        if zero_stage == 2:
            # A message is copied to be sent, and again to be widened to float32.
            exchange = whole.largest_trained + message * (1 + (not is_float32) * itemsize / FLOAT32)
            # A micro-batch's float32 gradients get a buffer of their own before they are added to the step's.
            return cls(share, 3 * share, share * (1 + is_float32), bucket * itemsize / FLOAT32, exchange, update=0)

        sizes = [layer.frozen + layer.trained for layer in layers]
        # gloo copies what it gathers or reduces once more, and NCCL does not.
        gathering = max(sizes) * (1 + (not is_gpu))
        reducing = max(layer.trained for layer in layers) + message * (1 + (not is_float32))
        gathered = max(sizes) + max(sizes[1:-1])
        optimizer = share * (2 if is_float32 else 3)  # Shards in float32 need no copy for the optimizer to step.
        return cls(share, optimizer, share, bucket + gathered, max(gathering, reducing), max(0, share - gathered))
