"""The decoding loop.

It runs in ticks. In each, every chunk of layers works on another group of rows, and then hands its activations on. The
ranks tell each other the shapes that they send and the tokens that they drew, so all of them know every reply.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from lorapipe.core.stages import Activations
from lorapipe.distributed.context import RankContext
from lorapipe.distributed.ranks import Ranks
from lorapipe.engine import ForwardEngine
from lorapipe.generation.reply import Draw, Reply
from lorapipe.generation.sampler import Sampler
from lorapipe.generation.scheduler import Pass, Scheduler
from lorapipe.models import CausalLMPipe
from lorapipe.models.decoding.budget import CacheBudget
from lorapipe.models.decoding.passes import GroupPasses

logger = logging.getLogger(__name__)

Place = tuple[int, int]
"""A replica, and a chunk of its pipeline."""


class _Report(NamedTuple):
    """What one rank tells all others after a tick."""

    forms: dict[Place, list[tuple[torch.Size, torch.dtype]]]
    """Of the activations that its chunks hand on."""
    tokens: dict[int, list[Draw]]
    """By replica, if it has the head."""
    wants_stop: bool


def prove_decoding(model: CausalLMPipe, ranks: Ranks) -> CacheBudget:
    """Collective. It needs no weights."""
    proof = ranks.run_on_rank0(model.prove_decoding)
    if proof.caching == "none":
        logger.warning("This model's cache does not work in a pipeline, so each new token takes a pass over its row.")
    return CacheBudget(model.config.sampling, proof, model.dtype)


class Decoder:
    """Making one is collective, and so is each method."""

    def __init__(self, model: CausalLMPipe, engine: ForwardEngine, budget: CacheBudget, context: RankContext) -> None:
        self._engine, self._layout, self._budget, self._context = engine, engine.layout, budget, context
        self._path, self._sampler = model.decoding_path(budget.proof.caching), Sampler(budget.sampling)
        self._restart_length = model.rope.restart_length
        layout = engine.layout
        self._layers = {
            chunk: [engine.layers[index] for index in range(*layout.bounds[chunk : chunk + 2])]
            for chunk in layout.chunks_of(engine.stage)
        }
        self._rank_of = {
            (replica, chunk): rank
            for rank, (replica, stage) in enumerate(context.ranks.gather((engine.replica, engine.stage)))
            for chunk in layout.chunks_of(stage)
        }

    def stream(self, replies: Sequence[Reply], wants_stop: Callable[[], bool]) -> Iterator[Reply]:
        """Write the replies, and yield one each time that it gains a token. All ranks stop when any wants to."""
        layout, chunks = self._layout, len(self._layout.stage_layers)
        scheduler = Scheduler(replies, self._budget, layout, self._restart_length)
        pipelines = [deque[Pass | None]([None] * chunks, chunks) for _ in range(layout.replicas)]
        inputs: dict[int, Activations] = {}
        with self._without_dropout():
            while not scheduler.is_done:
                for replica, pipeline in enumerate(pipelines):
                    pipeline.appendleft(scheduler.next_pass(replica))
                outputs, tokens = self._tick(pipelines[self._engine.replica], inputs)
                reports = self._context.ranks.gather(self._report(outputs, tokens, wants_stop()))
                inputs = self._hand_on(outputs, reports)
                for replica, drawn in sorted(item for report in reports for item in report.tokens.items()):
                    if done := pipelines[replica].pop():
                        scheduler.finish(replica, done, drawn)
                        yield from done.replies
                if any(report.wants_stop for report in reports):
                    return

    @torch.no_grad()
    def _tick(
        self, pipeline: Sequence[Pass | None], inputs: dict[int, Activations]
    ) -> tuple[dict[int, Activations], list[Draw]]:
        """The activations that leave this rank's chunks, and the tokens if it has the head."""
        outputs, tokens = {}, []
        for chunk, layers in self._layers.items():
            if (work := pipeline[chunk]) is None:
                continue
            group, activations = work.group, inputs.get(chunk, ())
            passes = group.passes.get(chunk) or group.passes.setdefault(chunk, GroupPasses(self._path, layers))
            if work.part:
                activations = passes.prefill(activations, group.prompts, work.part)
            else:
                activations = passes.step(activations, [reply.tokens for reply in work.replies], work.sources)
            if chunk < len(pipeline) - 1:
                outputs[chunk] = activations
            else:
                logits = activations[0][work.places] if work.part else activations[0]
                tokens = self._sampler(logits, work.replies)
        self._context.progress()
        return outputs, tokens

    def _report(self, outputs: dict[int, Activations], tokens: list[Draw], wants_stop: bool) -> _Report:
        replica = self._engine.replica
        forms = {(replica, chunk): [(each.shape, each.dtype) for each in sent] for chunk, sent in outputs.items()}
        return _Report(forms, {replica: tokens} if self._engine.has_head else {}, wants_stop)

    def _hand_on(self, outputs: dict[int, Activations], reports: Sequence[_Report]) -> dict[int, Activations]:
        """The next tick's inputs. All ranks go in the chunks' order, so that none waits for one that waits for it."""
        replica, inputs, transfers = self._engine.replica, {}, []
        forms = {chunk: own for each in reports for (other, chunk), own in each.forms.items() if other == replica}
        for chunk in sorted(forms):
            if chunk in outputs and chunk + 1 in self._layers:
                inputs[chunk + 1] = outputs[chunk]
            elif chunk in outputs:
                outputs[chunk] = tuple(tensor.contiguous() for tensor in outputs[chunk])
                transfers += [dist.isend(tensor, self._rank_of[replica, chunk + 1]) for tensor in outputs[chunk]]
            elif chunk + 1 in self._layers:
                device = self._engine.device
                inputs[chunk + 1] = tuple(torch.empty(shape, dtype=kind, device=device) for shape, kind in forms[chunk])
                transfers += [dist.irecv(tensor, self._rank_of[replica, chunk]) for tensor in inputs[chunk + 1]]
        for transfer in filter(None, transfers):
            transfer.wait()
        return inputs

    @contextmanager
    def _without_dropout(self) -> Iterator[None]:
        was_training = self._engine.module.training
        self._engine.module.eval()
        try:
            yield
        finally:
            self._engine.module.train(was_training)
