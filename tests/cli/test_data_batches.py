"""`lorapipe data` reports the batches that training uses."""

import pytest
from transformers import AutoConfig

from lorapipe.cli import build_parser
from tests.support.runs import write_config, write_rows
from tests.support.tiny import byte_tokenizer

SHAPE = {"vocab_size": 264, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DYNAMIC_ROPE = {"rope_scaling": {"type": "dynamic", "factor": 2, "original_max_position_embeddings": 16}}


@pytest.fixture
def audit(tmp_path, capsys):
    def audit(model, rows, **keys):
        dataset = {"dataset_path": write_rows(tmp_path / "rows.jsonl", [{"input_ids": row} for row in rows])}
        paths = {"model": model, "output_dir": tmp_path, "cache_dir": tmp_path / "cache", "datasets": [dataset]}
        config = write_config(tmp_path / "config.toml", paths | {"batch_size_tokens": 50} | keys)
        args = build_parser().parse_args(["data", "--config", str(config), "--debug_dataset", "0"])
        assert args.run(args) == 0
        return capsys.readouterr().out

    return audit


def shape_of(folder, model_type):
    AutoConfig.for_model(model_type, **SHAPE).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def test_a_model_that_cannot_pack_gets_padded_batches(audit, llama, tmp_path):
    rows = [[1] * 40, [2] * 10]  # End to end they fill one micro-batch, and padded they take two.
    assert "(1 micro-batches" in audit(llama, rows)
    assert "(2 micro-batches" in audit(shape_of(tmp_path / "bloom", "bloom"), rows)


def test_no_prefix_is_shared_where_rope_depends_on_the_length(audit, llama):
    rows = [[1] * 30 + [last] * 5 for last in (2, 3)]
    assert "(1 micro-batches" in audit(llama, rows)
    assert "(2 micro-batches" in audit(llama, rows, **DYNAMIC_ROPE)


def test_the_data_is_shown_even_if_training_would_stop(audit, llama, caplog):
    assert "1 row, 3 tokens" in audit(llama, [[1, 2, 3]], target_modules=["nothing"])
    assert "Training would stop" in caplog.text
