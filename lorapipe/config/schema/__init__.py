"""The whole config: one flat table, put together from the areas."""

from itertools import count
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ValidationInfo, field_validator

from lorapipe.config.schema.data import BatchKeys, DataKeys, DatasetEntry
from lorapipe.config.schema.layout import LayoutKeys
from lorapipe.config.schema.model import ContextKeys, ModelKeys, TrainableKeys
from lorapipe.config.schema.recipe import LossKeys, RecipeKeys
from lorapipe.config.schema.reporting import ReportingKeys
from lorapipe.config.schema.sampling import SamplingKeys
from lorapipe.config.schema.saving import SavingKeys
from lorapipe.config.schema.sweep import SweepKeys
from lorapipe.objectives import Objective
from lorapipe.objectives.online_dpo import OnlineDPO
from lorapipe.objectives.sft import SFT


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
    SamplingKeys,
    SavingKeys,
    SweepKeys,
):
    """A lorapipe run."""

    trains: ClassVar[bool] = True

    @field_validator("datasets", "eval_datasets")
    @classmethod
    def _name_datasets(cls, entries: tuple[DatasetEntry, ...], info: ValidationInfo) -> tuple[DatasetEntry, ...]:
        stem = str(info.field_name).removesuffix("s")
        # As in qlora-pipe, only the unnamed entries are counted.
        taken = {entry.name for entry in entries}
        names = (name for number in count() if (name := f"{stem}{number}") not in taken)
        return tuple(entry if entry.name else entry.model_copy(update={"name": next(names)}) for entry in entries)

    @field_validator("keep_states", mode="before")
    @classmethod
    def _keep_all(cls, value: Any) -> Any:
        """qlora-pipe's files say "keep them all" with 0 or -1."""
        return None if isinstance(value, int) and value <= 0 else value

    @property
    def objective(self) -> Objective:
        if self.rl is None:
            return SFT(loss_type=self.loss_type, gamma=self.focal_loss_gamma or 0.0)
        is_online = self.rejected_sampling and self.rl.method == "dpo"
        objective = OnlineDPO(dpo_beta=self.rl.dpo_beta) if is_online else self.rl.objective
        return objective.sampling_at(self.sampling.temperature)

    @property
    def keeps_start_adapter(self) -> bool:
        """Samples cannot be scored before the run, so their reference has to be at hand."""
        return self.objective.samples_per_row > 0 and self.objective.needs_reference

    @property
    def sampled_tokens(self) -> int:
        """The most that the objective adds to a row."""
        own = self.rejected_sampling_max_new_tokens if self.rejected_sampling else None
        return (own or self.sampling.max_new_tokens) if self.objective.samples_per_row else 0

    @property
    def peak_lr(self) -> float:
        if self.optimizer.lr is not None:
            return self.optimizer.lr
        return 2e-5 if self.full_fine_tune else 2e-4

    @property
    def lr_decays(self) -> bool:
        return self.force_constant_lr is None and self.lr_scheduler not in ("constant", "none", "constant_with_warmup")

    def micro_batches_per_step(self, replicas: int) -> int:
        """Over all replicas. With `pipeline_stages = 'auto'` it need not be a multiple of them: the engine fills."""
        if self.global_batch_size is not None:
            return self.global_batch_size // self.micro_batch_size_per_gpu
        if self.pipeline_stages == "auto":
            # The update must not depend on how many replicas the planner chooses.
            return self.gradient_accumulation_steps
        return self.gradient_accumulation_steps * replicas

    def attention_window(self, step_number: int | None = None) -> int | None:
        """The `sliding_window` of a step. Evals and exports, which are no step, have the widest."""
        windows = self.sliding_window
        if not isinstance(windows, tuple):
            return windows
        return max(windows) if step_number is None else windows[(step_number - 1) % len(windows)]

    def lookup(self, key: str) -> Any:
        """The value of a dotted key, such as `datasets.0.name`; None when its table is absent."""
        value: Any = self
        for name in key.split("."):
            value = None if value is None else value[int(name)] if name.isdecimal() else getattr(value, name)
        return value

    def is_given(self, key: str) -> bool:
        """Whether the user set a dotted key, even to its default."""
        parent, _, name = key.rpartition(".")
        table = self.lookup(parent) if parent else self
        return table is not None and name in table.model_fields_set


class InferenceConfig(Config):
    """Of a command that only runs the model: with `init_adapter` as it is, or else with no adapter."""

    trains: ClassVar[bool] = False

    datasets: tuple[DatasetEntry, ...] = ()
    output_dir: Path = Path()
