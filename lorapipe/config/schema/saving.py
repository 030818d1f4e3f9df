"""Keys that say what a run writes, when, and what it resumes from."""

from pathlib import Path

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from lorapipe.config.schema.table import DtypeName, Table
from lorapipe.core.hub_ids import is_hub_id


class Hub(Table):
    repo_id: str
    """The repository that the final export is uploaded to."""
    revision: str | None = None
    """The branch. Default: `main`."""
    private: bool = True
    """Make a new repository private, and refuse to upload to a public one."""

    @field_validator("repo_id")
    @classmethod
    def _check_repo_id(cls, repo_id: str) -> str:
        if not is_hub_id(repo_id):
            raise ValueError("must be 'owner/name' or 'name', of letters, digits, '_', and lone inner '-' or '.'")
        return repo_id


class SavingKeys(Table):
    """Saving"""

    output_dir: Path
    """Each run gets a folder in here, named by the time that it began."""
    save_steps: PositiveInt | None = None
    """Export every so many steps."""
    save_every_n_epochs: NonNegativeInt = 1
    """Export every so many epochs; 0 is never."""
    save_dtype: DtypeName | None = None
    """The dtype of exports. Default: the one trained in."""
    checkpoint_on_save: bool = False
    """Write a checkpoint with each export by step or epoch."""
    save_checkpoint_on_epoch_end: bool = True
    """Write a checkpoint when an epoch ends, and after the last step."""
    checkpoint_steps: PositiveInt | None = None
    """Write a checkpoint every so many steps."""
    checkpoint_every_n_minutes: NonNegativeFloat | None = None
    """Write a checkpoint when so many minutes have passed since the last. Default: an hourly stopgap."""
    keep_states: PositiveInt | None = None
    """Keep only so many checkpoints, and so many `stepN` exports of the current start. Default, or -1: all."""
    resume_from_checkpoint: bool | str = False
    """Go on from the newest whole checkpoint in `output_dir`, or from the folder given."""
    load_optimizer_states: bool = True
    """When false, a resumed run starts its optimizer afresh."""
    hub: Hub | None = None
    """Upload the final export."""
    after_export: tuple[str, ...] = ()
    """A command to run after each export, as a list of arguments. `{dir}` stands for the export's folder."""
