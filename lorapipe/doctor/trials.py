"""One step on the real engine and kernels, held against the reference."""

import logging
import math
from dataclasses import dataclass

import torch

from lorapipe.config import Config
from lorapipe.core.capabilities import Capabilities
from lorapipe.core.layout import Layout, Schedule, chunks_per_stage
from lorapipe.distributed.ranks import Ranks
from lorapipe.doctor.tiny_model import Outcome, TinyModel
from lorapipe.engine import make_engines
from lorapipe.models import open_model
from lorapipe.trainer.loss import StepLoss
from lorapipe.trainer.metrics import MetricsReducer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    stages: int
    replicas: int
    dtype: str
    is_qlora: bool = False
    """With an nf4 base and recomputation."""
    schedule: Schedule = "1f1b"

    @property
    def name(self) -> str:
        ranks = f"{self.replicas} replicas" if self.replicas > 1 else f"{self.stages} stage{'s' * (self.stages > 1)}"
        schedule = " under DualPipeV" if self.schedule == "dualpipev" else ""
        return f"{'QLoRA' if self.is_qlora else 'LoRA'} in {self.dtype} on {ranks}{schedule}"

    @property
    def limits(self) -> tuple[float, float]:
        """On the relative error of one tensor's gradient, and on that of the loss and the norm, where noise cancels."""
        return (1e-4, 1e-4) if self.dtype == "float32" else (0.1, 0.01)


def choose_trials(world_size: int, dtype: str) -> list[Trial]:
    """float32 shows small faults, but only half precision reaches the kernels that real runs use."""
    trials = [Trial(world_size, 1, "float32"), Trial(world_size, 1, dtype, is_qlora=True)]
    if world_size > 1:
        trials += [Trial(world_size, 1, "float32", schedule="dualpipev"), Trial(1, world_size, "float32")]
    return trials


def run_trial(trial: Trial, tiny_model: TinyModel, ranks: Ranks, device: torch.device) -> bool:
    """Collective. Says how the trial went, and returns whether it passed."""
    outcome, kernels = _train(trial, tiny_model, ranks, device)
    logger.info("  kernels: %s", kernels)
    return ranks.run_on_rank0(lambda: _judge(trial, outcome, tiny_model.reference(quantized=trial.is_qlora)))


def _train(trial: Trial, tiny_model: TinyModel, ranks: Ranks, device: torch.device) -> tuple[Outcome | None, str]:
    config = Config.model_validate(
        {
            "model": str(tiny_model.model),
            "init_adapter": str(tiny_model.adapter),
            "output_dir": tiny_model.model.parent,
            "datasets": [{"dataset_path": "unused"}],
            "model_weight_dtype": trial.dtype,
            "load_in_4bit": trial.is_qlora,
            "activation_checkpointing": trial.is_qlora,
            "compile": "auto" if trial.is_qlora else False,  # Once is enough, as it takes a minute.
            "pipeline_stages": trial.stages,
            "gradient_clipping": 0,
            "optimizer": {"beta1": 0},  # Adam's first moment is then the gradient that it was given.
        }
    )
    chunks = trial.stages * chunks_per_stage(trial.schedule)
    layers = (tiny_model.layers // chunks,) * chunks
    layout = Layout(layers, layers if trial.is_qlora else (0,) * chunks, trial.replicas, trial.schedule)
    model = open_model(config, device, capabilities=Capabilities.common_to(ranks.gather(Capabilities.of(device))))
    (engine,) = make_engines([(model, config)], layout, ranks, on_progress=lambda: None)
    in_use = ", ".join([model.attention_name, *model.fast_paths.names])
    if model.compiler and model.compiler.dropped:
        in_use = in_use.replace(", compiled layers", "")
    kernels = " or ".join(sorted(set(ranks.gather(in_use))))
    kernels += ", bitsandbytes nf4" * trial.is_qlora

    while True:
        loss = StepLoss(config, tiny_model.micro_batches, reference=None)
        update = engine.train(tiny_model.micro_batches, loss, lr=0.0)
        if not update.is_finding_scale:
            break
    if update.grad_norm is None:
        return None, kernels
    own = {name: state.optimizer["exp_avg"] for name, state in engine.parameter_states()}
    gradients = {name: gradient for share in ranks.gather(own) for name, gradient in share.items()}
    metrics = MetricsReducer(engine, ranks, model.text_config.vocab_size, quantiles=False).reduce([loss])
    return Outcome(metrics.scalars["loss"], update.grad_norm, gradients), kernels


def _judge(trial: Trial, actual: Outcome | None, expected: Outcome) -> bool:
    if actual is None:
        logger.info("  MISMATCH: the loss or a gradient is not finite.")
        return False
    errors = {
        name: ((actual.gradients[name] - gradient).norm() / gradient.norm()).nan_to_num(math.inf).item()
        for name, gradient in expected.gradients.items()
    }
    worst = max(errors, key=errors.__getitem__)
    tensor_limit, total_limit = trial.limits
    findings = [
        ("loss", abs(actual.loss / expected.loss - 1), total_limit),
        ("gradient norm", abs(actual.grad_norm / expected.grad_norm - 1), total_limit),
        ("worst gradient", errors[worst], tensor_limit),
    ]
    passed = all(error <= limit for _, error, limit in findings)
    summary = ", ".join(f"{name} {error:.1e} (limit {limit:g})" for name, error, limit in findings)
    logger.info("  %s: relative errors of %s", "ok" if passed else "MISMATCH", summary)
    if not passed:
        logger.info(
            "  The norm is %.4g times the reference's; the worst is %s.", actual.grad_norm / expected.grad_norm, worst
        )
    return passed
