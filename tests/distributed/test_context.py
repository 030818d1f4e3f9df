"""How ranks meet, hear signals, and end together: real processes and real gloo, without a model."""

import ctypes
import logging
import os
import signal
import socket
import time
from datetime import timedelta
from pathlib import Path

import deepspeed.comm
import psutil
import pytest
import torch
import torch.distributed as dist

from lorapipe.distributed import context as member_module
from lorapipe.distributed import watchdog
from lorapipe.distributed.processes import is_alive
from lorapipe.errors import UserError
from tests.distributed.forked import ForkedRanks, ready, sleep_forever, torch_variables
from tests.distributed.waiting import wait_for


@pytest.fixture
def start(tmp_path):
    runs = []

    def start(count, body, **options):
        runs.append(ForkedRanks(tmp_path, count, body, **options))
        return runs[-1]

    yield start
    for run in runs:
        run.kill()


def the_error(run):
    assert run.output.count("error: ") == 1, run.output
    return run.output.partition("error: ")[2]


def name_stages(context):
    """In reverse, so that a message cannot pass by giving the rank as the stage."""
    context.name_stage(context.ranks.world_size - 1 - context.ranks.rank)
    context.ranks.gather(None)


def wait_on(rank):
    dist.recv(torch.zeros(1), src=rank)


def train_until_stopped(context):
    with context.watching():
        context.ranks.gather(None)
        ready()
        while not any(context.ranks.gather(context.stop_requested())):
            context.progress()
            time.sleep(0.02)
        print("saved")


def hang_in_training(context):
    with context.watching():
        context.ranks.gather(None)
        ready()
        wait_on(1 - context.ranks.rank)


def mpi_variables(rank, count, port):
    values = {"RANK": rank, "SIZE": count, "LOCAL_RANK": rank, "LOCAL_SIZE": count}
    return {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()} | {"MASTER_PORT": str(port)}


def slurm_variables(rank, count, port):
    values = {"PROCID": rank, "LOCALID": rank, "STEP_NUM_TASKS": count, "STEP_ID": 0, "STEP_NODELIST": "localhost"}
    return {f"SLURM_{name}": str(value) for name, value in values.items()} | {"MASTER_PORT": str(port)}


@pytest.mark.parametrize(
    ("count", "variables"), [(1, lambda *_: {}), (3, torch_variables), (2, mpi_variables), (2, slurm_variables)]
)
def test_ranks_meet_and_only_rank_0_is_heard(start, count, variables):
    def body(context):
        total = torch.ones(1)
        deepspeed.comm.all_reduce(total)
        local_ranks = context.ranks.gather(int(os.environ["LOCAL_RANK"]))
        logging.getLogger("lorapipe.anything").warning("%d ranks: %s", total.item(), local_ranks)
        logging.getLogger("DeepSpeed").warning("chatter")

    run = start(count, body, variables=variables)
    assert run.statuses() == [0] * count
    assert run.output == f"warning: {count} ranks: {list(range(count))}\n"


@pytest.mark.parametrize(("setting", "expected"), [(None, 4), ("7", 7)])
def test_local_ranks_share_the_cores_unless_told(start, setting, expected):
    def eight_cores(rank):
        os.environ.pop("OMP_NUM_THREADS", None)
        os.environ.update({"OMP_NUM_THREADS": setting} if setting else {})
        torch.set_num_threads(7)
        os.sched_getaffinity = lambda _: set(range(16))
        psutil.cpu_count = lambda logical: 8

    run = start(2, lambda context: print(torch.get_num_threads()), before=eight_cores)
    assert run.statuses() == [0, 0]
    assert run.output.split() == [str(expected)] * 2


def test_groups_made_before_training_outwait_their_own_timeout(start):
    def body(context):
        group = dist.new_group(timeout=timedelta(seconds=30))
        with context.watching():
            print(group._get_backend(torch.device("cpu")).options._timeout.days)

    run = start(2, body)
    assert run.statuses() == [0, 0]
    assert run.output.split() == ["7", "7"]


def test_no_gloo_thread_outlives_a_run_whose_member_is_still_held(start):
    """If one frees its last message while the interpreter shuts down, a finished run ends in an abort."""

    def count_gloo_threads(context):
        print(sum("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm")))

    run = start(2, count_gloo_threads, after=count_gloo_threads)
    assert run.statuses() == [0, 0]
    assert [int(count) > 0 for count in run.output.split()] == [True, False] * 2


def test_a_rank_that_never_comes_is_not_awaited_forever(start):
    def impatient(rank):
        member_module.SETUP_PATIENCE_SECONDS = 0.5

    run = start(2, print, only=[0], timeout_seconds=0.1, before=impatient)
    assert run.statuses() == [1]
    assert "Still waiting" in run.output
    assert "for all 2 ranks to meet at 127.0.0.1" in the_error(run)


def test_a_port_in_use_is_named(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        run = start(2, print, only=[0], variables=lambda rank, count, _: torch_variables(rank, count, port))
        assert run.statuses() == [1]
    assert f"127.0.0.1:{port} (MASTER_ADDR and MASTER_PORT). Another program has the port" in the_error(run)
    assert "Traceback" not in run.output


class TestFailures:
    @pytest.mark.parametrize("culprit", [0, 2])
    def test_the_first_exception_is_the_only_one_shown(self, start, culprit):
        def body(context):
            name_stages(context)
            if context.ranks.rank == culprit:
                raise ZeroDivisionError("the real cause")
            wait_on(culprit)

        run = start(3, body)
        assert run.statuses() == [1, 1, 1]
        assert the_error(run).startswith(f"Stage {2 - culprit} (rank {culprit}) failed.")
        assert run.output.count("Traceback") == 1
        assert run.output.endswith("ZeroDivisionError: the real cause\n")

    def test_an_error_is_reported_though_cleaning_up_after_it_blocks(self, start):
        def body(context):
            member_module.CLEAN_UP_SECONDS = 0.1
            try:
                with context.watching():
                    wait_on(1) if context.ranks.is_main else 1 / 0
            finally:
                sleep_forever()

        run = start(2, body)
        assert run.statuses() == [1, 1]
        assert "ZeroDivisionError" in the_error(run)

    @pytest.mark.parametrize("culprits", [{1}, {0, 1, 2}])
    def test_a_mistake_is_one_line_whichever_ranks_see_it(self, start, culprits):
        def body(context):
            if context.ranks.rank in culprits:
                raise UserError("No such file.")
            context.ranks.gather(None)

        run = start(3, body)
        assert run.statuses() == [2, 2, 2]
        assert run.output == "error: No such file.\n"

    @pytest.mark.parametrize("culprit", [0, 2])
    @pytest.mark.parametrize("connection_resets", [True, False], ids=["like gloo", "like NCCL"])
    def test_a_killed_rank_is_named_and_ends_the_others(self, start, culprit, connection_resets):
        def body(context):
            name_stages(context)
            with context.watching():
                ready()
                if context.ranks.rank == culprit:
                    sleep_forever()
                # Two survivors that wait on each other stay blocked, as NCCL would on the dead rank.
                wait_on(culprit if connection_resets else 3 - culprit - context.ranks.rank)

        run = start(3, body)
        run.wait_until_ready()
        os.kill(run.pids[culprit], signal.SIGKILL)
        assert run.statuses() == [-signal.SIGKILL if rank == culprit else 1 for rank in range(3)]
        assert the_error(run).startswith(f"Stage {2 - culprit} (rank {culprit}) has died")
        assert "Traceback" not in run.output

    def test_on_several_machines_the_dead_ranks_machine_is_named(self, start):
        def rename_machine(rank):
            socket.gethostname = lambda: f"node{rank}"

        def body(context):
            name_stages(context)
            wait_on(1) if context.ranks.is_main else os.kill(os.getpid(), signal.SIGKILL)

        run = start(2, body, before=rename_machine)
        assert run.statuses() == [1, -signal.SIGKILL]
        assert the_error(run).startswith("Stage 0 (rank 1 on node1) has died")

    def test_a_forked_worker_neither_hides_nor_survives_its_ranks_death(self, start):
        def body(context):
            if context.ranks.is_main or os.fork() == 0:
                ready()
            sleep_forever()

        run = start(2, body)
        run.wait_until_ready()
        (worker,) = psutil.Process(run.pids[1]).children()
        os.kill(run.pids[1], signal.SIGKILL)
        assert run.statuses()[0] == 1
        assert the_error(run).startswith("Rank 1 has died")
        wait_for(lambda: not is_alive(worker))


class TestStalls:
    @pytest.mark.parametrize(("count", "culprit"), [(1, 0), (3, 1)])
    def test_the_stuck_stage_is_named_with_its_stack_and_not_those_waiting(self, start, count, culprit):
        def body(context):
            name_stages(context)
            with context.watching():
                sleep_forever() if context.ranks.rank == culprit else wait_on(culprit)

        run = start(count, body, timeout_seconds=1.5)
        assert run.statuses() == [1] * count
        error = the_error(run)
        assert f"Stage {count - 1 - culprit} (rank {culprit}) is stuck at:" in error
        assert error.count("Stage ") == 1
        assert "in sleep_forever" in error

    @pytest.mark.parametrize(("culprit", "how"), [(0, "stopped"), (1, "frozen")])
    def test_a_rank_that_cannot_answer_is_named_and_ended(self, start, culprit, how):
        def seize_up():
            if how == "stopped":
                os.kill(os.getpid(), signal.SIGSTOP)
                sleep_forever()
            lock = ctypes.create_string_buffer(256)
            for _ in range(2):  # PyDLL keeps the GIL, and the second call never returns.
                ctypes.PyDLL(None).pthread_mutex_lock(lock)

        def body(context):
            name_stages(context)
            with context.watching():
                seize_up() if context.ranks.rank == culprit else wait_on(culprit)

        run = start(2, body, timeout_seconds=1.5)
        statuses = run.statuses()
        assert statuses[1 - culprit] == 1
        assert statuses[culprit] == (1 if how == "stopped" else -signal.SIGKILL)
        assert the_error(run).startswith(f"Stage {1 - culprit} (rank {culprit}) is stuck: it has not answered")
        assert "in seize_up" in run.output

    def test_ranks_that_all_wait_on_each_other_during_set_up_are_a_stall(self, start):
        def body(context):
            watchdog.SETUP_PATIENCE_SECONDS = 0
            wait_on(1 - context.ranks.rank)

        run = start(2, body, timeout_seconds=1.5)
        assert run.statuses() == [1, 1]
        assert "Every rank is waiting for another" in the_error(run)

    def test_one_working_rank_keeps_the_others_waiting_in_set_up_and_in_training(self, start):
        def work_on_rank_0(context, tick):
            for _ in range(25 if context.ranks.is_main else 0):
                time.sleep(0.1)
                tick()
            context.ranks.gather(None)

        def body(context):
            watchdog.SETUP_PATIENCE_SECONDS = 0
            work_on_rank_0(context, lambda: None)
            with context.watching():
                work_on_rank_0(context, context.progress)

        run = start(2, body, timeout_seconds=1.5)
        assert run.statuses() == [0, 0]

    def test_suspending_the_whole_job_is_no_stall(self, start):
        run = start(2, train_until_stopped, timeout_seconds=2.5)
        run.wait_until_ready()
        run.signal_all(signal.SIGSTOP)
        time.sleep(3)
        run.signal_all(signal.SIGCONT)
        time.sleep(0.5)
        run.signal_all(signal.SIGTERM)
        assert run.statuses() == [0, 0]


class TestSignals:
    @pytest.mark.parametrize(
        "numbers",
        [[signal.SIGTERM], [signal.SIGHUP], [signal.SIGINT, signal.SIGTERM], [signal.SIGINT, signal.SIGINT]],
        ids=["SIGTERM", "SIGHUP", "Ctrl-C under deepspeed", "Ctrl-C twice over"],
    )
    def test_a_signal_in_training_only_asks_for_a_stop(self, start, numbers):
        run = start(2, train_until_stopped, before=lambda _: signal.signal(signal.SIGHUP, signal.SIG_DFL))
        run.wait_until_ready()
        for number in numbers:
            run.signal_all(number)
        assert run.statuses() == [0, 0]
        assert run.output.count("saved") == 2

    def test_a_second_ctrl_c_stops_blocked_ranks_at_once(self, start):
        run = start(2, hang_in_training)
        run.wait_until_ready()
        run.signal_all(signal.SIGINT)
        time.sleep(2)
        assert "error" not in run.output
        run.signal_all(signal.SIGINT)
        assert run.statuses() == [1, 1]
        assert the_error(run).startswith("Stopped at once")

    def test_a_signal_to_any_rank_before_training_ends_the_run(self, start):
        def body(context):
            ready()
            wait_on(1 - context.ranks.rank)

        run = start(2, body)
        run.wait_until_ready()
        os.kill(run.pids[1], signal.SIGTERM)
        assert run.statuses() == [1, 1]
        assert the_error(run).startswith("Stopped before training began")


@pytest.mark.parametrize("hosts", ["abab", "aabb", "abba"])
def test_each_rank_gets_the_value_of_its_own_machines_first_rank(start, hosts):
    def variables(rank, count, port):
        local_rank = hosts[:rank].count(hosts[rank])
        return torch_variables(rank, count, port) | {"LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": "2"}

    def body(context):
        rank = context.ranks.rank
        socket.gethostname = lambda: hosts[rank]
        assert context.ranks.from_local_main(rank) == hosts.index(hosts[rank])

    assert start(4, body, variables=variables).statuses() == [0] * 4
