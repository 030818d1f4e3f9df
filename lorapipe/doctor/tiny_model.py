"""A tiny random model, an adapter and some rows, and what plain Transformers and PEFT make of them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig
from transformers.utils.logging import disable_progress_bar

from lorapipe.core.batch import IGNORED, MIN_SHARED_PREFIX, MicroBatch, Row, TokenSequence
from lorapipe.models.lora.peft_config import PEFT_PREFIX

VOCAB_SIZE = 256


@dataclass(frozen=True)
class Outcome:
    """Of one step."""

    loss: float
    grad_norm: float
    gradients: dict[str, Tensor]


@dataclass(frozen=True)
class TinyModel:
    model: Path
    adapter: Path
    layers: int
    micro_batches: tuple[MicroBatch, ...]

    @classmethod
    def write(cls, folder: Path, world_size: int, dtype: str) -> Self:
        """The weights are exact in `dtype`, so that a trial in it quantizes the same numbers as the reference."""
        layers = max(4, 2 * world_size)
        config = LlamaConfig(
            vocab_size=VOCAB_SIZE,
            hidden_size=128,
            intermediate_size=256,
            num_hidden_layers=layers,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=64,
            initializer_range=0.04,
        )
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config).to(getattr(torch, dtype)).float()
        config.save_pretrained(folder / "model")
        save_file(model.state_dict(), folder / "model/model.safetensors")  # `save_pretrained` writes on rank 0 only.
        # By default B starts at zero, which would hide the gradients of A.
        lora = LoraConfig(
            r=8, lora_alpha=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
        )
        get_peft_model(model, lora).save_pretrained(folder / "adapter", save_embedding_layers=False)
        return cls(folder / "model", folder / "adapter", layers, _micro_batches(count=2 * world_size + 1))

    def reference(self, *, quantized: bool) -> Outcome:
        """In float32 on the CPU, one row at a time, so that it shares no kernel with the GPUs."""
        disable_progress_bar()
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if quantized else None
        base = AutoModelForCausalLM.from_pretrained(
            self.model, dtype=torch.float32, attn_implementation="eager", device_map="cpu", quantization_config=nf4
        )
        # Outside training mode, bitsandbytes repacks its weights on some CPUs.
        model = PeftModel.from_pretrained(base, self.adapter, is_trainable=True, torch_device="cpu").train()
        sequences = [sequence for micro_batch in self.micro_batches for sequence in micro_batch.sequences]
        tokens, loss = sum(sequence.trained_tokens for sequence in sequences), 0.0
        for sequence in sequences:
            logits = model(input_ids=torch.from_numpy(sequence.input_ids)[None], use_cache=False).logits[0, :-1]
            term = F.cross_entropy(logits, torch.from_numpy(sequence.labels[1:]), reduction="sum") / tokens
            term.backward()
            loss += term.item()
        adapters = get_peft_model_state_dict(model, dict(model.named_parameters()), save_embedding_layers=False)
        gradients = {name.removeprefix(PEFT_PREFIX): parameter.grad for name, parameter in adapters.items()}
        return Outcome(loss, torch.nn.utils.get_total_norm(gradients.values()).item(), gradients)


def _micro_batches(count: int) -> tuple[MicroBatch, ...]:
    """Rows of unequal length, whose first third is not trained. A micro-batch's two rows begin alike."""
    generator = np.random.default_rng(0)
    micro_batches = []
    for place in range(count):
        prefix, rows = generator.integers(VOCAB_SIZE, size=MIN_SHARED_PREFIX), []
        for index in (2 * place, 2 * place + 1):
            ids = np.concatenate([prefix, generator.integers(VOCAB_SIZE, size=generator.integers(1, 50))])
            labels = np.where(np.arange(len(ids)) < len(ids) // 3, IGNORED, ids)
            rows.append(Row("doctor", index, (TokenSequence(ids, labels),)))
        micro_batches.append(MicroBatch(tuple(rows), (0, place)))
    return tuple(micro_batches)
