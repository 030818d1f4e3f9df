"""A run without a model: tensors that depend on every step taken, driven by the real loop and Saver."""

import json
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file

from lorapipe.config import Config, ConfigSource
from lorapipe.config.variants import variants_of
from lorapipe.core.batch import Position, Step
from lorapipe.core.state import NOT_FINITE, Metrics, ParameterState
from lorapipe.distributed.ranks import Ranks
from lorapipe.reporting import Summary
from lorapipe.saver import Saver, check_resume, find_resume
from lorapipe.trainer import Run, train
from lorapipe.trainer.step import PreparedStep

NAMES = [f"layers.{index}.weight" for index in range(3)]
STEPS_PER_EPOCH = 4


class FakeModel:
    """Both `TrainingState` and `Exportable`. A rank holds every `world_size`-th parameter, and maybe none."""

    def __init__(self, ranks, is_adapter=True, names=NAMES):
        own = list(enumerate(names))[ranks.rank :: ranks.world_size]
        self.states = {name: ParameterState(torch.arange(600.0).view(20, 30) + index, {}) for index, name in own}
        self.is_adapter = is_adapter
        self.updates = 0

    def update(self, lr):
        self.updates += 1
        for name, state in self.states.items():
            moment = state.optimizer.get("moment", 0) * 0.9 + state.weight.sin()
            optimizer = {
                "moment": moment,
                "alias": moment,
                "transposed": moment.t(),
                "codes": moment.abs().mul(20).to(torch.uint8),
                "step": state.optimizer.get("step", torch.tensor(0)) + 1,
            }
            self.states[name] = ParameterState(state.weight - lr * moment * self.updates, optimizer)

    def parameter_states(self):
        yield from self.states.items()

    def load_parameter_states(self, read):
        self.states = {name: read(name) for name in self.states}

    def state_dict(self):
        return {"updates": self.updates}

    def load_state_dict(self, state):
        self.updates = state["updates"]

    def export_tensors(self):
        return ((name, state.weight) for name, state in self.states.items())

    def write_configs(self, folder):
        (folder / ("adapter_config.json" if self.is_adapter else "config.json")).write_text('{"dtype": "float32"}')


class FakeTokenizer:
    bos_token_id, eos_token_id, pad_token_id = 1, 2, None

    def save_pretrained(self, folder):
        (folder / "tokenizer.json").write_text("{}")


class KilledError(Exception):
    pass


class FakeLoader:
    """Steps without rows. After the step `killed_after` has been saved, the run gets no further."""

    def __init__(self, config, killed_after):
        self.last, self.killed_after = min(config.epochs * STEPS_PER_EPOCH, config.max_steps or 10**9), killed_after

    def steps(self, start):
        for number in range(start.step + 1, self.last + 1):
            end = Position(number, *divmod(number, STEPS_PER_EPOCH))
            yield Step((), end, number / STEPS_PER_EPOCH, number == self.last)
            if number == self.killed_after:
                raise KilledError


class FakeTrainStep:
    """It is its own engine, and leaves all to `take_step(step)`, which returns the metrics."""

    def __init__(self, take_step):
        self.take_step, self.engine = take_step, self

    def prepare(self, step, detailed):
        return PreparedStep(self, step, detailed, [], None, 0.0, None)

    def train_together(self, work):
        return [None]

    def measure(self, prepared, *_):
        return self.take_step(prepared.step)


@dataclass
class FakeEvaluator:
    losses: dict[int, float]
    """By step."""

    def is_due_first(self):
        return 0 in self.losses

    def is_due(self, step):
        return step.number in self.losses

    def run(self, steps_done):
        return {"held_out": Metrics({"loss": self.losses[steps_done]})}, 0.0


@dataclass
class Outcome:
    folder: Path
    model: FakeModel
    steps: list[int]
    """Those that this start took."""
    summary: Summary | None

    @property
    def entries(self):
        """The checkpoints and exports."""
        folders = [path for path in self.folder.iterdir() if path.is_dir()]
        return sorted(path.name for path in folders if path.name not in ("earlier_starts", ".after_export"))

    def weights(self, export="final"):
        return load_file(self.folder / export / "adapter_model.safetensors")

    def step_of(self, export):
        return json.loads((self.folder / export / "lorapipe.json").read_text())["position"]["step"]


def make_config(output_dir, **keys):
    required = {"model": "some/model", "output_dir": output_dir, "datasets": [{"dataset_path": "data.jsonl"}]}
    return Config.model_validate(required | {"epochs": 2, "optimizer": {"lr": 0.1}} | keys)


def run(
    output_dir,
    *,
    ranks=Ranks(),  # noqa: B008
    killed_after=None,
    signal_at=None,
    evals=None,
    before_save=None,
    data="rows",
    eval_rows="held out",
    bad_steps=(),
    overrides=(),
    commit=None,
    plan_version=1,
    names=NAMES,
    **keys,
):
    """`evals` maps a step to its eval loss; `bad_steps` are not finite; `before_save(saver, model, step)` meddles."""
    config = make_config(output_dir, **keys)
    identity = {"data_fingerprint": data, "plan_version": plan_version}
    resume = find_resume(config, ranks)
    resume = resume and check_resume(resume, config, ranks, **identity)
    model = FakeModel(ranks, not config.full_fine_tune, names)
    steps, summary, loader = [], None, FakeLoader(config, killed_after)

    def take_step(step):
        if step.number not in bad_steps:
            model.update(config.peak_lr)
        steps.append(step.number)
        if before_save:
            before_save(saver, model, step.number)
        return Metrics({NOT_FINITE: 1} if step.number in bad_steps else {"loss": 1 / step.number})

    with (
        Saver(
            config,
            ranks,
            source=ConfigSource(Path("run.toml"), f"# epochs = {config.epochs}\n", overrides),
            variant=variants_of(config)[0],
            total_steps=loader.last,
            state=model,
            model=model,
            tokenizer=FakeTokenizer(),
            stop_token_ids=[7],
            eval_rows_fingerprint=eval_rows,
            resume=resume,
            stop_requested=lambda: signal_at in steps,
            resolved={"stages": ranks.world_size} | ({"model_revision": commit} if commit else {}),
            **identity,
        ) as saver,
        suppress(KilledError),
    ):
        reporter = MagicMock(**{"__exit__.return_value": False})
        context, memory = SimpleNamespace(watching=nullcontext), MagicMock(explaining=nullcontext)
        parts = Run(config, loader, FakeTrainStep(take_step), FakeEvaluator(evals or {}), saver, reporter)
        (summary,) = train([parts], context, memory)
    return Outcome(saver.folder, model, steps, summary)


def resume(output_dir, folder=True, **keys):
    return run(output_dir, resume_from_checkpoint=folder if folder is True else str(folder), **keys)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
