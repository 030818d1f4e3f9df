"""From files to micro-batches: reading, chat masks, the cache, mixing and the batch sampler."""

from lorapipe.dataloader.audit import print_audit, print_samples, print_summary
from lorapipe.dataloader.batching.loader import PipelineDataLoader
from lorapipe.dataloader.batching.rows import RowSet
from lorapipe.dataloader.batching.sampler import PLAN_VERSION
from lorapipe.dataloader.prepare import PreparedData, prepare_data, prepare_evals
from lorapipe.dataloader.prompts import read_prompts
from lorapipe.dataloader.tokenizing.tokenizer import load_tokenizer

__all__ = [
    "PLAN_VERSION",
    "PipelineDataLoader",
    "PreparedData",
    "RowSet",
    "load_tokenizer",
    "prepare_data",
    "prepare_evals",
    "print_audit",
    "print_samples",
    "print_summary",
    "read_prompts",
]
