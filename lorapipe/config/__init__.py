"""The config file: typed, frozen, and validated before any heavy library is imported."""

from lorapipe.config.schema import Config

__all__ = ["Config"]
