"""The whole config: one flat table, put together from the areas."""

from lorapipe.config.data_keys import BatchKeys, DataKeys
from lorapipe.config.layout_keys import LayoutKeys
from lorapipe.config.model_keys import ContextKeys, ModelKeys, TrainableKeys
from lorapipe.config.recipe_keys import LossKeys, RecipeKeys
from lorapipe.config.reporting_keys import ReportingKeys
from lorapipe.config.saving_keys import SavingKeys


class Config(
    ModelKeys,
    TrainableKeys,
    DataKeys,
    BatchKeys,
    LayoutKeys,
    RecipeKeys,
    LossKeys,
    ContextKeys,
    ReportingKeys,
    SavingKeys,
):
    """A lorapipe run."""

    @property
    def peak_lr(self) -> float:
        if self.optimizer.lr is not None:
            return self.optimizer.lr
        return 2e-5 if self.full_fine_tune else 2e-4
