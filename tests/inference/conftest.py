import pytest

from tests.support.oracle import make_rows
from tests.support.runs import train, write_rows


@pytest.fixture(scope="session")
def trained(llama, tmp_path_factory):
    """A run that changed all that a command must follow: template, tokens, rope, window and quantization."""
    folder = tmp_path_factory.mktemp("trained")
    chats = [{"prompt": f"Count to {n}.", "completion": str(n)} for n in range(6)]
    keys = {
        "model": llama,
        "datasets": [{"name": "chats", "dataset_path": write_rows(folder / "chats.jsonl", chats), "eval_size": 2}],
        "eval_datasets": [{"name": "rows", "dataset_path": write_rows(folder / "rows.jsonl", make_rows())}],
        "chat_template": "llama3",
        "add_tokens": ["<|eot_id|>", *(f"<new{number}>" for number in range(8))],
        "rope_scaling": {"type": "yarn", "factor": 2},
        "load_in_4bit": True,
        "optimizer": {"lr": 0.01},
        "eval_before_first_step": True,
        "sample_prompts": ["Count to 9.", "Why?"],
        "sampling": {"temperature": 0, "max_new_tokens": 10},
    }
    return train(folder, keys)
