"""Whole runs through the real command line, on ranks forked from a server that has imported everything once."""

import json
import multiprocessing
import os
import socket
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file

TIME_LIMIT = 240

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.support.preload"])


def to_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {to_toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(to_toml, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value)


def write_config(path, config):
    """Keys whose value is None are left out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{key} = {to_toml(value)}\n" for key, value in config.items() if value is not None))
    return path


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@dataclass
class Run:
    output_dir: Path
    statuses: list[int]
    outputs: list[str]
    """What each rank printed."""
    variant: str = ""

    @property
    def output(self):
        return "".join(self.outputs)

    @property
    def folder(self):
        return max(path for path in self.output_dir.iterdir() if path.is_dir() and path.name.endswith(self.variant))

    @property
    def variants(self):
        """Of a sweep, by name."""
        names = sorted({path.name.split("_", 2)[2] for path in self.output_dir.iterdir()})
        return {name: replace(self, variant=f"_{name}") for name in names}

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def series(self, tag):
        return [line[tag] for line in self.metrics if tag in line]

    def tensors(self, export="final"):
        files = sorted((self.folder / export).glob("*.safetensors"))
        return {name: tensor for file in files for name, tensor in load_file(file).items()}


def on_a_shared_gpu(rank):
    """NCCL refuses two ranks on one GPU of one machine, so each passes for a machine of its own."""
    return {
        "LOCAL_RANK": 0,
        "LOCAL_WORLD_SIZE": 1,
        "NCCL_HOSTID": f"rank{rank}",
        "NCCL_P2P_DISABLE": 1,
        "NCCL_SHM_DISABLE": 1,
        "NCCL_IB_DISABLE": 1,
        "NCCL_SOCKET_IFNAME": "lo",
    }


class Ranks:
    """`target(*arguments)` running on some ranks, each printing to a file in `folder`."""

    def __init__(self, folder, count, target, *arguments, gpu=False):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.logs = [folder / f"rank{rank}.log" for rank in range(count)]
        self.processes = []
        for rank, log in enumerate(self.logs):
            variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "XDG_CACHE_HOME": folder / "cache"}
            if gpu and torch.cuda.device_count() < count:
                variables |= on_a_shared_gpu(rank)
            # The server has imported DeepSpeed for the CPU, so ranks that are to use a GPU start afresh.
            context = multiprocessing.get_context("spawn") if gpu else _context
            process = context.Process(target=_rank_main, args=(variables, log, gpu, target, arguments))
            process.start()
            self.processes.append(process)

    def wait(self):
        """Each rank's exit status and output."""
        deadline = time.monotonic() + TIME_LIMIT
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        late = [process for process in self.processes if process.is_alive()]
        for process in late:
            process.kill()
        outputs = [log.read_text() if log.exists() else "" for log in self.logs]
        assert not late, "The run did not end in time:\n" + "".join(outputs)
        return [process.exitcode for process in self.processes], outputs


def _rank_main(variables, log, gpu, target, arguments):
    os.environ.update({name: str(value) for name, value in variables.items()}, OMP_NUM_THREADS="1")
    if gpu:
        os.environ.pop("DS_ACCELERATOR", None)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(target(*arguments))


def _command(argv, prepare):
    from lorapipe.cli import main

    if prepare:
        prepare()
    return main(argv)


def start_training(folder, config, *flags, ranks=None, prepare=None, gpu=False):
    """`prepare`, a module-level function or a partial of one, runs first on each rank: the place to put a fault in."""
    folder.mkdir(parents=True, exist_ok=True)
    path = write_config(folder / "config.toml", {"output_dir": folder / "runs", **config})
    argv = ["train", "--config", str(path), *map(str, flags)]
    return Ranks(folder, ranks or config.get("pipeline_stages", 1), _command, argv, prepare, gpu=gpu)


def train(folder, config, *flags, check=True, **options):
    """Train to the end, by default on one rank a stage, with `folder/runs` as `output_dir`."""
    statuses, outputs = start_training(folder, config, *flags, **options).wait()
    run = Run(Path(config.get("output_dir", folder / "runs")), statuses, outputs)
    assert not (check and any(statuses)), f"Exit statuses {statuses}:\n{run.output}"
    return run
