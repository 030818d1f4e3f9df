import pytest
import yaml

from lorapipe.config.schema.data import DatasetEntry
from lorapipe.dataloader import load_tokenizer, prepare_data
from lorapipe.dataloader.axolotl import read_axolotl
from lorapipe.dataloader.chat.named import template_text
from lorapipe.distributed.ranks import Ranks
from lorapipe.errors import UserError
from tests.dataloader.support import chat, reply, report_of, user
from tests.support.tiny import CHATML, byte_tokenizer

END = "<|im_end|>"
CHATS = {"path": "a.jsonl", "type": "chat_template"}
GEMMA_LIKE = CHATML.replace("<|im_start|>", "<start_of_turn>")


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
        ({"type": "chat_template", "roles_to_train": []}, "roles_to_train"),
        ({"type": "chat_template", "roles_to_train": ["gpt"], "roles": {"user": ["gpt"]}}, "roles_to_train"),
        ({"type": "chat_template", "train_on_eos": "last"}, "train_on_eos: 'last' is not supported"),
        ({"type": "chat_template", "train_on_eot": "none"}, "train_on_eot: 'none' is not supported"),
        ({"type": "chat_template", "message_field_training": "keep"}, "message_field_training: 'keep'.*Rename"),
        ({"type": "chat_template", "message_field_training_detail": "spans"}, "training_detail: 'spans'"),
        ({"type": "chat_template", "field_thinking": "notes"}, "field_thinking: 'notes'"),
        ({"type": "chat_template", "drop_system_message": True}, "'drop_system_message' is not supported"),
        ({"type": "chat_template", "split_thinking": True}, "'split_thinking' is not supported"),
        ({"type": "chat_template", "message_property_mappings": {"weight": "w"}}, "not 'weight'"),
        ({"type": "chat_template", "feild_messages": "talk"}, "Did you mean 'field_messages'"),
        ({"type": "chat_template", "chat_template": "vicuna"}, "'vicuna' is unknown. Use"),
        ({"type": "chat_template", "chat_template": "qwen25"}, "Did you mean 'qwen_25'"),
        ({"type": "chat_template", "chat_template": "jinja"}, "needs chat_template_jinja"),
        ({"path": "json", "data_files": "a.jsonl", "split": "train[:10%]"}, "takes a slice"),
        ({"path": "json", "data_files": {"test": "a.jsonl"}}, "no split 'train'"),
        ({"path": "a.txt", "type": "completion", "ds_type": "json"}, "running text"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(space, dataset, message):
    with pytest.raises(UserError, match=f"data.yml, dataset 1: .*{message}"):
        space.mix(entry(space, {"path": "a.jsonl", **dataset}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train_on_eos: all", "train_on_eos: 'all'"),
        ("roles_to_train: [user]", "roles_to_train"),
        ("field_messages: talk", "belongs to a dataset"),
        ("train_on_input: true", "Did you mean 'train_on_inputs'"),
        ("train_on_inputs: maybe", "train_on_inputs: 'maybe' cannot be read"),
        ("val_set_size: 0,05", "val_set_size: '0,05' cannot be read"),
        ("datasets: [{path: b.jsonl}]", "line 4: datasets is set twice"),
        ("  type: alpaca", "line 4: type is set twice"),
        ("```", "line 4: this is a Markdown fence"),
        ("\xa0\xa0field_messages: talk", "no-break space"),
        ("\tsplit: train", "line 4: .*not tabs"),
    ],
)
def test_a_line_that_would_change_what_is_trained_is_not_passed_over(space, text, message):
    with pytest.raises(UserError, match=f"data.yml.*{message}"):
        read(space, f"datasets:\n- path: a.jsonl\n  type: chat_template\n{text}\n")


def read(space, text, **keys):
    return read_axolotl(DatasetEntry(dataset_path=str(space.write("data.yml", text)), **keys))


def test_a_key_whose_job_is_done_elsewhere_is_named_with_what_does_it(space):
    file = read(space, "default_system_message: Be brief.\ndatasets: [{path: a.jsonl, type: chat_template}]")
    assert file.unused_keys == ("default_system_message (use a `system` column)",)


def test_values_keep_their_meaning(space):
    text = """
    train_on_inputs: "false"
    val_set_size: 1e-2
    learning_rate: 1
    learning_rate: 2
    sequence_len: 512
    datasets:
      - {path: me/set, type: alpaca, name: 007, revision: 1.10, data_files: {test: a.json}, split: "test[:5]"}
    """
    file = read(space, text, ignore_columns=["id"])
    (source,) = file.sources
    assert (source.train_on, source.subset, source.revision, file.val_set_size) == ("assistant", "007", "1.10", 0.01)
    assert (source.hub_files, source.split, source.ignore_columns) == (("a.json",), "train[:5]", ("id",))
    assert file.unused_keys == ("sequence_len (use sequence_len in [[datasets]])", "learning_rate")


def test_keys_that_say_what_is_done_anyway_are_accepted(space):
    turns = [user("Q"), reply("A", training=False), user("R"), {"role": "sage", "content": "B", "training": True}]
    space.write("sets/a.jsonl", [{"messages": turns}])
    keys = {"roles": {"assistant": ["sage"]}, "roles_to_train": ["sage", "assistant"], "train_on_eos": "turn"}
    keys |= {"message_field_training": "training", "field_thinking": "thinking", "drop_system_message": False}
    assert space.trained(space.mix(entry(space, CHATS | keys)).train) == [[f"B{END}"]]


def prepare_with(space, template, *entries, **keys):
    """The text of one conversation, for a model whose own template is `template`."""
    byte_tokenizer(template).save_pretrained(space.folder / "tokenizer")
    space.write("sets/a.jsonl", [chat("Q", "A")])
    config = space.config(*entries, tokenizer=str(space.folder / "tokenizer"), **keys)
    space.tokenizer = load_tokenizer(config)
    return space.texts(prepare_data(config, space.tokenizer, Ranks()).train)


@pytest.mark.parametrize(
    ("name", "own", "start"), [("qwen3", CHATML, "<|im_start|>"), ("gemma3", GEMMA_LIKE, "<start_of_turn>")]
)
@pytest.mark.parametrize("place", ["top", "dataset", "toml"])
def test_the_models_own_template_stands_in_for_one_of_its_family(space, caplog, name, own, start, place):
    named = {key: {"chat_template": name} if key == place else {} for key in ("top", "dataset", "toml")}
    texts = prepare_with(space, own, entry(space, CHATS | named["dataset"], top=named["top"]), **named["toml"])
    assert texts == [f"{start}user\nQ{END}\n{start}assistant\nA{END}\n"]
    (notice,) = caplog.messages
    assert f"'{name}' is Axolotl's copy" in notice


@pytest.mark.parametrize(("own", "cause"), [(CHATML, "of another family"), (None, "the model has none")])
def test_a_template_of_another_family_is_refused_unless_the_config_names_one(space, own, cause):
    file = entry(space, CHATS, top={"chat_template": "gemma3"})
    with pytest.raises(UserError, match=f"data.yml: chat_template 'gemma3' is not built in.*{cause}"):
        prepare_with(space, own, file)
    assert prepare_with(space, own, file, chat_template="tulu")[0].startswith("<s><|user|>")


@pytest.mark.parametrize(("own", "start"), [(CHATML, "<|im_start|>user"), (None, "<s><|user|>")])
def test_a_fallback_is_for_a_model_with_no_template(space, own, start):
    file = entry(space, CHATS, top={"chat_template": "tokenizer_default_fallback_tulu"})
    assert prepare_with(space, own, file)[0].startswith(start)


def test_one_datasets_template_does_not_reach_a_dataset_that_asks_for_the_models(space):
    file = entry(space, CHATS | {"chat_template": "tulu"}, CHATS | {"chat_template": "tokenizer_default"})
    assert [text[:9] for text in prepare_with(space, CHATML, file)] == ["<s><|user", "<|im_star"]
