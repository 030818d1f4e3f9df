"""What a row's columns mean. Each field is honoured, refused, or reported as not read."""

from lorapipe.dataloader.formats.rows import RowFormatReader

__all__ = ["RowFormatReader"]
