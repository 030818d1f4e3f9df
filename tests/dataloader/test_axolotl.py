import pytest
import yaml

from lorapipe.dataloader.chat.named import template_text
from lorapipe.errors import UserError
from tests.dataloader.support import reply, report_of, user

END = "<|im_end|>"


def entry(space, *datasets, top=None, **keys):
    path = space.write("sets/data.yml", yaml.safe_dump({**(top or {}), "datasets": list(datasets)}))
    return space.entry(path, dataset_type="axolotl", **keys)


def test_alpaca_has_its_own_prompt_and_long_rows_are_dropped(space):
    rows = [("Add", "1 2", "3"), ("Greet", "", "Hi"), ("Go on", "", "a" * 300)]
    space.write("sets/a.jsonl", [dict(zip(("instruction", "input", "output"), row, strict=True)) for row in rows])
    data = space.mix(entry(space, {"path": "a.jsonl", "type": "alpaca"}, sequence_len=300))
    with_input, without = space.texts(data.train)
    assert with_input.endswith(f"request.\n\n### Instruction:\nAdd\n\n### Input:\n1 2\n\n### Response:\n3{END}")
    assert "paired with an input" in with_input
    assert without.startswith("Below is an instruction that describes a task. Write")
    assert space.trained(data.train) == [[f"3{END}"], [f"Hi{END}"]]
    assert report_of(data).dropped == {"longer than sequence_len = 300": 1}


@pytest.mark.parametrize(
    "mapping",
    [
        {"message_field_role": "who", "message_field_content": "said"},
        {"message_property_mappings": {"role": "who", "content": "said"}},
    ],
)
def test_chat_with_field_mappings_and_a_template_that_exports_carry(space, mapping):
    space.write("sets/a.jsonl", [{"talk": [{"who": "client", "said": "Q"}, {"who": "gpt", "said": "A"}]}])
    dataset = {"path": "a.jsonl", "type": "chat_template", "field_messages": "talk", "roles": {"user": ["client"]}}
    file = entry(space, dataset | mapping, top={"chat_template": "tulu"})
    assert space.texts(space.mix(file).train) == [f"<s><|user|>\nQ\n<|assistant|>\nA{END}"]
    assert space.tokenizer.chat_template == template_text("tulu")
    assert space.texts(space.mix(file, chat_template="chatml").train)[0].startswith("<|im_start|>user")


def test_pairs_from_data_files(space):
    pair = {"prompt": "Q", "chosen": [user("Q"), reply("A")], "rejected": [user("Q"), reply("B")]}
    files = [str(space.write(name, [pair])) for name in ("one.json", "two.json")]
    dataset = {"path": "json", "data_files": files, "split": "train", "type": "orpo.chat_template"}
    data = space.mix(entry(space, dataset), rl={"method": "orpo"})
    assert space.trained(data.train) == [[f"A{END}"], [f"B{END}"]] * 2
    assert [row.index for row in data.train] == [0, 1]


def test_completion_keeps_documents_apart_and_val_set_size_wins(space):
    space.write("sets/a.jsonl", [{"body": "abcde"}, {"body": "fg"}])
    space.write("sets/b.jsonl", [{"instruction": "Q", "output": "A"}])
    text = {"path": "a.jsonl", "type": "completion", "field": "body"}
    assert space.texts(space.mix(entry(space, text, sequence_len=4)).train) == ["abcd", f"e{END}", f"fg{END}"]

    data = space.mix(entry(space, text, {"path": "b.jsonl", "type": "alpaca"}, top={"val_set_size": "1"}, eval_size=2))
    assert len(data.evals["dataset0"]) == 1
    assert sorted(row.index for rows in (data.train, data.evals["dataset0"]) for row in rows) == [0, 1, 2]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ({"type": "gpteacher"}, "type 'gpteacher' is not supported"),
        ({"type": {"field_instruction": "q"}}, "type .*field_instruction.* is not supported"),
        ({"type": "alpaca", "shards": 4}, "'shards' is not supported"),
        ({"type": "chat_template", "roles_to_train": ["user"]}, "roles_to_train"),
        ({"type": "chat_template", "chat_template": "jamba"}, "'jamba' is not built in"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(space, dataset, message):
    with pytest.raises(UserError, match=f"data.yml, dataset 1: .*{message}"):
        space.mix(entry(space, {"path": "a.jsonl", **dataset}))
