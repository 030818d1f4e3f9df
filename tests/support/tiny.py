"""Tiny random models and a tokenizer for them, built on the spot."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCAB_SIZE = 264
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "bos_token_id": 256,
    "eos_token_id": 258,
    "pad_token_id": None,
}


def byte_tokenizer(chat_template=CHATML):
    """One token a byte, then `<s>` (256), `<|im_start|>` (257) and `<|im_end|>` (258)."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>", chat_template=chat_template
    )


def with_lasting_state(model):
    """As initialized, Qwen3.5's recurrent state fades within a token. A leak between rows would then hardly show, and
    the gradient of the decay is a remainder so small that rounding decides its fifth digit."""
    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):
            parameter.data.sub_(5)
    return model


def save_tiny_model(folder, model_type="llama", **overrides):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **{**SHAPE, **overrides}))
    with torch.no_grad():
        # Norms start at one and biases at zero, where failing to load them would go unseen.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    with_lasting_state(model).save_pretrained(folder, max_shard_size="400KB")
    byte_tokenizer().save_pretrained(folder)
    return folder
