"""Each format of row, and what becomes of rows that do not fit."""

import pytest
from pydantic import ValidationError
from tokenizers import processors

from lorapipe.dataloader import load_tokenizer
from lorapipe.dataloader.chat.named import template_text
from lorapipe.errors import UserError
from tests.dataloader.support import chat, reply, report_of, user
from tests.support.tiny import byte_tokenizer

DPO = {"rl": {"method": "dpo"}}
END = "<|im_end|>"


def chatml(*turns):
    return "".join(f"<|im_start|>{role}\n{content}{END}\n" for role, content in turns)


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"messages": [{"role": "system", "content": "S"}, user("Q\n\nI"), reply("7")]}, {}),
        ({"conversations": [{"from": "human", "value": "Q\n\nI"}, {"from": "gpt", "value": 7}], "system": "S"}, {}),
        ({"instruction": "Q", "input": "I", "output": "7", "system": "S", "text": "ignored"}, {}),
        ({"prompt": [user("Q\n\nI")], "completion": [reply("7")], "system": "S"}, {}),
        ({"q": "Q\n\nI", "a": 7, "s": "S", "prompt": "ignored"}, {"prompt": "q", "completion": "a", "system": "s"}),
        (
            {"t": [{"who": role, "said": text} for role, text in [("System", "S"), ("User", "Q\n\nI"), ("Bot", "7")]]},
            {"messages": "t", "role": "who", "content": "said"},
        ),
    ],
)
def test_every_shape_of_chat_gives_the_same_row(space, row, columns):
    data = space.prepare([row], columns=columns)
    assert space.texts(data.train) == [chatml(("system", "S"), ("user", "Q\n\nI"), ("assistant", "7"))]
    assert space.trained(data.train) == [[f"7{END}"]]


def test_replies_inside_a_prompt_are_not_trained(space):
    row = {"prompt": [user("Q1"), reply("A1"), user("Q2")], "completion": "A2", "origin": "web"}
    data = space.prepare([row])
    assert space.trained(data.train) == [[f"A2{END}"]]
    assert report_of(data).unused_columns == ["origin"]


def test_columns_choose_among_shapes_and_their_mistakes_are_named(space):
    row = {**chat("Q", "A"), "body": "Plain"}
    assert space.texts(space.prepare([row], columns={"text": "body"}).train) == [f"Plain{END}"]
    with pytest.raises(UserError, match=r"no column 'bodi'.*Did you mean 'body'"):
        space.prepare([row], columns={"text": "bodi"})
    with pytest.raises(ValidationError, match="Did you mean prompt = 'question'"):
        space.prepare([row], columns={"question": "prompt"})


HISTORY = [user("Q1"), reply("A1"), user("Q2")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": HISTORY, "chosen": "Good", "rejected": "Bad"},
        {"prompt": HISTORY, "chosen": [reply("Good")], "rejected": [reply("Bad")]},
        {"chosen": [*HISTORY, reply("Good")], "rejected": [*HISTORY, reply("Bad")]},
        {"prompt": "Q2", "chosen": [*HISTORY, reply("Good")], "rejected": [*HISTORY, reply("Bad")]},
        {
            "conversations": HISTORY,
            "chosen": {"from": "gpt", "value": "Good"},
            "rejected": {"from": "gpt", "value": "Bad"},
        },
    ],
)
def test_a_pair_trains_only_what_follows_its_prompt(space, row):
    data = space.mix(space.entry([row]), **DPO)
    prompt = [(turn["role"], turn["content"]) for turn in HISTORY]
    assert space.texts(data.train) == [chatml(*prompt, ("assistant", answer)) for answer in ("Good", "Bad")]
    assert space.trained(data.train) == [[f"Good{END}"], [f"Bad{END}"]]


def test_a_pair_of_transcripts_is_split_between_words(space):
    data = space.mix(space.entry([{"chosen": "Human: Hi\nBot: Hello", "rejected": "Human: Hi\nBot: Hey"}]), **DPO)
    assert space.trained(data.train) == [[f" Hello{END}"], [f" Hey{END}"]]


def test_pairs_and_the_objective_must_agree(space):
    pair = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    with pytest.raises(UserError, match=r"need an \[rl\] table"):
        space.prepare([pair])
    with pytest.raises(UserError, match=r"\[rl\] needs preference pairs, and eval_dataset0"):
        space.mix(space.entry([pair]), eval_datasets=[space.entry([chat("Q", "A")])], **DPO)
    with pytest.raises(UserError, match=r"line 1 is a preference pair, and .*line 2 is not"):
        space.mix(space.entry([pair, chat("Q", "A")]), **DPO)


def test_documents_end_in_one_eos_and_the_tail_is_trained(space):
    data = space.prepare([{"text": "abcde"}, {"text": " "}, {"text": f"fg{END}\n"}, {"text": "hij"}], sequence_len=4)
    assert space.texts(data.train) == ["abcd", f"e{END}fg", f"{END}hij", f"j{END}"]
    assert space.trained(data.train) == [[text] for text in space.texts(data.train)]
    assert report_of(data).dropped == {"empty documents": 1}


def test_each_row_of_text_begins_with_the_bos_that_the_tokenizer_adds(space):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    entry = space.entry(space.write("a.txt", "<s>abcdef"), sequence_len=4)
    assert space.texts(space.mix(entry, tokenizer=tokenizer).train) == ["<s>abc", "<s>def", f"<s>{END}"]
    assert space.texts(space.mix({**entry, "max_rows": 2}, tokenizer=tokenizer).train) == ["<s>abc", "<s>def"]


def test_long_rows_are_cut_or_dropped_and_counted(space):
    rows = [chat("Q", "A"), chat("Q", "A" * 40), chat("Q" * 40, "A")]
    data = space.prepare(rows, sequence_len=30)
    assert space.trained(data.train) == [[f"A{END}"], ["A" * 10]]
    report = report_of(data)
    assert (report.truncated, report.replies_without_stop, data.longest_sequence) == (1, 1, 30)
    assert report.dropped == {"no trained token within sequence_len = 30": 1}
    assert report_of(space.prepare(rows, sequence_len=30, overlong="drop")).dropped == {
        "longer than sequence_len = 30": 2
    }
    with pytest.raises(UserError, match=r"none of its 3 rows is left .*no trained token within sequence_len = 5"):
        space.prepare(rows, sequence_len=5)


@pytest.mark.parametrize(
    ("keys", "length"),
    [({}, 512), ({"max_position_embeddings": 600}, 600), ({"rope_scaling": {"type": "yarn", "factor": 16}}, 4096)],
)
def test_the_default_length_follows_the_context(space, keys, length):
    assert space.mix(space.entry([{"text": "a" * 5000}]), **keys).longest_sequence == length


def test_pretokenized_rows_are_used_as_they_are(space):
    rows = [
        {"input_ids": [1, 2, 3], "labels": [-100, 9, 3]},
        {"input_ids": [4, 5], "labels": [-100, -100]},
        {"input_ids": [6, 7, 0], "attention_mask": [1, 1, 0]},
        {"input_ids": [8] * 600},
    ]
    sequences = [row.sequences[0] for row in space.prepare(rows).train]
    assert [sequence.input_ids.tolist() for sequence in sequences] == [[1, 2, 3], [4, 5], [6, 7], [8] * 600]
    assert [sequence.labels.tolist() for sequence in sequences] == [[-100, 9, 3], [-100, -100], [6, 7], [8] * 600]
    assert len(space.prepare(rows, sequence_len=100).train) == 3
    assert len(space.prepare(rows, max_rows=2).train) == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 264]}, "token id 264 is outside the model's vocabulary of 264"),
        ({"input_ids": [1, -1]}, "token id -1 is outside"),
        ({"input_ids": [1, 2**32 + 1]}, "token id 4294967297 is outside"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "label -1 is outside"),
        ({"input_ids": [1, 2], "labels": [1]}, "'labels' has 1 entries"),
        ({"input_ids": [1, 2.5]}, "whole numbers"),
        ({"input_ids": [[1], [2, 3]]}, "whole numbers"),
        ({"input_ids": []}, "no tokens"),
    ],
)
def test_bad_tokens_are_data_errors(space, row, message):
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        space.prepare([{"input_ids": [1, 2]}, row])


def test_added_tokens_grow_the_vocabulary_and_are_reported(space):
    added = [f"<new{number}>" for number in range(8)]
    data = space.mix(space.entry([chat("Q", "<new7>")]), add_tokens=added)
    assert data.special_token_ids == [257, 258, 266]
    assert data.stop_token_ids == [258]


def test_the_tokenizer_carries_the_template_that_is_trained(space):
    entry, own = space.entry([chat("Q", "A")]), "{{ messages }}"
    files = [str(space.write(f"{encoding}.jinja", own.encode(encoding))) for encoding in ("utf-8", "utf-16")]
    for given, text in [("tulu", template_text("tulu")), (own, own), *((file, own) for file in files)]:
        assert load_tokenizer(space.config(entry, chat_template=given)).chat_template == text
    with pytest.raises(UserError, match="Did you mean 'chatml'"):
        load_tokenizer(space.config(entry, chat_template="chatlm"))
    with pytest.raises(UserError, match="tokenizer = "):
        load_tokenizer(space.config(entry, tokenizer=str(space.folder)))
