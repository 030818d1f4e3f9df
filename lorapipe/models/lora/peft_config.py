"""From the config to PEFT's."""

from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig

from lorapipe.config import Config
from lorapipe.errors import UserError, did_you_mean
from lorapipe.models.lora.targets import Targets
from lorapipe.models.skeleton import Skeleton, is_transposed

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


def lora_config_for(config: Config, skeleton: Skeleton, targets: Targets) -> LoraConfig:
    whole_modules = _modules_to_save(config, skeleton)
    if config.init_adapter:
        lora = read_lora_config(Path(config.init_adapter))
        lora.modules_to_save = sorted({*(lora.modules_to_save or ()), *whole_modules}) or None
        lora.inference_mode, lora.init_lora_weights = False, True
    else:
        lora = _new_lora_config(config, skeleton, targets, whole_modules)
    lora.base_model_name_or_path, lora.revision = config.model, config.revision
    # PEFT refuses to load expert adapters whose config names a dropout, though it only matters in training.
    lora.lora_dropout = 0.0 if skeleton.expert_count else config.lora_dropout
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
    for_new_tokens = skeleton.token_modules if config.add_tokens else []
    return list(dict.fromkeys([*config.modules_to_save, *for_new_tokens]))


def _new_lora_config(config: Config, skeleton: Skeleton, targets: Targets, whole_modules: list[str]) -> LoraConfig:
    """Targets are resolved to full names here, because PEFT would also adapt a vision tower, and does not apply
    `layers_to_transform` to experts or to 'all-linear'."""
    target_modules, target_parameters = targets.choose(config, skeleton, whole_modules)
    if target_parameters and config.use_dora:
        raise UserError(
            "PEFT has no DoRA for experts and routers. Name other modules, as in "
            "target_modules = ['q_proj', 'k_proj', 'v_proj', 'o_proj'], or drop use_dora."
        )
    rank, alpha = config.lora_rank, int_if_whole(config.lora_alpha or config.lora_rank)
    ranks, alphas = _expert_patterns(config, skeleton, target_parameters, alpha)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        target_modules=_shortened(target_modules, skeleton),
        target_parameters=target_parameters or None,
        rank_pattern=ranks,
        alpha_pattern=alphas,
        fan_in_fan_out=any(is_transposed(skeleton.model.get_submodule(name)) for name in target_modules),
        modules_to_save=whole_modules or None,
        use_dora=config.use_dora,
        use_rslora=config.use_rslora,
    )


def _expert_patterns(
    config: Config, skeleton: Skeleton, target_parameters: list[str], alpha: float
) -> tuple[dict[str, int], dict[str, float]]:
    """The ranks and alphas of the experts' adapters, where they are not everyone's."""
    rank = config.expert_lora_rank or config.lora_rank
    alpha *= (rank / config.lora_rank) ** (0.5 if config.use_rslora else 1)
    ranks, alphas = {}, {}
    for experts, _, projection in (name.rpartition(".") for name in target_parameters):
        # One adapter serves an expert's gate and up matrices; as in PEFT, it gets the rank of two unless named as one.
        times = 2 if projection == "gate_up_proj" and projection not in config.target_modules else 1
        if experts in skeleton.experts and (times, rank) != (1, config.lora_rank):
            pattern = rf".*\.{experts.rpartition('.')[2]}\.{projection}"
            ranks[pattern], alphas[pattern] = times * rank, int_if_whole(times * alpha)
    return ranks, alphas


def int_if_whole(number: float) -> Any:
    return int(number) if number == int(number) else number


def _shortened(names: list[str], skeleton: Skeleton) -> list[str]:
    """Just the last parts, where they pick the same modules. PEFT would read some of them as naming experts."""
    leaves = {name.rpartition(".")[2] for name in names}
    picked = {name for name, _ in skeleton.model.named_modules() if name.rpartition(".")[2] in leaves}
    return sorted(leaves) if picked == set(names) and not skeleton.expert_count else names
