"""An objective as a plugin: identity preference optimization (Azar et al., 2023).

In the config, set plugins = ['examples/plugins/ipo.py'], and in its [rl] table method = 'ipo'.
"""

from lorapipe import Objective
from lorapipe.objectives import Loss, RowKind, SequenceScores


class IPO(Objective):
    rows = RowKind.PAIRS
    needs_reference = True

    ipo_tau: float = 0.1
    """The chosen reply is pushed ahead of the rejected one by 1 / (2 tau), and no further."""

    def loss(self, scores: SequenceScores) -> Loss:
        chosen, rejected = (scores.log_probs - scores.reference_log_probs).unbind(dim=1)  # [pairs] each
        margins = chosen - rejected
        return Loss((margins - 1 / (2 * self.ipo_tau)).square(), metrics={"margin": margins, "accuracy": margins > 0})
