"""Check this machine's GPUs, their links and the installed libraries, in about a minute.

It trains a tiny model on all GPUs, and compares the gradients with those of plain Transformers and PEFT.
Under a launcher it checks the ranks that were started, on any number of machines.
"""

from argparse import ArgumentParser, Namespace

from lorapipe.cli.launching import add_rank_arguments
from lorapipe.cli.options import check_launched_ranks, positive

CPU_RANKS = 3
"""The fewest with a middle stage."""


def add_arguments(parser: ArgumentParser) -> None:
    add_rank_arguments(parser, default=f"one per GPU, or {CPU_RANKS} on a CPU")
    parser.add_argument(
        "--link_timeout", type=positive, default=30, metavar="SECONDS", help="for each link (default: %(default)s)"
    )


def run(args: Namespace) -> int:
    from lorapipe.distributed.context import join_run
    from lorapipe.distributed.devices import check_gpus_suffice, configure_allocator, count_gpus
    from lorapipe.distributed.launcher import start_ranks
    from lorapipe.distributed.placement import find_placement

    configure_allocator()
    gpus = count_gpus()
    if placement := find_placement():
        check_launched_ranks(args.ranks, placement.world_size)
        check_gpus_suffice(placement.local_size, gpus)
    elif (ranks := args.ranks or gpus or CPU_RANKS) > 1:
        check_gpus_suffice(ranks, gpus)
        return start_ranks(args.argv, ranks)

    with join_run(timeout_seconds=max(120, 2 * args.link_timeout)) as context:
        from lorapipe.doctor import run_checks

        run_checks(context, args.link_timeout)
    return 0
