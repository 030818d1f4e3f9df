import pytest

from lorapipe.config import Config
from lorapipe.core.batch import Position, Step
from lorapipe.core.state import Histogram, Metrics
from lorapipe.reporting import Reporter


class Run:
    """Stands for the trainer. Step n has the loss `base + n`, and its eval the loss `-base - n`."""

    total_steps = 7

    def __init__(self, folder):
        self.folder = folder
        self.base = 0

    def reporter(self, start_step=0, is_main=True, **keys):
        config = Config(model="m", output_dir=self.folder, datasets=[{"dataset_path": "d"}], **keys)
        return Reporter(config, self.folder, is_main=is_main, start_step=start_step, total_steps=self.total_steps)

    def step(self, number):
        return Step((), Position(number, 0, number), number / self.total_steps, number == self.total_steps)

    def train(self, reporter, *numbers, **changes):
        """A scalar that is changed to None is left out."""
        for number in numbers:
            scalars = {
                "loss": self.base + number,
                "grad_norm": 2,
                "lr": 0.5,
                "tokens_per_second": 1234.5,
                "epoch": 0.25,
            }
            scalars = {name: value for name, value in (scalars | changes).items() if value is not None}
            reporter.train_step(self.step(number), Metrics(scalars, {"log_loss_hist": Histogram([0, 1, 3], [4, 2])}))

    def evaluate(self, reporter, number):
        reporter.evaluation(number, {"[red]set": Metrics({"loss": -self.base - number})}, seconds=1.5)


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)
