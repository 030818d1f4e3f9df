"""Writing replies on the pipeline's own stages: the decoding loop, its schedule and its sampler."""

from lorapipe.generation.decoder import Decoder, prove_decoding
from lorapipe.generation.reply import Reply

__all__ = ["Decoder", "Reply", "prove_decoding"]
