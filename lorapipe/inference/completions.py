"""`lorapipe generate`: from a file of prompts to a file of replies."""

import logging
import time
from pathlib import Path

from lorapipe.config import Config
from lorapipe.core.phases import phase
from lorapipe.dataloader import read_prompts
from lorapipe.distributed.context import RankContext
from lorapipe.errors import LorapipeError
from lorapipe.generation import Reply
from lorapipe.inference.build import load_decoders, prepare_configs
from lorapipe.inference.output_file import OutputFile

logger = logging.getLogger(__name__)


def generate_file(config: Config, adapter: Path | None, prompts_path: str, path: Path, context: RankContext) -> None:
    ranks = context.ranks
    (config,), tokenizer = prepare_configs(config, [adapter], context)
    prompts = ranks.run_on_rank0(lambda: read_prompts(config, tokenizer, prompts_path))
    replies = [Reply(prompt, tokenizer, seed=config.seed, row=row) for row, prompt in enumerate(prompts)]
    output = OutputFile(path, config, replies)
    for row, ids in ranks.run_on_rank0(output.recall).items():
        for token in ids:
            replies[row].append(token)
    waiting = [reply for reply in replies if not reply.is_finished]
    (decoder,) = load_decoders([config], tokenizer, prompts, context)

    began = time.perf_counter()
    with context.watching(), phase("Generating", len(replies), "prompts") as advance:
        ranks.run_on_rank0(output.begin)
        advance(len(replies) - len(waiting))
        for reply in decoder.stream(waiting, context.stop_requested):
            if reply.is_finished and ranks.is_main:
                output.add(reply)
                advance(1)
    seconds = time.perf_counter() - began

    if (finished := sum(reply.is_finished for reply in replies)) < len(replies):
        raise LorapipeError(
            f"Stopped after {finished:,} of {len(replies):,} prompts. The same command goes on from there."
        )
    ranks.run_on_rank0(output.finish)
    tokens = sum(len(reply.ids) for reply in waiting)
    logger.info(f"Wrote {path}. Replies: {len(replies):,}. Their {tokens:,} new tokens took {seconds:.2f} s.")
    if cut := sum(not reply.has_stopped for reply in replies):
        logger.info(f"{cut:,} of them ran into sampling.max_new_tokens, or the end of the model's context.")
