"""A field that could change what is trained is honoured or refused, and all others are reported as not read."""

import pytest

from lorapipe.errors import UserError
from tests.dataloader.support import chat, reply, report_of, user
from tests.support.tiny import byte_tokenizer

END = "<|im_end|>"
OFF = [
    *({key: 0} for key in ("weight", "loss_weight", "loss_scale", "step_loss_mask")),
    *({key: False} for key in ("loss", "train", "training", "trainable", "hasLoss")),
    *({key: True} for key in ("masked", "skip_loss")),
    {"weight": 0.0},
    {"Train": "FALSE"},
    {"weight": 1, "loss": False},
]


def corrected(**flags):
    return {"messages": [user("2 + 2?"), reply("Five.", **flags), user("Again."), reply("Four.")]}


def test_a_flagged_reply_is_read_but_not_trained(space):
    data = space.prepare([corrected(**flags) for flags in OFF])
    assert space.trained(data.train) == [[f"Four.{END}"]] * len(OFF)
    assert all("Five." in text for text in space.texts(data.train))
    assert report_of(data).unused_columns == []


def test_a_flag_holds_when_every_other_token_is_trained(space):
    row = corrected(weight=0)
    row["messages"][2]["train"] = False
    data = space.prepare([row], train_on="all")
    (text,) = space.texts(data.train)
    assert "|".join(*space.trained(data.train)) == text.replace(f"Five.{END}", "|").replace("Again.", "|")


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        (chat("Q", "A"), {}),
        ({"text": "A"}, {}),
        ({"input_ids": [1, 2]}, {}),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, {"rl": {"method": "dpo"}}),
    ],
)
def test_a_flagged_row_is_dropped_and_counted(space, row, keys):
    data = space.mix(space.entry([{**row, **flags} for flags in OFF] + [{**row, "weight": 1}]), **keys)
    assert data.fingerprint == space.mix(space.entry([row]), **keys).fingerprint
    assert report_of(data).dropped == {"flagged as not to be trained": len(OFF)}


def test_flags_in_a_csv_are_text(space):
    data = space.prepare(space.write("a.csv", "prompt,completion,weight\nQ,A,0\nQ,B,1\nQ,C,\nQ,D,0.0\n"))
    assert space.trained(data.train) == [[f"B{END}"], [f"C{END}"]]


def test_a_question_is_trained_only_where_a_flag_asks_for_it(space):
    rows = [{"messages": [{**user("Q"), **flags}, reply("A")]} for flags in ({"weight": 1}, {"train": True})]
    data = space.prepare(rows)
    assert space.trained(data.train) == [[f"A{END}"], ["Q", f"A{END}"]]
    assert sum(report_of(data).notes.values()) == 1


def detail(begin, end, train):
    return {"begin_offset": begin, "end_offset": end, "train": train}


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (reply("Hm, no. Oslo.", train_detail=[detail(0, 7, False), detail(8, 12, True)]), [f"Oslo.{END}"]),
        (reply("Oslo. Hm. Yes.", train_detail=[detail(0, 4, True), detail(10, 13, True)]), ["Oslo.", f"Yes.{END}"]),
        (reply([{"type": "text", "text": "Hm. ", "weight": 0}, {"type": "text", "text": "Oslo."}]), [f"Oslo.{END}"]),
        (reply([{"text": "Hm. "}, {"text": "Oslo.", "train": True}], train=False), [f"Oslo.{END}"]),
    ],
)
def test_flags_on_parts_of_a_reply(space, message, expected):
    assert space.trained(space.prepare([{"messages": [user("Q"), message]}]).train) == [expected]


def test_a_word_is_trained_with_the_space_that_its_token_takes_from_a_masked_part(space):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([" Oslo"])
    row = chat("Q", "Hm. Oslo.")
    row["messages"][1]["train_detail"] = [detail(0, 3, False), detail(4, 8, True)]
    assert space.trained(space.mix(space.entry([row]), tokenizer=tokenizer).train) == [[f" Oslo.{END}"]]


@pytest.mark.parametrize(
    ("row", "cause", "field"),
    [
        (corrected(weight=0.5), "must be 0 or 1", "messages[].weight"),
        ({**chat("Q", "A"), "sample_weight": 2}, "must be 0 or 1", "sample_weight"),
        ({**chat("Q", "A"), "loss_mask": [0, 1]}, "must be 0 or 1", "loss_mask"),
        (corrected(mask=True), "unclear", "messages[].mask"),
        ({**chat("Q", "A"), "exclude_from_sft": True}, "unclear", "exclude_from_sft"),
        ({**chat("Q", "A"), "label": False}, "KTO.*keeps only the liked rows", "label"),
        ({"instruction": "Q", "output": "A", "kto_tag": "false"}, "KTO", "kto_tag"),
        ({"prompt": "Q", "completion": "A", "feedback": "thumbs_down"}, "KTO", "feedback"),
        ({"input_ids": [1, 2], "label": False}, "KTO", "label"),
        (corrected(label=False), "KTO", "messages[].label"),
        ({**chat("<image>What?", "A"), "images": ["a.png"]}, "only text", "images"),
        ({"text": "A caption", "image_url": "a.png"}, "only text", "image_url"),
        ({"messages": [{**user("Q"), "audio": "a.wav"}, reply("A")]}, "only text", "messages[].audio"),
    ],
)
def test_what_cannot_be_honoured_is_refused_until_it_is_ignored_by_name(space, row, cause, field):
    with pytest.raises(UserError, match=f"line 1: .*{cause}") as refusal:
        space.prepare([row])
    assert f"ignore_columns = ['{field}']" in str(refusal.value)
    data = space.prepare([row], ignore_columns=[field])
    assert (len(data.train), report_of(data).unused_columns) == (1, [])


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "a.png"}},
        {"inlineData": {"data": "AA"}},
        {"image": {"format": "png"}},
    ],
)
def test_a_picture_among_the_parts_is_refused(space, part):
    with pytest.raises(UserError, match="only text can be trained on"):
        space.prepare([chat([part, {"type": "text", "text": "What?"}], "A")])


def test_skipping_keeps_only_the_liked_rows(space):
    rows = [{**chat("Q", "Right"), "label": True}, {**chat("Q", "Wrong"), "label": False}]
    assert space.trained(space.prepare(rows, on_bad_row="skip").train) == [[f"Right{END}"]]


def test_labels_that_are_classes_and_empty_media_are_harmless(space):
    assert len(space.prepare([{"text": "Dull.", "label": 0}]).train) == 1
    rows = [{"prompt": "Q", "completion": "0", "label": 0}, {**chat("Q", "A"), "images": [], "label": "negative"}]
    assert len(space.prepare(rows).train) == 2


def test_names_that_only_sound_like_flags_are_harmless(space):
    extras = {
        "skip_prompt_formatting": True,
        "used_in_training": True,
        "weight_kg": 70,
        "excluded": False,
        "mask": "User",
    }
    data = space.prepare([{"messages": [user("Q"), reply("A", thinking=False)], **extras}])
    assert data.fingerprint == space.prepare([chat("Q", "A")]).fingerprint
    assert report_of(data).unused_columns == sorted([*extras, "messages[].thinking"])


def test_every_field_that_is_not_read_is_reported(space):
    question = {**user([{"type": "text", "text": "Q", "cache_control": {"type": "ephemeral"}}]), "name": "Ann"}
    row = {"messages": [{"role": "system", "content": "S"}, question, reply("A", rating=4)], "system": "Other", "id": 7}
    assert report_of(space.prepare([row])).unused_columns == [
        "id",
        "messages[].content[].cache_control",
        "messages[].name",
        "messages[].rating",
        "system",
    ]


def test_a_field_that_the_template_reads_reaches_it(space):
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ m.name }}{% endfor %}"
    data = space.mix(space.entry([{"messages": [user("Q"), reply("A", name="Ann")]}]), chat_template=template)
    assert space.texts(data.train)[0].endswith("Ann")
    assert report_of(data).unused_columns == []


def test_masks_of_tokenized_rows_are_honoured(space):
    rows = [
        {"input_ids": [1, 2, 3], "loss_mask": [0, 1, 0], "position_ids": [0, 1, 2]},
        {"prompt_input_ids": [1], "input_ids": [2, 3]},
        {"prompt_input_ids": [1], "input_ids": [1, 2, 3]},
        {"input_ids": [1, 2, 3], "labels": [2, 3, -100]},
    ]
    data = space.prepare(rows)
    assert [row.sequences[0].input_ids.tolist() for row in data.train] == [[1, 2, 3]] * 4
    assert [row.sequences[0].labels.tolist() for row in data.train][:3] == [[-100, 2, -100], *[[-100, 2, 3]] * 2]
    assert report_of(data).notes == {"rows whose labels differ from their ids, as if they were already shifted": 1}


@pytest.mark.parametrize(
    "packing", [{"position_ids": [0, 1, 0, 1]}, {"seq_lengths": [2, 2]}, {"attention_mask": [1, 1, 2, 2]}]
)
def test_rows_that_are_already_packed_are_refused(space, packing):
    with pytest.raises(UserError, match="several sequences packed together"):
        space.prepare([{"input_ids": [1, 2, 3, 4], **packing}])
