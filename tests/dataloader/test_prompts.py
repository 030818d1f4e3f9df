"""Prompts in each shape, and the reply that is left out of them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lorapipe.dataloader import load_tokenizer, read_prompts
from lorapipe.errors import UserError
from tests.support.in_process import make_config
from tests.support.runs import write_rows
from tests.support.tiny import byte_tokenizer

ASKED = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
QUESTION, ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}


def read(model, path, tokenizer=None, **keys):
    config = make_config(model, **keys)
    tokenizer = tokenizer or load_tokenizer(config)
    return [(tokenizer.decode(prompt.ids), prompt) for prompt in read_prompts(config, tokenizer, str(path))]


@pytest.mark.parametrize(
    ("row", "text", "reference"),
    [
        ({"prompt": "Why?", "id": 7, "text": "other"}, ASKED, None),
        ({"Question": "Why?"}, ASKED, None),
        ({"prompt": [QUESTION]}, ASKED, None),
        ({"messages": [QUESTION]}, ASKED, None),
        ({"prompt": ASKED}, ASKED, None),
        ({"question": "Why?", "answer": "So.", "label": False}, ASKED, "So."),
        ({"prompt": "Why?", "completion": "So."}, ASKED, "So."),
        ({"instruction": "Why?", "input": "", "output": "So."}, ASKED, "So."),
        ({"instruction": "Wh", "input": "y?"}, ASKED.replace("Why", "Wh\n\ny"), None),
        ({"prompt": "Why?", "chosen": "So.", "rejected": "No."}, ASKED, "So."),
        ({"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}]}, ASKED, "So."),
        ({"messages": [QUESTION, ANSWER] * 2}, f"{ASKED}So.<|im_end|>\n{ASKED}", "So."),
        ({"system": "Be.", "prompt": "Why?"}, f"<|im_start|>system\nBe.<|im_end|>\n{ASKED}", None),
        ({"text": "Once upon"}, "Once upon", None),
        ({"input_ids": [64, 65, 66]}, "abc", None),
        ({"input_ids": [64, 65, 66], "labels": [-100, 65, 66]}, "abc", None),
        ({"input_ids": [64, 65, 66, 67], "labels": [-100, 65, -100, 67]}, "abc", "d"),
    ],
    ids=str,
)
def test_a_row_gives_its_prompt_and_is_kept_as_given(llama, tmp_path, row, text, reference):
    ((found, prompt),) = read(llama, write_rows(tmp_path / "prompts.jsonl", [row]))
    assert found == text
    assert prompt.row == (row if reference is None else row | {"reference": reference})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("prompts.txt", "\ufeffWhy?\r\n\r\n Why?"),
        ("prompts.json", json.dumps(["Why?", "Why?"])),
        ("prompts.csv", "Prompt\nWhy?\n\nWhy?\n"),
        ("prompts.csv", "My prompts\nid;question\n1;Why?\n2;Why?\n"),
        ("prompts.parquet", None),
    ],
)
def test_each_kind_of_file_gives_the_same_prompts(llama, tmp_path, name, content):
    if content:
        (tmp_path / name).write_text(content)
    else:
        pq.write_table(pa.table({"prompt": ["Why?"] * 2, "scores": [[1, 2], [3]]}), tmp_path / name)
    found = read(llama, tmp_path / name)
    assert [text for text, _ in found] == [ASKED] * 2
    assert json.dumps(found[0][1].row)


def test_a_base_model_goes_on_from_the_bare_text(llama, tmp_path):
    path = write_rows(tmp_path / "prompts.jsonl", [{"ticket": "Why?"}])
    ((text, _),) = read(llama, path, byte_tokenizer(None), sampling={"columns": {"prompt": "ticket"}})
    assert text == "Why?"


def test_an_ignored_column_stays_out_of_the_prompt_and_in_the_row(llama, tmp_path):
    row = {"prompt": "Why?", "context": "Because."}
    path = write_rows(tmp_path / "prompts.jsonl", [row])
    assert "Because." in read(llama, path)[0][0]
    ((text, prompt),) = read(llama, path, sampling={"ignore_columns": ["context"]})
    assert (text, prompt.row) == (ASKED, row)


def test_the_stop_tokens_are_the_templates_and_the_context_caps_the_reply(llama, tmp_path):
    path = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "y" * 300}])
    ((_, in_pieces),) = read(llama, path, chat_template="llama3")
    ((_, as_token),) = read(llama, path, chat_template="llama3", add_tokens=["<|eot_id|>"])
    assert (in_pieces.stop_ids, in_pieces.stop_texts) == ({258}, ("<|eot_id|>",))
    assert (as_token.stop_ids, as_token.stop_texts) == ({258, 259}, ())
    assert as_token.total_tokens == 512


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps({"prompt": "y" * 600}), "line 1: the prompt leaves no room .* context of 512 tokens"),
        ('{"prompt": "Why?"}\n{"prompt": ', "line 2: .*JSON"),
        ('{"prompt": " "}', "line 1: the prompt is empty"),
        ('{"messages": [{"role": "assistant", "content": "So."}]}', "line 1: the prompt is empty"),
        ('{"ticket": "Why?"}', r"columns = \{prompt = '...'\}.*belongs in \[sampling\]"),
        ('{"question": "Why?", "choices": ["a"]}', "'choices' may belong in the prompt"),
        ('{"input_ids": [1, 999]}', "999 is outside the model's vocabulary"),
        ("", "holds no prompts"),
    ],
)
def test_a_bad_prompt_is_named_with_its_cause(llama, tmp_path, content, message):
    (tmp_path / "prompts.jsonl").write_text(content)
    with pytest.raises(UserError, match=message):
        read(llama, tmp_path / "prompts.jsonl")
