"""One module a command: its docstring is its help, and it has `add_arguments(parser)` and `run(args) -> int`.

All of them are imported to answer `--help`, so heavy imports belong inside `run`.
"""
