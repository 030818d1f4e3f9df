"""A run from start to finish."""

import logging

from lorapipe.config import Config, ConfigSource
from lorapipe.core.batch import Position
from lorapipe.core.pretrained import find_commit
from lorapipe.dataloader import PLAN_VERSION, load_tokenizer, prepare_data, print_samples, print_summary
from lorapipe.distributed.context import RankContext
from lorapipe.engine import LrSchedule, make_engine, start_device
from lorapipe.models import ModelExport, check_model, open_model
from lorapipe.reporting import Reporter
from lorapipe.saver import Saver, find_resume, saved_commit
from lorapipe.trainer.build import arrange, describe, make_loaders
from lorapipe.trainer.evaluator import Evaluator
from lorapipe.trainer.reference_cache import ReferenceCache
from lorapipe.trainer.scoring import Scorer
from lorapipe.trainer.stepper import Stepper

logger = logging.getLogger(__name__)


def train(
    config: Config, source: ConfigSource, context: RankContext, *, quantiles: bool = True, debug_rows: int | None = None
) -> None:
    ranks = context.ranks
    # A Hub branch may move at any time, and every file on every rank must come from one commit.
    commit = ranks.run_on_rank0(lambda: saved_commit(config) or find_commit(config.model, config.model_revision))
    pinned = config.model_copy(update={"model_revision": commit})
    with ranks.sync_errors():
        check_model(pinned)
        tokenizer = load_tokenizer(pinned)
    data = prepare_data(pinned, tokenizer, ranks)
    if debug_rows:
        if ranks.is_main:
            print_samples(data, tokenizer, debug_rows)
        return
    resume = find_resume(config, ranks, data_fingerprint=data.fingerprint, plan_version=PLAN_VERSION)
    start = resume.position if resume else Position()

    with ranks.sync_errors():
        special_tokens = {token: tokenizer.convert_ids_to_tokens(token) for token in data.special_token_ids}
        model = open_model(pinned, start_device(), tokenizer_size=len(tokenizer), special_tokens=special_tokens)
    layout, memory = arrange(pinned, model, data, ranks, len(tokenizer))
    loader, eval_loaders = make_loaders(config, model, data, layout)
    if ranks.is_main:
        print_summary(data, loader)
    resolved = describe(model, layout)
    with memory.explaining():
        engine = make_engine(model, layout, config, ranks, context.progress)
    context.name_stage(engine.stage)

    reference = ReferenceCache(config, model, ranks)
    scorer = Scorer(config, model, engine, ranks, reference.look_up, data.longest_sequence, quantiles)
    # Now, while the model is still as it was at step 0: the saver restores a resumed run's weights.
    with memory.explaining():
        reference.fill(scorer, engine, loader.steps(start), eval_loaders.values())
    total_steps = loader.total_steps(start)
    stepper = Stepper(config, engine, scorer, ranks, LrSchedule(config, total_steps, loader.steps_per_epoch))
    saver = Saver(
        config,
        ranks,
        source=source,
        state=engine,
        model=ModelExport(model, engine.weights, ranks),
        tokenizer=tokenizer,
        stop_token_ids=data.stop_token_ids,
        data_fingerprint=data.fingerprint,
        plan_version=PLAN_VERSION,
        resume=resume,
        stop_requested=context.stop_requested,
        heartbeat=context.progress,
        resolved=resolved,
    )

    with saver:
        reporter = Reporter(config, saver.folder, is_main=ranks.is_main, start_step=start.step, total_steps=total_steps)
        evaluator = Evaluator(config, engine, scorer, eval_loaders, reporter)
        evaluator.warn_if_costly(loader, total_steps)
        with reporter, context.watching(), memory.explaining():
            if start.step == 0 and config.eval_before_first_step and eval_loaders:
                saver.note_eval(0, evaluator.run(0))
            for step in loader.steps(start):
                metrics = stepper.train(step, detailed=reporter.logs(step))
                reporter.train_step(step, metrics)
                if step.number == start.step + 1:
                    memory.compare(has_optimizer_state=resume is not None and config.load_optimizer_states)
                if evaluator.is_due(step):
                    saver.note_eval(step.number, evaluator.run(step.number))
                if saver.after_step(step, metrics.scalars):
                    return
        # An upload may take long without being a stall.
        saver.finish()
