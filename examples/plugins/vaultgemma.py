"""An architecture as a plugin: VaultGemma.

In the config, set plugins = ['examples/plugins/vaultgemma.py'].
"""

from torch import Tensor

from lorapipe import CausalLMPipe


class VaultGemmaPipe(CausalLMPipe):
    """Stating the cap spares each chunk of logits a call of the model's `forward`."""

    model_types = ("vaultgemma",)

    def transform_logits(self, logits: Tensor) -> Tensor:
        cap = self.text_config.final_logit_softcapping
        return logits if cap is None else (logits / cap).tanh() * cap
