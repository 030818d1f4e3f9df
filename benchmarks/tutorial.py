"""Follow docs/tutorial.md word for word in an empty folder, and print what each of its blocks prints.

    python -m benchmarks.tutorial FOLDER

The shell blocks run in one shell, which stops at the first failure. A TOML block changes those lines of config.toml.
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIME_LIMIT = 1800


def as_script(page: str) -> str:
    lines = ["set -e -o pipefail"]
    for language, code in re.findall(r"(?ms)^```(sh|toml)\n(.*?)^```", page):
        if not code.startswith("# Not run"):
            lines += [f"printf '\\n$ %s' {shlex.quote(code)}", code if language == "sh" else as_edits(code)]
    return "\n".join(lines)


def as_edits(block: str) -> str:
    """Each key must be in the file already, as the tutorial says that it is."""
    edits = re.findall(r"(?m)^(\w+) = (.*)", block)
    return "\n".join(
        f"grep -q '^{key} = ' config.toml; sed -i {shlex.quote(f's/^{key} = .*/{key} = {value}/')} config.toml"
        for key, value in edits
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="it must not exist yet")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True)
    command = ["bash", "-c", as_script((ROOT / "docs/tutorial.md").read_text())]
    environment = os.environ | {"LORAPIPE": str(ROOT)}
    shell = subprocess.Popen(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        return shell.wait(TIME_LIMIT)
    finally:
        with suppress(ProcessLookupError):  # The server, if a command failed while it ran.
            os.killpg(shell.pid, signal.SIGTERM)


if __name__ == "__main__":
    sys.exit(main())
