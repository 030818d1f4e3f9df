import pytest

from lorapipe.distributed.devices import check_gpus_suffice, choose_rank_count
from lorapipe.distributed.placement import Placement, find_placement
from lorapipe.errors import UserError


def env(text):
    return dict(word.split("=") for word in text.split())


SBATCH = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NTASKS=8 SLURM_JOB_NODELIST=gpu[03-04]"
SRUN = f"{SBATCH} SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=5 SLURM_LOCALID=1"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=3 OMPI_COMM_WORLD_LOCAL_SIZE=4"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("RANK=3 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_SIZE=2 MASTER_ADDR=a MASTER_PORT=9", Placement(3, 4, 0, 2, "a", 9)),
        (f"{SRUN} RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", Placement(1, 2, 1, 2, "127.0.0.1", 29500)),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_SIZE=4", Placement(3, 4, 3, 4, "127.0.0.1", 29500)),
        (f"{SRUN} {OPEN_MPI} OMPI_COMM_WORLD_SIZE=8 MASTER_ADDR=a", Placement(3, 8, 3, 4, "a", 29500)),
        (f"{OPEN_MPI} OMPI_COMM_WORLD_SIZE=8", Placement(3, 8, 3, 4, "", 29500)),
        ("PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2 MASTER_ADDR=a", Placement(2, 4, 0, 2, "a", 29500)),
        (SRUN, Placement(5, 8, 1, 2, "gpu03", 20113)),
        (f"{SRUN} PMI_RANK=5 PMI_SIZE=8 MASTER_ADDR=a MASTER_PORT=9", Placement(5, 8, 1, 2, "a", 9)),
        (f"{SRUN} SLURM_STEP_NODELIST=r[1,4]n[07-09],big", Placement(5, 8, 1, 2, "r1n07", 20113)),
        (f"{SRUN} SLURM_STEP_NODELIST=big,gpu[1,2]", Placement(5, 8, 1, 2, "big", 20113)),
    ],
)
def test_the_innermost_launcher_places_the_rank(variables, expected):
    assert find_placement(env(variables)) == expected


@pytest.mark.parametrize(
    "variables",
    [
        "",
        "MASTER_ADDR=a MASTER_PORT=9 WORLD_SIZE=2",
        SBATCH,
        f"{SBATCH} SLURM_STEP_ID=4294967290",
        f"{SBATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1",
    ],
    ids=["shell", "leftover exports", "sbatch script", "salloc shell", "srun with one task"],
)
def test_a_single_process_has_no_launcher(variables):
    assert find_placement(env(variables)) is None


@pytest.mark.parametrize(
    ("variables", "message"), [("RANK=x WORLD_SIZE=2", "RANK='x'"), ("RANK=2 WORLD_SIZE=2", "rank 2 in a world of 2")]
)
def test_nonsense_variables_are_named(variables, message):
    with pytest.raises(UserError, match=message):
        find_placement(env(variables))


@pytest.mark.parametrize(
    ("stages", "requested", "gpus", "expected"),
    [(3, None, 0, 3), ("auto", None, 0, 1), (2, None, 4, 4), ("auto", None, 4, 4), (2, 6, 0, 6), (2, 2, 4, 2)],
)
def test_one_rank_per_gpu_or_per_stage(stages, requested, gpus, expected):
    assert choose_rank_count(stages, requested, gpus) == expected


def test_ranks_never_share_a_gpu():
    with pytest.raises(UserError, match="pipeline_stages = 4 needs 4 GPUs, and this machine shows 2"):
        choose_rank_count(4, None, 2)
    with pytest.raises(UserError, match="3 ranks on this machine need a GPU each, and it shows 2"):
        choose_rank_count(1, 3, 2)
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES"):
        check_gpus_suffice(2, 1)
