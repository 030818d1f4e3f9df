"""The table that turns one run into several."""

from typing import Annotated, Any

from lorapipe.config.schema.table import Table
from lorapipe.core.key_marks import OnResume


class SweepKeys(Table):
    """Sweeps"""

    sweep: Annotated[dict[str, Any] | None, OnResume.FREE] = None
    """Lists of values, as in `{lora_rank = [8, 32]}`. Each combination trains as a [variant](sweeps.md)."""
