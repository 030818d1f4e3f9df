"""Check this machine's cards, their links and the installed libraries, in about a minute.

It trains a tiny model on all cards, and compares the gradients with those of plain Transformers and PEFT.
Under a launcher it checks the ranks that were started, on any number of machines.
"""

from argparse import SUPPRESS, ArgumentParser, Namespace

from lorapipe.commands.options import check_launched_ranks, positive

CPU_RANKS = 3
"""The fewest with a middle stage."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--ranks",
        type=positive,
        metavar="N",
        help=f"processes to start (default: one per GPU, or {CPU_RANKS} on a CPU)",
    )
    parser.add_argument(
        "--link_timeout", type=positive, default=30, metavar="SECONDS", help="for each link (default: %(default)s)"
    )
    parser.add_argument("--local_rank", "--local-rank", type=int, help=SUPPRESS)


def run(args: Namespace) -> int:
    from lorapipe.launch.devices import check_gpus_suffice, count_gpus
    from lorapipe.launch.member import join_run
    from lorapipe.launch.placement import find_placement
    from lorapipe.launch.supervisor import start_ranks

    gpus = count_gpus()
    if placement := find_placement():
        check_launched_ranks(args.ranks, placement.world_size)
        check_gpus_suffice(placement.local_size, gpus)
    elif (ranks := args.ranks or gpus or CPU_RANKS) > 1:
        check_gpus_suffice(ranks, gpus)
        return start_ranks(args.argv, ranks)

    with join_run(timeout_seconds=max(120, 2 * args.link_timeout)) as member:
        from lorapipe.doctor import examine

        examine(member, args.link_timeout)
    return 0
