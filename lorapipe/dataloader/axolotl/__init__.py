"""The dataset part of an Axolotl YAML file."""

from lorapipe.dataloader.axolotl.sources import AxolotlFile, read_axolotl

__all__ = ["AxolotlFile", "read_axolotl"]
