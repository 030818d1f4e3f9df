"""A plain socket between every two ranks, for news that must arrive while NCCL and gloo are blocked."""

import json
import os
import secrets
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING, Any

import psutil

from lorapipe.distributed.placement import LOOPBACK
from lorapipe.errors import LorapipeError

if TYPE_CHECKING:
    from lorapipe.distributed.ranks import Ranks

Message = dict[str, Any]

_CONNECT_SECONDS = 60
_MESSAGE_SECONDS = 2
_SECRET_BYTES = 16

# A machine that loses power closes no socket. With these, the kernel gives up on it after about 20 seconds.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 20_000}


@dataclass(frozen=True)
class Identity:
    host: str
    pid: int
    started: float

    @classmethod
    def own(cls) -> "Identity":
        return cls(socket.gethostname(), os.getpid(), psutil.Process().create_time())

    def local_process(self) -> psutil.Process | None:
        """The process, if it runs here. The start time tells it from another container's with the same id."""
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if self.host == socket.gethostname() and process.create_time() == self.started:
                return process
        return None


class Peers:
    """JSON messages to and from all other ranks. `Peers()` is a rank that has not met any."""

    def __init__(self) -> None:
        self.identities: list[Identity] = []
        self.neighbours: dict[int, psutil.Process] = {}
        """The other ranks on this machine."""
        self._links: dict[int, Connection] = {}
        self._send_lock = threading.Lock()

    @classmethod
    def connect(cls, ranks: "Ranks", master_addr: str) -> "Peers":
        """Collective. Each rank calls those below it, and proves itself with the secret that they gave out."""
        peers = cls()
        peers.identities = ranks.gather(Identity.own())
        for rank, identity in enumerate(peers.identities):
            if rank != ranks.rank and (process := identity.local_process()):
                peers.neighbours[rank] = process
        one_machine = len({identity.host for identity in peers.identities}) == 1
        family, address = (socket.AF_INET, LOOPBACK) if one_machine else _route_to(master_addr)
        if not one_machine and ip_address(address).is_loopback:
            address = ""  # Rank 0's machine knows its own name as a loopback address. The others know better.
        with socket.create_server((address, 0), family=family, backlog=ranks.world_size) as listener:
            listener.settimeout(_CONNECT_SECONDS)
            secret = secrets.token_bytes(_SECRET_BYTES)
            listeners = ranks.gather((address, listener.getsockname()[1], secret))
            with ranks.sync_errors():
                try:
                    for rank, (host, port, their_secret) in enumerate(listeners[: ranks.rank]):
                        link = socket.create_connection((host or master_addr, port), _CONNECT_SECONDS)
                        link.sendall(their_secret + ranks.rank.to_bytes(4))
                        peers._add(rank, link)
                    while len(peers.connected) < ranks.world_size - 1:
                        peers._admit(listener.accept()[0], secret)
                except OSError as error:
                    raise LorapipeError(
                        f"Rank {ranks.rank} on {socket.gethostname()} cannot reach the other ranks: {error}. "
                        "The machines must be able to open any TCP port on each other."
                    ) from error
        return peers

    @property
    def connected(self) -> set[int]:
        return set(self._links)

    def send(self, message: Message) -> None:
        with self._send_lock:
            for link in list(self._links.values()):
                with suppress(OSError):  # `receive` reports the loss.
                    link.send_bytes(json.dumps(message).encode())

    def receive(self, timeout: float) -> list[tuple[int, Message | None]]:
        """What has come from which rank. None is a rank's last word: its socket closed, or a message broke off."""
        news: list[tuple[int, Message | None]] = []
        ready = wait(self._links.values(), timeout)
        for rank, link in list(self._links.items()):
            try:
                while link in ready and link.poll():
                    news.append((rank, json.loads(link.recv_bytes())))
            except (EOFError, OSError):
                self._links.pop(rank).close()
                news.append((rank, None))
        return news

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def _admit(self, link: socket.socket, secret: bytes) -> None:
        link.settimeout(_CONNECT_SECONDS)
        with suppress(OSError):
            greeting = link.recv(_SECRET_BYTES + 4)
            if secrets.compare_digest(greeting[:-4], secret):
                self._add(int.from_bytes(greeting[-4:]), link)
                return
        link.close()

    def _add(self, rank: int, link: socket.socket) -> None:
        # A `Connection` needs a blocking socket, so the kernel limits how long a frozen rank can hold us up.
        link.setblocking(True)
        for option in socket.SO_SNDTIMEO, socket.SO_RCVTIMEO:
            link.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _MESSAGE_SECONDS, 0))
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._links[rank] = Connection(link.detach())


def _route_to(host: str) -> tuple[socket.AddressFamily, str]:
    """This machine's address on the network that leads to `host`. Connecting a datagram socket sends nothing."""
    family, _, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return family, probe.getsockname()[0]
