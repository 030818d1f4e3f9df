"""A run with a broken link ends at its start, and says what to set."""

import socket
from dataclasses import replace
from functools import partial
from itertools import combinations

import pytest
import torch
import torch.distributed as dist

from lorapipe.distributed.links import BEFORE_TRAINING, LinkCheck, check_links, partners
from lorapipe.trainer import model_setup
from tests.distributed.faults import spoil_link_from_2_to_1
from tests.distributed.forked import ForkedRanks
from tests.support.oracle import make_rows
from tests.support.runs import train, write_rows


def spoil_link(how):
    spoil_link_from_2_to_1(how)
    if how == "hangs":
        model_setup.BEFORE_TRAINING = replace(BEFORE_TRAINING, seconds=4)


@pytest.mark.parametrize("how", ["hangs", "delivers wrong values"])
def test_a_bad_link_ends_a_run_before_it_loads(how, llama, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", make_rows())
    config = {"model": llama, "datasets": [{"dataset_path": rows}], "pipeline_stages": 3}
    run = train(tmp_path, config, check=False, prepare=partial(spoil_link, how))
    assert run.statuses == [1, 1, 1]
    assert run.output.count("error: ") == 1
    assert f"error: The link between ranks 1 and 2 {how}" in run.output
    assert "NCCL_P2P_DISABLE=1" in run.output
    assert "Loading" not in run.output


@pytest.mark.parametrize(
    ("check", "pairs"), [(BEFORE_TRAINING, [(0, 1)]), (LinkCheck(30, elements=8), [(0, 1), (0, 2), (1, 2)])]
)
def test_only_the_doctor_tries_pairs_across_machines_and_no_group_is_left(check, pairs, tmp_path):
    def body(context):
        socket.gethostname = lambda: f"node{context.ranks.rank // 2}"
        groups = dist.distributed_c10d._world.pg_map
        before = set(groups)
        assert sorted(check_links(context, torch.device("cpu"), check)) == pairs
        assert set(groups) == before

    run = ForkedRanks(tmp_path, 3, body)
    try:
        assert run.statuses() == [0, 0, 0], run.output
    finally:
        run.kill()


@pytest.mark.parametrize("count", [2, 3, 4, 7])
def test_every_two_ranks_meet_once(count):
    rounds = list(zip(*(partners(rank, count) for rank in range(count)), strict=True))
    assert all(meetings[partner] == rank for meetings in rounds for rank, partner in enumerate(meetings))
    pairs = [(rank, partner) for meetings in rounds for rank, partner in enumerate(meetings) if rank < partner]
    assert sorted(pairs) == list(combinations(range(count), 2))
