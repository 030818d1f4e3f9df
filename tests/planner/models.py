"""Models that exist only as a config.json, which is all that a plan needs."""

from transformers import AutoConfig

from tests.support.runs import write_rows
from tests.support.tiny import byte_tokenizer

LLAMA_3_70B = {
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    "tie_word_embeddings": False,
}
MIXTURES = {  # Transformers' defaults are these models'.
    "openai/gpt-oss-120b": {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
    "models/qwen4-moe": {"model_type": "qwen4_moe_text"},
}


def save_shape(folder, model_type="llama", **shape):
    AutoConfig.for_model(model_type, **shape).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def dataset_of(path, lengths, trained_share=1.0, prefix=0):
    """Rows of these lengths, which begin alike for `prefix` tokens and no more."""
    rows = []
    for index, length in enumerate(lengths):
        ids = [*[2] * prefix, index % 256, index // 256 % 256, *[1] * (length - prefix - 2)]
        untrained = round(length * (1 - trained_share))
        rows.append({"input_ids": ids, "labels": [-100] * untrained + ids[untrained:]})
    return {"dataset_path": str(write_rows(path, rows)), "dataset_type": "pretokenized", "sequence_len": max(lengths)}
