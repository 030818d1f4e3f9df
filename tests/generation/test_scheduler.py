"""The schedule, with no model behind it."""

import random
from collections import deque

import pytest
import torch

from lorapipe.config.schema.sampling import Sampling
from lorapipe.core.layout import Layout
from lorapipe.core.prompt import Prompt
from lorapipe.generation import Reply
from lorapipe.generation.scheduler import Scheduler
from lorapipe.models.decoding.budget import GIB, CacheBudget
from lorapipe.models.decoding.cache import CacheSize
from lorapipe.models.decoding.passes import DecodingProof

STAGES = 4


def schedule(prompts, caching="packed", replicas=1, **sampling):
    """The replies; and for each tick and replica, the passes in its pipeline."""
    replies = [Reply(prompt, None, seed=0, row=row) for row, prompt in enumerate(prompts)]
    proof = DecodingProof(caching, (CacheSize(token_elements=256),) * STAGES)
    layout = Layout((1,) * STAGES, (0,) * STAGES, replicas)
    scheduler = Scheduler(replies, CacheBudget(Sampling(**sampling), proof, torch.float32), layout)
    pipelines, ticks = [deque([None] * STAGES, STAGES) for _ in range(replicas)], []
    while not scheduler.is_done:
        for replica, pipeline in enumerate(pipelines):
            pipeline.appendleft(scheduler.next_pass(replica))
        ticks.append([list(filter(None, pipeline)) for pipeline in pipelines])
        for replica, pipeline in enumerate(pipelines):
            if done := pipeline[-1]:
                scheduler.finish(replica, done, [(0, 0.0)] * len(done.replies))
    return replies, ticks


def random_prompts(count, new_tokens=None):
    draw = random.Random(0)
    rows = (tuple(draw.choices(range(9), k=draw.randint(1, 400))) for _ in range(count))
    return [Prompt(ids, new_tokens or draw.randint(1, 40), frozenset()) for ids in rows]


def test_every_stage_of_every_replica_works_nearly_all_the_time():
    _, ticks = schedule(random_prompts(64, new_tokens=50), replicas=2)
    assert sum(len(passes) for tick in ticks for passes in tick) > 0.95 * len(ticks) * 2 * STAGES


@pytest.mark.parametrize("caching", ["packed", "padded", "unpadded", "none"])
def test_each_row_gets_its_tokens_within_the_limits_and_none_after_it_has_ended(caching):
    replies, ticks = schedule(random_prompts(90), caching, batch_size=6, cache_gib=0.008)
    assert [len(reply.ids) for reply in replies] == [reply.prompt.max_new_tokens for reply in replies]
    assert max(len(work.replies) for (passes,) in ticks for work in passes) in range(2, 7)
    held = max(sum(group.cache_bytes for group in {work.group for work in passes}) for (passes,) in ticks)
    assert 0.004 * GIB < held <= 0.008 * GIB or caching == "unpadded"


def test_equal_prompts_are_prefilled_once():
    _, ticks = schedule(random_prompts(STAGES, new_tokens=3) * 8)
    groups = {work.group for (passes,) in ticks for work in passes}
    assert sum(len(group.prompts) for group in groups) == STAGES
