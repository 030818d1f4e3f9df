"""Keys that say how the model writes replies."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lorapipe.config.schema.data import Columns
from lorapipe.config.schema.table import Table
from lorapipe.core.key_marks import OnResume

NOT_DECIDING = ("batch_size", "cache_gib")
"""The keys that change no token."""


class Sampling(Table):
    temperature: NonNegativeFloat = 1
    """Divides the logits. 0 always takes the likeliest token."""
    top_k: NonNegativeInt = 0
    """Keep only so many of the likeliest tokens; 0 is off."""
    top_p: float = Field(default=1, gt=0, le=1)
    """Keep the likeliest tokens until their probabilities add up to this."""
    min_p: float = Field(default=0, ge=0, le=1)
    """Keep the tokens that have at least this share of the likeliest one's probability."""
    temperature_last: bool = False
    """Apply the temperature after those three filters, instead of before."""
    max_new_tokens: PositiveInt = 256
    """The longest reply, with its stop token."""
    min_new_tokens: NonNegativeInt = 0
    """No stop token is drawn until a reply has so many tokens."""
    batch_size: PositiveInt = 32
    """The most rows that go through the layers together. A pipeline has one such group in flight for each stage."""
    cache_gib: PositiveFloat | None = None
    """The memory on each GPU for the cache of keys and values. Default: 2, or what the longest row needs alone."""
    columns: Columns = Field(default_factory=dict)
    """Which column of a file of prompts holds what, as in `{prompt = 'ticket'}`."""
    ignore_columns: tuple[str, ...] = ()
    """Columns of that file that are no part of the prompt."""


class SamplingKeys(Table):
    """Generating"""

    sample_prompts: Annotated[str | tuple[str, ...] | None, OnResume.FREE] = None
    """A file of prompts, or a list of questions. The model answers them at each eval, into `samples.jsonl`."""
    sampling: Annotated[Sampling, OnResume.FREE] = Sampling()
    """How replies are drawn, for `sample_prompts`, `lorapipe generate`, `lorapipe chat`, GRPO and online DPO."""
