"""The launcher behind `lorapipe train`: it starts one machine's ranks and outlives them."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Sequence

from lorapipe.launch.placement import LOOPBACK, Placement


def supervise(command: Sequence[str], count: int) -> int:
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind((LOOPBACK, 0))
        port = reserved.getsockname()[1]
        ranks = [
            subprocess.Popen(command, env=os.environ | Placement(rank, count, rank, count, LOOPBACK, port).variables())
            for rank in range(count)
        ]
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: [rank.terminate() for rank in ranks])
        try:
            while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
                time.sleep(0.05)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
    return 2 if 2 in statuses else int(any(statuses))
