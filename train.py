"""The script to hand to a launcher: `deepspeed train.py --config x.toml`."""

import sys

from lorapipe.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
