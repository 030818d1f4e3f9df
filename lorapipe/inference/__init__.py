"""The commands that run a model without training it, on the stages and the quantized weights that would train."""

from lorapipe.inference.chat import chat
from lorapipe.inference.completions import generate_file
from lorapipe.inference.scores import score_adapters

__all__ = ["chat", "generate_file", "score_adapters"]
