"""Where a launcher has put this process, read from the variables that it sets."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from lorapipe.errors import UserError

LOOPBACK = "127.0.0.1"
_DEFAULT_PORT = 29500
_FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0  # From here on, step ids stand for the batch script and salloc's shell.

# The variables for the rank, the world size, the local rank and the local size.
_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


@dataclass(frozen=True)
class Placement:
    """`Placement()` is a process on its own."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    """The ranks on this machine; a lower bound where the launcher does not say."""
    master_addr: str = LOOPBACK
    master_port: int = _DEFAULT_PORT

    def variables(self) -> dict[str, str]:
        """The same in the names that torch and DeepSpeed read."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
            "MASTER_ADDR": self.master_addr,
            "MASTER_PORT": str(self.master_port),
        }

    def outer_launcher_variables(self) -> dict[str, str]:
        """DeepSpeed reads Open MPI's local rank too, even where `mpirun` only started this rank's launcher."""
        name = "OMPI_COMM_WORLD_LOCAL_RANK"
        return {name: str(self.local_rank)} if name in os.environ else {}


def find_placement(env: Mapping[str, str] = os.environ) -> Placement | None:
    """None when no launcher has started this process."""
    # The innermost launcher comes first: torchrun may run under mpirun, and mpirun under Slurm.
    placement = _from_torch(env) or _from_mpi(env) or _from_slurm(env)
    if placement and placement.rank >= placement.world_size:
        raise UserError(f"The launcher's variables put rank {placement.rank} in a world of {placement.world_size}.")
    return placement


def _from_torch(env: Mapping[str, str]) -> Placement | None:
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return None
    local_size = _number(env, "LOCAL_WORLD_SIZE", "LOCAL_SIZE")
    return _place(env, _number(env, "RANK"), _number(env, "WORLD_SIZE"), _number(env, "LOCAL_RANK"), local_size)


def _from_mpi(env: Mapping[str, str]) -> Placement | None:
    for names in _MPI_VARIABLES:
        rank, world_size, local_rank, local_size = (_number(env, name) for name in names)
        # srun sets PMI_RANK too, but no local rank to go with it.
        if world_size > 1 and (names[2] in env or "SLURM_LOCALID" not in env):
            return _place(env, rank, world_size, local_rank, local_size)
    return None


def _from_slurm(env: Mapping[str, str]) -> Placement | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS as well, though it is one process. Only a step has tasks.
    step = _number(env, "SLURM_STEP_ID", "SLURM_STEPID", default=_FIRST_SPECIAL_SLURM_STEP)
    tasks = _number(env, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    if step >= _FIRST_SPECIAL_SLURM_STEP or tasks <= 1:
        return None
    # Jobs may share a machine, so each gets a port of its own, below the range that the kernel hands out.
    defaults = {"MASTER_PORT": str(20000 + (_number(env, "SLURM_JOB_ID") * 16 + step) % 10000)}
    if hosts := env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST"):
        defaults["MASTER_ADDR"] = _first_host(hosts)
    local_size = tasks if _number(env, "SLURM_STEP_NUM_NODES") == 1 else 0
    return _place({**defaults, **env}, _number(env, "SLURM_PROCID"), tasks, _number(env, "SLURM_LOCALID"), local_size)


def _place(env: Mapping[str, str], rank: int, world_size: int, local_rank: int, local_size: int) -> Placement:
    local_size = max(local_size, local_rank + 1)
    master_addr = env.get("MASTER_ADDR") or (LOOPBACK if local_size == world_size else "")
    return Placement(
        rank, world_size, local_rank, local_size, master_addr, _number(env, "MASTER_PORT", default=_DEFAULT_PORT)
    )


def _first_host(hosts: str) -> str:
    """`gpu[03-05,09],big1` begins with `gpu03`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _number(env: Mapping[str, str], *names: str, default: int = 0) -> int:
    """The value of the first of these variables that is set."""
    for name in names:
        if name in env:
            if not env[name].isdecimal():
                raise UserError(f"{name}='{env[name]}' in the environment: expected a whole number.")
            return int(env[name])
    return default
