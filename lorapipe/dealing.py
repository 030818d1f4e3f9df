"""Which replica takes which of a step's micro-batches, and in what order. This changes only how long ranks wait."""

from collections.abc import Sequence


def deal(sizes: Sequence[float], replicas: int) -> list[list[int]]:
    """For each replica, the indices of its micro-batches as they run. `replicas` must divide their number."""
    largest_first = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    rounds = [largest_first[start : start + replicas] for start in range(0, len(sizes), replicas)]
    # Every other round goes the other way, so that no replica always gets the largest.
    rounds = [indices[::-1] if number % 2 else indices for number, indices in enumerate(rounds)]
    # Sizes rise and then fall. A stage waits for its neighbour's micro-batch, which is then about as large as its own,
    # and the pipeline fills and drains on the smallest.
    rising = rounds[::-1]
    return [list(own) for own in zip(*rising[::2], *rising[1::2][::-1], strict=True)]
