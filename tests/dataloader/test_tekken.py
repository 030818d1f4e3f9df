"""Mistral's Tekken tokenizers, in each form that a model's folder has them."""

import base64
import json
import shutil
from importlib.resources import files

import pytest
from tokenizers import Regex, pre_tokenizers
from transformers import AutoTokenizer
from transformers.integrations.mistral import convert_tekken_tokenizer

from lorapipe.dataloader import load_tokenizer
from lorapipe.distributed.ranks import Ranks
from lorapipe.saver import ExportedTokenizer
from tests.dataloader.support import Workspace, reply, user

SPECIAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
TEMPLATE = (
    "<s>{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
# Tekken splits a number into digits. The pattern that some conversions got keeps them together.
DIGITS_APART, DIGITS_TOGETHER = r" ?\p{L}+|\p{N}|.", r" ?\p{L}+|\p{N}{1,3}|."
ONE, TWO, TWELVE = (len(SPECIAL) + rank for rank in (ord("1"), ord("2"), 256))


def write_tekken(folder, special=SPECIAL):
    pieces = [bytes([byte]) for byte in range(256)] + [b"12", b" a"]
    tekken = {
        "config": {"pattern": DIGITS_APART, "default_num_special_tokens": len(special), "version": "v3"},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)],
        "special_tokens": [
            {"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(special)
        ],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return folder / "tekken.json"


def write_wrong_conversion(tekken, template=TEMPLATE, size=0):
    tokenizer = convert_tekken_tokenizer(str(tekken), template)
    tokenizer.add_bos_token = True
    tokenizer.backend_tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(DIGITS_TOGETHER), "isolated")
    tokenizer.save_pretrained(tekken.parent)
    saved = json.loads((tekken.parent / "tokenizer.json").read_text())
    saved["model"]["vocab"] |= {f"unused{place}": place for place in range(len(tokenizer), size)}
    (tekken.parent / "tokenizer.json").write_text(json.dumps(saved))


@pytest.fixture
def space(tmp_path):
    (model := tmp_path / "model").mkdir()
    config = {"model_type": "mistral", "vocab_size": 131072, "transformers_version": "4.50.0"}
    (model / "config.json").write_text(json.dumps(config))
    return Workspace(tmp_path, model)


@pytest.mark.parametrize("form", ["tekken.json", "tokenizer.json", "both"])
def test_digits_are_split_and_a_reply_ends_in_eos(space, form):
    tekken = write_tekken(space.model)
    (space.model / "chat_template.jinja").write_text(TEMPLATE)
    if form != "tekken.json":
        # Transformers mends only tokenizers of Tekken's size.
        write_wrong_conversion(tekken, size=100_001 * (form == "tokenizer.json"))
    if form == "tokenizer.json":
        tekken.unlink()
    chats, text = (space.entry([row]) for row in ({"messages": [user("1"), reply("12")]}, {"text": "12"}))
    chat_row, text_row = (row.sequences[0] for row in space.mix(chats, text).train)
    assert chat_row.input_ids.tolist() == [1, 3, ONE, 4, ONE, TWO, 2]
    assert chat_row.labels.tolist() == [-100] * 4 + [ONE, TWO, 2]
    assert text_row.input_ids.tolist() == [1, ONE, TWO, 2]
    (export := space.folder / "export").mkdir()
    ExportedTokenizer(space.config(text), space.tokenizer, Ranks()).save_pretrained(export)
    assert AutoTokenizer.from_pretrained(export)("12").input_ids == [1, ONE, TWO]


def test_another_tokenizer_in_a_mistral_model_is_left_alone(space):
    tekken = write_tekken(space.model, [token.replace("INST", "ASK") for token in SPECIAL])
    write_wrong_conversion(tekken, size=100_001)
    tekken.unlink()
    assert load_tokenizer(space.config(space.entry("rows")))("12").input_ids == [1, TWELVE]


@pytest.mark.slow
@pytest.mark.parametrize("is_converted", [False, True])
def test_the_ids_are_those_of_mistral_common(space, is_converted):
    pytest.importorskip("mistral_common")
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.protocol.instruct.validator import ValidationMode
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    tekken = shutil.copy(files("mistral_common") / "data/tekken_240911.json", space.model / "tekken.json")
    if is_converted:
        write_wrong_conversion(tekken, template=None)
    messages = [user("Is 'The' iPhone's price 12345?"), reply("McDonald's says 987."), user("Sure?"), reply("No.")]
    theirs = MistralTokenizer.from_file(tekken, mode=ValidationMode.finetuning)
    (row,) = space.prepare([{"messages": messages}]).train
    expected = theirs.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
    assert row.sequences[0].input_ids.tolist() == expected
    assert space.trained([row]) == [["McDonald's says 987.</s>", "No.</s>"]]
