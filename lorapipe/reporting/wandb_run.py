"""Weights & Biases."""

import logging
import uuid
from pathlib import Path
from typing import Any

from lorapipe.config import Config
from lorapipe.core.state import Histogram, Metrics

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 60
"""All ranks wait while rank 0 waits for a login or for the server."""


class WandbRun:
    def __init__(self, config: Config, folder: Path) -> None:
        import wandb  # An optional extra.

        assert config.wandb is not None
        self._wandb = wandb
        self._run = wandb.init(
            project=config.wandb.project,
            entity=config.wandb.entity,
            tags=config.wandb.tags,
            name=config.run_name or folder.name,
            id=_run_id(folder),
            resume="allow",
            reinit="create_new",  # A sweep has one open for each variant.
            dir=folder,
            config=config.model_dump(mode="json"),
            settings=wandb.Settings(
                console="off",
                silent=True,
                login_timeout=PATIENCE_SECONDS,
                init_timeout=PATIENCE_SECONDS,
                finish_timeout=PATIENCE_SECONDS,
            ),
        )
        # W&B never takes a step twice, so those between the checkpoint and the stop keep their first values.
        self._first_new_step = self._run.step
        if self._run.offline or self._run.disabled:
            logger.info("Weights & Biases is %s.", "offline" if self._run.offline else "disabled")
        else:
            logger.info("Weights & Biases: %s", self._run.url)

    def write(self, step: int, metrics: Metrics) -> None:
        if step >= self._first_new_step:
            histograms = {tag: self._histogram(value) for tag, value in metrics.histograms.items()}
            self._run.log(metrics.scalars | histograms, step=step)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))

    def _histogram(self, histogram: Histogram) -> Any:
        stride = -(-len(histogram.counts) // self._wandb.Histogram.MAX_LENGTH)
        counts = [sum(histogram.counts[start : start + stride]) for start in range(0, len(histogram.counts), stride)]
        return self._wandb.Histogram(np_histogram=(counts, [*histogram.edges[:-1:stride], histogram.edges[-1]]))


def _run_id(folder: Path) -> str:
    """Kept in the run's folder, so that resuming goes on with the same W&B run."""
    path = folder / "wandb_run_id"
    if not (path.exists() and path.read_text().strip()):
        path.write_text(uuid.uuid4().hex[:16] + "\n")
    return path.read_text().strip()
