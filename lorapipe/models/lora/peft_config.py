"""From the config to PEFT's: which modules get adapters."""

import logging
import re
from collections.abc import Callable
from pathlib import Path

from peft import LoraConfig, PeftConfig
from torch import nn

from lorapipe.config import Config
from lorapipe.errors import UserError, did_you_mean
from lorapipe.models.skeleton import PROJECTIONS, Skeleton, aliases, is_experts

logger = logging.getLogger(__name__)

PEFT_PREFIX = "base_model.model."
ADAPTER_FILE = "adapter_model.safetensors"

_UNSUPPORTED_FIELDS = (
    "lora_bias",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "use_bdlora",
    "velora_config",
    "monteclora_config",
    "kasa_config",
)


def lora_config_for(config: Config, skeleton: Skeleton) -> LoraConfig:
    whole_modules = _modules_to_save(config, skeleton)
    if config.init_adapter:
        lora = read_lora_config(Path(config.init_adapter))
        lora.modules_to_save = sorted({*(lora.modules_to_save or ()), *whole_modules}) or None
        lora.inference_mode, lora.init_lora_weights = False, True
    else:
        lora = _new_lora_config(config, skeleton, whole_modules)
    lora.base_model_name_or_path, lora.revision = config.model, config.revision
    # PEFT refuses to load expert adapters whose config names a dropout, though it only matters in training.
    lora.lora_dropout = 0.0 if skeleton.expert_count else config.lora_dropout
    if lora.modules_to_save:
        logger.warning(
            "The adapter will hold whole modules (%s). Some servers do not load those; `lorapipe merge` makes a model "
            "that they do.",
            ", ".join(lora.modules_to_save),
        )
    return lora


def read_lora_config(folder: Path) -> LoraConfig:
    try:
        if not (folder / "adapter_config.json").is_file():
            raise ValueError("it has no adapter_config.json")
        lora = PeftConfig.from_pretrained(str(folder))
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{folder} is not a PEFT adapter: {error}") from error
    if not isinstance(lora, LoraConfig):
        raise UserError(f"{folder} holds a {lora.peft_type.value} adapter, and only LoRA is supported.")
    unsupported = [field for field in _UNSUPPORTED_FIELDS if getattr(lora, field, None)]
    if lora.init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal"):
        unsupported.append(f"init_lora_weights = '{lora.init_lora_weights}', which changes the base model")
    if unsupported:
        raise UserError(f"The adapter in {folder} uses what lorapipe does not support: {', '.join(unsupported)}.")
    return lora


def _modules_to_save(config: Config, skeleton: Skeleton) -> list[str]:
    names = skeleton.text_modules()
    for wanted in config.modules_to_save:
        if not any(name.endswith(wanted) for name in names):
            leaves = {name.rpartition(".")[2] for name in names}
            raise UserError(f"modules_to_save: the model has no '{wanted}'.{did_you_mean(wanted, leaves)}")
    # A new token means nothing until its rows of the embedding and the head have been trained.
    for_new_tokens = ["embed_tokens", "lm_head"] if config.add_tokens else []
    return list(dict.fromkeys([*config.modules_to_save, *for_new_tokens]))


def _new_lora_config(config: Config, skeleton: Skeleton, whole_modules: list[str]) -> LoraConfig:
    """Targets are resolved to full names here, because PEFT would also adapt a vision tower, and does not apply
    `layers_to_transform` to experts or to 'all-linear'."""
    modules, parameters = _adaptable(skeleton)
    is_target = _target_test(config, skeleton, modules + parameters)

    def chosen(names: list[str]) -> list[str]:
        saved_whole = re.compile("|".join(rf"(^|\.){re.escape(name)}(\.|$)" for name in whole_modules) or "(?!)")
        return [
            n for n in names if is_target(n) and skeleton.is_in(n, config.layer_indices) and not saved_whole.search(n)
        ]

    target_modules, target_parameters = chosen(modules), chosen(parameters)
    if not target_modules and not target_parameters:
        raise UserError("target_modules, layers_to_transform and modules_to_save leave no module to adapt.")
    if target_parameters and config.use_dora:
        raise UserError(
            "PEFT has no DoRA for experts and routers. Name other modules, as in "
            "target_modules = ['q_proj', 'k_proj', 'v_proj', 'o_proj'], or drop use_dora."
        )
    rank, alpha = config.lora_rank, config.lora_alpha or config.lora_rank
    alpha = int(alpha) if alpha == int(alpha) else alpha
    # One adapter serves an expert's gate and up matrices; as in PEFT, it gets the rank of two unless named as one.
    is_doubled = "gate_up_proj" not in config.target_modules and any("gate_up_proj" in n for n in target_parameters)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        target_modules=_shortened(target_modules, skeleton),
        target_parameters=target_parameters or None,
        rank_pattern={r".*\.gate_up_proj": 2 * rank} if is_doubled else {},
        alpha_pattern={r".*\.gate_up_proj": 2 * alpha} if is_doubled else {},
        modules_to_save=whole_modules or None,
        use_dora=config.use_dora,
        use_rslora=config.use_rslora,
    )


def _adaptable(skeleton: Skeleton) -> tuple[list[str], list[str]]:
    """The names of the modules, and of the bare parameters, that can take an adapter."""
    modules, parameters = [], []
    for name, module in skeleton.text_modules().items():
        if isinstance(module, nn.Linear | nn.Embedding):
            modules.append(name)
        elif is_experts(module):
            parameters += [f"{name}.{projection}" for projection in PROJECTIONS]
        elif skeleton.is_router(name):
            parameters.append(f"{name}.weight")
    return modules, parameters


def _target_test(config: Config, skeleton: Skeleton, candidates: list[str]) -> Callable[[str], bool]:
    targets = config.target_modules
    if targets in ("all-linear", ("all-linear",), ()):
        return lambda name: skeleton.layer_of(name) is not None

    def matches(target: str, name: str) -> bool:
        names = [name, *aliases(name.removesuffix(".weight"))]
        if isinstance(targets, str) and not re.fullmatch(r"\w+", target):
            return any(re.fullmatch(target, alias) for alias in names)
        return any(f".{alias}".endswith(f".{target}") for alias in names)

    wanted = [targets] if isinstance(targets, str) else list(targets)
    try:
        unmatched = [target for target in wanted if not any(matches(target, name) for name in candidates)]
    except re.error as error:
        raise UserError(f"target_modules = '{targets}' is not a valid regular expression: {error}.") from error
    if unmatched:
        leaves = sorted({name.removesuffix(".weight").rpartition(".")[2] for name in candidates})
        message = (
            f"target_modules: the model has no {', '.join(map(repr, unmatched))}.{did_you_mean(unmatched[0], leaves)} "
            f"It has {', '.join(leaves)}."
        )
        # Lists that name the modules of several families are common, and PEFT takes them.
        if unmatched == wanted:
            raise UserError(message)
        logger.warning(message)
    return lambda name: any(matches(target, name) for target in wanted)


def _shortened(names: list[str], skeleton: Skeleton) -> list[str]:
    """Just the last parts, where they pick the same modules. PEFT would read some of them as naming experts."""
    leaves = {name.rpartition(".")[2] for name in names}
    picked = {name for name, _ in skeleton.model.named_modules() if name.rpartition(".")[2] in leaves}
    return sorted(leaves) if picked == set(names) and not skeleton.expert_count else names
