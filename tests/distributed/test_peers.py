"""The links between ranks, with threads for ranks."""

import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from lorapipe.distributed.peers import Peers
from lorapipe.distributed.placement import LOOPBACK

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def meet():
    met = []

    def meet(count, before_calling=lambda listeners: None):
        barrier, shared = threading.Barrier(count), [None] * count

        def connect(rank):
            def gather(value):
                shared[rank] = value
                barrier.wait()
                values = list(shared)
                if rank == 0 and isinstance(value, tuple):
                    before_calling(values)
                barrier.wait()
                return values

            ranks = SimpleNamespace(rank=rank, world_size=count, gather=gather, sync_errors=nullcontext)
            return Peers.connect(ranks, LOOPBACK)

        with ThreadPoolExecutor(count) as pool:
            met.extend(pool.map(connect, range(count)))
        return met

    yield meet
    for peers in met:
        peers.close()


def hear(peers, count):
    news = []
    while len(news) < count:
        news += peers.receive(0.1)
    return news


def test_messages_come_whole_and_in_order_and_then_the_end(meet):
    first, second = meet(2)
    messages = [{"text": "a\nb é"}, {"text": "x" * 40_000}, {}]
    for message in messages:
        second.send(message)
    second.close()
    assert hear(first, 4) == [(1, message) for message in [*messages, None]]
    assert not first.connected


def test_a_caller_without_the_secret_is_turned_away(meet):
    with socket.socket() as stranger:

        def call(listeners):
            stranger.connect(listeners[0][:2])
            stranger.sendall(bytes(16) + (1).to_bytes(4))

        first, second = meet(2, call)
        assert stranger.recv(1) == b""
    second.send({"a": 1})
    assert hear(first, 1) == [(1, {"a": 1})]


def test_a_rank_that_freezes_inside_a_message_hides_no_other(meet):
    first, frozen, third = meet(3)
    os.write(frozen._links[0].fileno(), b"\0")
    third.send({"a": 1})
    assert dict(hear(first, 2)) == {1: None, 2: {"a": 1}}


def test_sending_to_a_rank_that_never_reads_returns(meet):
    first, _ = meet(2)
    began = time.monotonic()
    first.send({"text": "x" * 2**25})
    assert time.monotonic() - began < 30


def test_the_kernel_probes_an_idle_link(meet):
    first, _ = meet(2)
    with socket.socket(fileno=os.dup(first._links[1].fileno())) as link:
        assert link.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
