"""Any command on forked ranks, for the tests of the two promises.

These tests use nothing but what a release offered, so each of them also passes when this folder is copied into that
release's `tests/`. When one fails, mend the package. Their lists are lower bounds: later versions may add to them.
"""

import os
import tempfile
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.runs import Ranks


def on_ranks(folder, target, *arguments, ranks=1, status=0):
    """What `target(*arguments)` prints, with `folder` as the working directory. Each call has an empty cache."""
    logs = Path(tempfile.mkdtemp(prefix="logs", dir=folder))
    statuses, outputs = Ranks(logs, ranks, _in_folder, folder, target, arguments).wait()
    output = "".join(outputs)
    assert statuses == [status] * ranks, output
    return output


def lorapipe(folder, *argv, **options):
    return on_ranks(folder, _main, [str(word) for word in argv], **options)


def events_in(run_folder):
    """As TensorBoard's reader gives them, with none sampled away."""
    return EventAccumulator(str(run_folder), {"scalars": 0, "histograms": 0}).Reload()


def _in_folder(folder, target, arguments):
    os.chdir(folder)
    return target(*arguments)


def _main(argv):
    from lorapipe.cli import main

    return main(argv)
