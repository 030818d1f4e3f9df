"""Which modules and parameters get adapters."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from torch import nn

from lorapipe.config import Config
from lorapipe.errors import UserError, did_you_mean
from lorapipe.models.features import Proof
from lorapipe.models.skeleton import Skeleton, aliases, is_linear, projections_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Targets:
    """What can take an adapter, by full name."""

    modules: list[str]
    parameters: list[str]
    defaults: set[str]
    """Those that `'all-linear'` stands for."""
    idle: set[str]
    """Linear modules on which an adapter would not train, or would not load in PEFT."""

    @classmethod
    def of(cls, skeleton: Skeleton, proof: Proof, *, adapts_routers: bool) -> "Targets":
        modules, parameters, defaults, idle = [], [], set(), set(proof.idle_linears)
        for name, module in skeleton.text_modules().items():
            # On a GPU, Mamba's fused kernel reads this matrix itself and never calls the module.
            if hasattr(module, "A_log") and hasattr(module, "D"):
                idle.add(f"{name}.out_proj")
            if isinstance(module, nn.Linear) and not is_linear(module):  # PEFT would wrap it as a plain linear layer.
                idle.add(name)
            if name in idle:
                continue
            if is_linear(module) or isinstance(module, nn.Embedding):
                own = [name]
                modules += own
            elif name in skeleton.experts and proof.features.experts:
                own = [f"{name}.{projection}" for projection in projections_of(module)]
                parameters += own
            elif name in skeleton.router_names and "weight" in dict(module.named_parameters(recurse=False)):
                own = [f"{name}.weight"]
                parameters += own
            else:
                continue
            is_left_out = isinstance(module, nn.Embedding) or (skeleton.is_router(name) and not adapts_routers)
            if skeleton.layer_of(name) is not None and not is_left_out:
                defaults.update(own)
        lost = _lost_by_peft(skeleton, [name for name in modules if name in defaults])
        return cls([name for name in modules if name not in lost], parameters, defaults - lost, idle | lost)

    def choose(self, config: Config, skeleton: Skeleton, whole_modules: list[str]) -> tuple[list[str], list[str]]:
        """The modules and the parameters that the config asks for."""
        is_target = self._target_test(config.target_modules)
        saved_whole = re.compile("|".join(rf"(^|\.){re.escape(name)}(\.|$)" for name in whole_modules) or "(?!)")

        def is_chosen(name: str) -> bool:
            is_spared = config.expert_lora_rank == 0 and name.rpartition(".")[0] in skeleton.experts
            is_allowed = skeleton.is_in(name, config.layer_indices) and not saved_whole.search(name)
            return is_target(name) and is_allowed and not is_spared

        modules, parameters = list(filter(is_chosen, self.modules)), list(filter(is_chosen, self.parameters))
        if not modules and not parameters:
            raise UserError("target_modules, layers_to_transform and modules_to_save leave no module to adapt.")
        if config.expert_lora_rank and not any(name.rpartition(".")[0] in skeleton.experts for name in parameters):
            logger.warning("expert_lora_rank has no effect: no experts are among the adapters' targets.")
        return modules, parameters

    def check_adapted(self, skeleton: Skeleton) -> None:
        """An `init_adapter` may have targets that this model cannot train."""
        usable = {*self.modules, *self.parameters}
        for target in adapted_layers(skeleton):
            if target not in usable and target.removesuffix(".weight") not in usable:
                raise UserError(f"The adapter has weights on {target}, where lorapipe cannot train one.")

    def _target_test(self, targets: str | tuple[str, ...]) -> Callable[[str], bool]:
        if targets in ("all-linear", ("all-linear",), ()):
            return self.defaults.__contains__

        def matches(target: str, name: str) -> bool:
            names = [name, *aliases(name.removesuffix(".weight"))]
            if isinstance(targets, str) and not re.fullmatch(r"\w+", target):
                return any(re.fullmatch(target, alias) for alias in names)
            return any(f".{alias}".endswith(f".{target}") for alias in names)

        wanted, candidates = [targets] if isinstance(targets, str) else list(targets), self.modules + self.parameters
        try:
            unmatched = [target for target in wanted if not any(matches(target, name) for name in candidates)]
        except re.error as error:
            raise UserError(f"target_modules = '{targets}' is not a valid regular expression: {error}.") from error
        if idle := sorted(name for name in self.idle if any(matches(target, name) for target in wanted)):
            logger.warning(
                "target_modules: %d modules get no adapter, such as %s. One there would not train, or not load.",
                len(idle),
                idle[0],
            )
        if unmatched:
            leaves = sorted({name.removesuffix(".weight").rpartition(".")[2] for name in candidates})
            message = (
                f"target_modules: the model has no {', '.join(map(repr, unmatched))}."
                f"{did_you_mean(unmatched[0], leaves)} It has {', '.join(leaves)}."
            )
            # Lists that name the modules of several families are common, and PEFT takes them.
            if unmatched == wanted:
                raise UserError(message)
            logger.warning(message)
        return lambda name: any(matches(target, name) for target in wanted)


def adapted_layers(skeleton: Skeleton) -> dict[str, LoraLayer]:
    """PEFT's layers, by the name of the module or parameter that each adapts."""
    found = {}
    for name, module in skeleton.model.named_modules():
        if isinstance(module, LoraLayer):
            leaf = f".{module.parameter_name}" if isinstance(module, ParamWrapper) else ""
            found[name.replace(".base_layer", "") + leaf] = module
    return found


def _lost_by_peft(skeleton: Skeleton, modules: list[str]) -> set[str]:
    """On loading, PEFT renames an adapter's tensors as if they were of an old checkpoint, and drops what then fits
    nowhere. That happens to the shared experts of Laguna, for one."""
    keys = {f"base_model.model.{name}.lora_A.weight": name for name in modules}
    tensors = dict.fromkeys(keys, torch.empty(0))
    loaded = convert_peft_adapter_state_dict_for_transformers(skeleton.model, LoraConfig(), tensors)
    return {name for key, name in keys.items() if key not in loaded}
