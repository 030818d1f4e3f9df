"""Keys that say what a run writes, when, and what it resumes from."""

from pathlib import Path
from typing import Annotated

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from lorapipe.config.schema.table import DtypeName, Table
from lorapipe.core.hub_ids import is_hub_id
from lorapipe.core.key_marks import OnResume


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

    output_dir: Annotated[Path, OnResume.FREE]
    """Each run gets a folder in here, named by the time that it began."""
    save_steps: Annotated[PositiveInt | None, OnResume.FREE] = None
    """Export every so many steps."""
    save_every_n_epochs: Annotated[NonNegativeInt, OnResume.FREE] = 1
    """Export every so many epochs; 0 is never."""
    save_dtype: Annotated[DtypeName | None, OnResume.FREE] = None
    """The dtype of exports. Default: the one trained in."""
    checkpoint_on_save: Annotated[bool, OnResume.FREE] = False
    """Write a checkpoint with each export by step or epoch."""
    save_checkpoint_on_epoch_end: Annotated[bool, OnResume.FREE] = True
    """Write a checkpoint when an epoch ends, and after the last step."""
    checkpoint_steps: Annotated[PositiveInt | None, OnResume.FREE] = None
    """Write a checkpoint every so many steps."""
    checkpoint_every_n_minutes: Annotated[NonNegativeFloat | None, OnResume.FREE] = None
    """Write a checkpoint when so many minutes have passed since the last. Default: an hourly stopgap."""
    keep_states: Annotated[PositiveInt | None, OnResume.FREE] = None
    """Keep only so many checkpoints, and so many `stepN` exports of the current start. Default, or -1: all."""
    resume_from_checkpoint: Annotated[bool | str, OnResume.FREE] = False
    """Go on from the newest whole checkpoint in `output_dir`, or from the folder given."""
    load_optimizer_states: Annotated[bool, OnResume.FREE] = True
    """When false, a resumed run starts its optimizer afresh."""
    allow_changed_data: Annotated[bool, OnResume.FREE] = False
    """Let a resumed run go on, with its weights and optimizer state, though its training rows or labels differ."""
    hub: Annotated[Hub | None, OnResume.FREE] = None
    """Upload the final export."""
    after_export: Annotated[tuple[str, ...], OnResume.FREE] = ()
    """A command to run after each export, as a list of arguments. `{dir}` stands for the export's folder."""
