"""Which rows go through the pipeline together, and when. Every rank runs this alike, so that none has to be told."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

from lorapipe.core.layout import Layout
from lorapipe.generation.reply import Draw, Reply
from lorapipe.models.decoding.budget import CacheBudget
from lorapipe.models.decoding.passes import GroupPasses

_SORTED_ROUNDS = {"packed": 1, "padded": 4, "none": 4, "unpadded": 32}
"""Rows are sorted by length within runs that fill the pipelines so many times. Longer runs save padding, but hold the
first replies back longer."""


@dataclass(frozen=True)
class Pass:
    """One trip down the pipeline, which gives each of its replies a token."""

    group: "Group"
    replies: list[Reply]
    places: list[int]
    """Each reply's row of the logits."""
    part: slice | None = None
    """Of the group's prompts, in a prefill."""
    sources: list[int] | None = None
    """Each row's place in the cache, if that has changed."""


class Group:
    """Rows that share a cache. Equal prompts are prefilled once, and branch with their first token."""

    def __init__(self, replies: Sequence[Reply], cache_bytes: float, part_tokens: int | None) -> None:
        self.cache_bytes = cache_bytes
        self.passes: dict[int, GroupPasses] = {}
        """For each of this rank's chunks. They hold the cache, which so ends with the group."""
        self.prompts = list(dict.fromkeys(tuple(reply.tokens) for reply in replies))
        self.places = {reply: self.prompts.index(tuple(reply.tokens)) for reply in replies}
        """The replies that go on, each with its row of the cache."""
        self.parts = deque(_parts(self.prompts, part_tokens))
        self.in_flight = 0
        self._cache_rows = len(self.prompts)

    def next_pass(self) -> Pass:
        self.in_flight += 1
        if self.parts:
            part = self.parts.popleft()
            replies = [reply for reply, place in self.places.items() if part.start <= place < part.stop]
            return Pass(self, replies, [self.places[reply] - part.start for reply in replies], part)
        # As many as can keep their row, since the cache copies those that move.
        rows = list(range(len(self.places)))
        staying = {place: reply for reply, place in self.places.items() if place < len(rows)}
        moving = (reply for reply, place in self.places.items() if staying.get(place) is not reply)
        replies = [staying.get(row) or next(moving) for row in rows]
        sources = [self.places[reply] for reply in replies]
        is_unchanged = sources == rows and len(rows) == self._cache_rows
        self.places, self._cache_rows = dict(zip(replies, rows, strict=True)), len(rows)
        return Pass(self, replies, rows, sources=None if is_unchanged else sources)


class Scheduler:
    """Each replica has up to one group for each chunk of its pipeline, and takes the next rows when one ends."""

    def __init__(
        self, replies: Sequence[Reply], budget: CacheBudget, layout: Layout, restart_length: int | None = None
    ) -> None:
        """A row that gets to `restart_length` is prefilled anew."""
        replicas, chunks = layout.replicas, len(layout.stage_layers)
        self._budget, self._chunks, self._restart_length = budget, chunks, restart_length
        self._row_bytes = cache(partial(budget.largest_row_bytes, layout))
        self._group_rows = min(budget.sampling.batch_size, max(1, -(-len(replies) // (replicas * chunks))))
        stretch = self._group_rows * replicas * chunks * _SORTED_ROUNDS[budget.proof.caching]
        order = sorted(enumerate(replies), key=lambda each: (each[0] // stretch, len(each[1].tokens), each[1].tokens))
        self._waiting = deque(reply for _, reply in order)
        self._groups: list[list[Group]] = [[] for _ in range(replicas)]

    @property
    def is_done(self) -> bool:
        return not self._waiting and not any(self._groups)

    def next_pass(self, replica: int) -> Pass | None:
        """Prompts come first, so that the pipeline is soon full."""
        groups = self._groups[replica]
        if not any(group.parts for group in groups) and len(groups) < self._chunks:
            self._open_group(groups)
        ready = [group for group in groups if group.parts] or [group for group in groups if not group.in_flight]
        return ready[0].next_pass() if ready else None

    def finish(self, replica: int, done: Pass, draws: Sequence[Draw]) -> None:
        group = done.group
        group.in_flight -= 1
        for reply, draw in zip(done.replies, draws, strict=True):
            reply.append(*draw)
            if reply.is_finished or len(reply.tokens) == self._restart_length:
                del group.places[reply]
                self._waiting.extendleft([] if reply.is_finished else [reply])
        if not group.places:
            self._groups[replica].remove(group)

    def _open_group(self, groups: list[Group]) -> None:
        replies: list[Reply] = []
        for reply in self._waiting:
            if replies and not self._fit_together([*replies, reply]):
                break
            replies.append(reply)
        if not replies:
            return
        needed = self._cache_bytes(replies)
        if groups and needed + sum(group.cache_bytes for group in groups) > self._budget.bytes:
            return
        for _ in replies:
            self._waiting.popleft()
        is_packed = self._budget.proof.caching == "packed"
        groups.append(Group(replies, needed, self._budget.prefill_tokens if is_packed else None))

    def _fit_together(self, replies: Sequence[Reply]) -> bool:
        caching, lengths = self._budget.proof.caching, {len(reply.tokens) for reply in replies}
        if len(replies) > self._group_rows or (caching == "unpadded" and len(lengths) > 1):
            return False
        longest = max(reply.prompt.total_tokens for reply in replies) if caching == "none" else max(lengths)
        if caching != "packed" and len(replies) * longest > self._budget.prefill_tokens:
            return False
        return self._cache_bytes(replies) <= self._budget.bytes / self._chunks

    def _cache_bytes(self, replies: Sequence[Reply]) -> float:
        to_come = max(reply.prompt.total_tokens - len(reply.tokens) for reply in replies)
        return len(replies) * self._row_bytes(max(len(reply.tokens) for reply in replies) + to_come)


def _parts(prompts: Sequence[tuple[int, ...]], most_tokens: int | None) -> Iterator[slice]:
    start = tokens = 0
    for index, prompt in enumerate(prompts):
        if most_tokens and tokens and tokens + len(prompt) > most_tokens:
            yield slice(start, index)
            start, tokens = index, 0
        tokens += len(prompt)
    yield slice(start, len(prompts))
