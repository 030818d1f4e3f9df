"""The config file: typed, frozen, and validated before any heavy library is imported."""

from lorapipe.config.load import ConfigSource, load_config
from lorapipe.config.schema import Config

__all__ = ["Config", "ConfigSource", "load_config"]
