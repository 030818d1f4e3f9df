"""The checks in their order. Every rank runs them, and rank 0 is heard."""

import logging
import tempfile
from pathlib import Path

from lorapipe.distributed.context import RankContext
from lorapipe.doctor.links import check_links
from lorapipe.doctor.machine import best_dtype, describe_machines
from lorapipe.doctor.tiny_model import TinyModel
from lorapipe.doctor.trials import choose_trials, run_trial
from lorapipe.engine import start_device
from lorapipe.errors import LorapipeError

logger = logging.getLogger(__name__)

TRIAL_SECONDS = 300


def run_checks(context: RankContext, link_seconds: float) -> None:
    ranks, device = context.ranks, start_device()
    describe_machines(ranks, device)
    check_links(context, device, link_seconds)

    dtype, failed = best_dtype(ranks, device), []
    # Each rank writes the same tiny model for itself, so that several machines need no shared folder.
    with tempfile.TemporaryDirectory(prefix="lorapipe-doctor-") as folder:
        tiny_model = TinyModel.write(Path(folder), ranks.world_size, dtype)
        for trial in choose_trials(ranks.world_size, dtype):
            logger.info("%s:", trial.name)
            with context.time_limit(TRIAL_SECONDS, f"{trial.name} did not finish a step in {TRIAL_SECONDS} s."):
                if not run_trial(trial, tiny_model, ranks, device):
                    failed.append(trial.name)
    if failed:
        raise LorapipeError(
            f"Training here does not match plain Transformers and PEFT in: {'; '.join(failed)}. Do not train with this "
            "set-up. Install the versions in constraints.txt, and if it still fails, report this output."
        )
    logger.info("All checks passed.")
