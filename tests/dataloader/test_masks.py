"""Which tokens of a conversation are trained, on the real templates that TRL ships."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import processors
from transformers import ByT5Tokenizer

from lorapipe.core.batch import IGNORED
from lorapipe.dataloader.chat.named import NAMES, template_text
from lorapipe.errors import UserError
from tests.dataloader.support import chat, reply, report_of, user
from tests.support.tiny import CHATML, byte_tokenizer, save_tiny_model

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
MARKER = re.compile(
    r"<[|\uff5c][\w\u2581\"]+[|\uff5c]?>|<\w+\|>|<\w+_of_\w+>|</?(?:think|tool_call|assistant)>|\[/?[A-Z_]{4,}\]"
)
THREE_REPLIES = [user("Q1"), reply("A1"), user("Q2"), reply("A2"), user("Q3"), reply("A3")]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}},
    },
}


def call(arguments):
    return {"type": "function", "function": {"name": "weather", "arguments": arguments}}


def tool_talk(arguments, content=""):
    result = {"role": "tool", "name": "weather", "content": "RESULT"}
    return {
        "messages": [user("Q1"), reply(content, tool_calls=[call(arguments)]), result, reply("A1")],
        "tools": [WEATHER],
    }


def tokenizer_for(template):
    if "{" not in template:
        template = template_text(template[1:]) if template[0] == "=" else (TEMPLATES / f"{template}.jinja").read_text()
    tokenizer = byte_tokenizer(template)
    tokenizer.add_special_tokens({"eos_token": "</s>"})
    tokenizer.add_tokens(sorted(set(MARKER.findall(template))), special_tokens=True)
    return tokenizer


@pytest.fixture(scope="module")
def roomy_model(tmp_path_factory):
    shape = {"vocab_size": 400, "max_position_embeddings": 8192, "eos_token_id": 259, "num_hidden_layers": 1}
    return save_tiny_model(tmp_path_factory.mktemp("roomy"), **shape)


@pytest.fixture
def prepare(space, roomy_model):
    space.model = roomy_model

    def prepare(template, *rows, **keys):
        tokenizer = tokenizer_for(template) if isinstance(template, str) else template
        return space.mix(space.entry(list(rows), **keys), tokenizer=tokenizer)

    return prepare


@pytest.mark.parametrize(
    ("template", "inner", "last"),
    [
        ("qwen2_5", "{}<|im_end|>", None),
        ("llama3_1", "{}<|eot_id|>", None),
        ("llama3_training", "{}<|eot_id|>", None),
        ("mistral", " {}</s>", None),
        ("gemma3", "{}<end_of_turn>", None),
        ("phi3", "{}<|end|>", None),
        ("cohere2", "{}<|END_RESPONSE|><|END_OF_TURN_TOKEN|>", None),
        ("qwen3", "{}<|im_end|>", "<think>\n\n</think>\n\n{}<|im_end|>"),
        ("olmo3_instruct", "{}<|im_end|>", "{}</s>"),
        ("gptoss", "<|channel|>final<|message|>{}<|end|>", "<|channel|>final<|message|>{}<|return|>"),
        ("glm4moe", "\n<think></think>\n{}<|user|>", None),
        ("glm4_7", "{}<|user|>", None),
        ("=chatml", "{}<|im_end|>", None),
        ("=llama3", "{}<|eot_id|>", None),
        ("=tulu", "{}</s>", None),
        ("=alpaca", "{}</s>", None),
    ],
)
def test_the_replies_and_their_stop_tokens_are_trained_whatever_they_quote(space, prepare, template, inner, last):
    tokenizer = tokenizer_for(template)
    quoted = tokenizer.apply_chat_template([user("x"), reply("y")], tokenize=False, add_generation_prompt=True)
    quoted = re.sub(r"</?think>|<\|channel\|>", "", quoted)[-200:].strip() + " z"
    tricky = [user("Say A1"), reply("A1"), user(quoted), reply(quoted), user("A3"), reply("A3")]
    data = prepare(tokenizer, {"messages": THREE_REPLIES}, {"messages": tricky})

    for messages, row, trained in zip((THREE_REPLIES, tricky), data.train, space.trained(data.train), strict=True):
        forms = (inner, inner, last or inner)
        assert trained == [form.format(turn["content"]) for form, turn in zip(forms, messages[1::2], strict=True)]
        unwritten = tokenizer.encode("<|user|>") if template.startswith("glm") else []
        assert row.sequences[0].input_ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"] + unwritten
    stops = {re.findall(r"<[^<]+>$", form)[0] for form in (inner, last or inner)}
    assert set(tokenizer.convert_ids_to_tokens(data.stop_token_ids)) == stops
    assert report_of(data).replies_without_stop == 0


def test_every_template_that_trl_ships_trains_each_reply_and_no_question(space, prepare):
    """Where a template marks its own generated text, that is a second opinion: it may add headers and white space."""
    names = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
    assert len(names) > 100
    in_parts = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in THREE_REPLIES]
    for name in names:
        data = prepare(name, {"messages": THREE_REPLIES})
        (trained,) = space.trained(data.train)
        assert [re.findall(r"[QA]\d", run) for run in trained] == [["A1"], ["A2"], ["A3"]], name
        assert sum(report_of(data).stop_tokens.values()) == 3, name

        is_marked = "endgeneration" in space.tokenizer.chat_template
        messages = in_parts if name.startswith(("idefics", "llava", "smolvlm")) else THREE_REPLIES
        own = space.tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=is_marked)
        (sequence,) = data.train[0].sequences
        assert sequence.input_ids[: len(own["input_ids"])].tolist() == own["input_ids"], name
        if is_marked:
            beyond = [label for label, mark in zip(sequence.labels, own["assistant_masks"], strict=False) if not mark]
            beyond = [label for label in beyond if label != IGNORED and label not in data.stop_token_ids]
            assert not space.tokenizer.decode(beyond).strip(), name


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "weather", "arguments": {"city": "CITY"}}\n</tool_call><|im_end|>'),
        ("=chatml", '<tool_call>\n{"name": "weather", "arguments": {"city": "CITY"}}\n</tool_call><|im_end|>'),
        ("llama3_1", '{"name": "weather", "parameters": {"city": "CITY"}}<|eot_id|>'),
        ("=llama3", '{"name": "weather", "parameters": {"city": "CITY"}}<|eot_id|>'),
        ("mistral_medium_3_5", '[TOOL_CALLS]weather[ARGS]{"city": "CITY"}</s>'),
        ("gemma4", '<|tool_call>call:weather{city:<|"|>CITY<|"|>}<tool_call|><|tool_response>'),
        ("gptoss", ' to=functions.weather<|channel|>commentary json<|message|>{"city": "CITY"}<|call|>'),
        (
            "glm4moe",
            "\n<think></think>\n<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>CITY</arg_value>\n</tool_call>"
            "<|observation|>",
        ),
    ],
)
def test_a_tool_call_is_trained_through_its_stop_token_even_if_it_quotes_it(space, prepare, template, expected):
    stop = re.findall(r"<[^<]+>$", expected)[0]
    ends_with_call = {"messages": tool_talk({"city": "CITY"})["messages"][:2], "tools": [WEATHER]}
    rows = [tool_talk({"city": "CITY"}), tool_talk({"city": f"a{stop}b"}), ends_with_call]
    plain, quoting, last = space.trained(prepare(template, *rows).train)
    assert [plain[0]] == last == [expected]
    assert quoting[0] == expected.replace("CITY", f"a{stop}b")
    assert len(plain) == 2
    assert "A1" in plain[1]
    assert "RESULT" not in plain[1]


def test_every_way_of_writing_a_tool_call_renders_alike(space, prepare):
    arguments = {"city": "Oslo"}
    in_parts = tool_talk(arguments, content=[])
    in_parts["messages"][0] = user([{"type": "text", "text": "Q"}, {"type": "text", "text": "1"}])
    turns = [("human", "Q1"), ("function_call", json.dumps(call(arguments)["function"])), ("observation", "RESULT")]
    sharegpt = {
        "conversations": [{"from": role, "value": text} for role, text in [*turns, ("gpt", "A1")]],
        "tools": json.dumps([WEATHER["function"]]),
    }
    rows = [tool_talk(arguments), tool_talk(json.dumps(arguments)), tool_talk(arguments, None), in_parts, sharegpt]
    texts = space.texts(prepare("qwen2_5", *rows).train)
    assert texts == [space.tokenizer.apply_chat_template(rows[0]["messages"], [WEATHER], tokenize=False)] * 5


def test_a_template_that_needs_call_ids_and_text_arguments_gets_them(space, prepare):
    template = (
        "{% if tools %}[TOOLS]{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[RESULT]{{ m.content + ' for ' + m.tool_call_id }}[/RESULT]"
        "{% elif m.tool_calls %}[CALL]{% set c = m.tool_calls[0] %}"
        "{{ c.function.name + c.function.arguments + c.id[:0] }}</s>"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    row = tool_talk({"city": "Oslo"})
    row["messages"] = [user("Q0"), reply("A0"), *row["messages"]]
    assert space.trained(prepare(template, row).train) == [["A0</s>", '[CALL]weather{"city": "Oslo"}</s>', "A1</s>"]]


@pytest.mark.parametrize("row", [tool_talk({"city": "Oslo"}), {**chat("Q", "A"), "tools": [WEATHER]}])
def test_tool_data_is_refused_by_a_template_that_ignores_tools(prepare, row):
    with pytest.raises(UserError, match=r"line 1: .*leaves them out\. Set chat_template = 'chatml'"):
        prepare("smollm2", row, on_bad_row="skip")


def test_reasoning_is_trained_and_its_loss_is_counted(space, prepare):
    messages = [user("Q1"), reply("<think>T1</think>A1"), user("Q2"), reply("A2", reasoning="T2")]
    data = prepare("qwen3", {"messages": messages})
    assert space.trained(data.train) == [["A1<|im_end|>", "<think>\nT2\n</think>\n\nA2<|im_end|>"]]
    assert report_of(data).notes == {"replies whose reasoning the template leaves out": 1}


def test_what_the_generation_prompt_gives_is_not_trained(space, prepare):
    data = prepare("qwen3_thinking_2507", {"messages": [user("Q"), reply("A", reasoning_content="T")]})
    assert space.trained(data.train) == [["T\n</think>\n\nA<|im_end|>"]]


@pytest.mark.parametrize("template", ["qwen3", "llama3", "gemma3"])
def test_space_around_a_message_does_not_move_the_mask(space, prepare, template):
    data = prepare(template, {"messages": [user(" Q1 \n\n"), reply("A1"), user("\n"), reply("A2"), user("Q3")]})
    assert [run.partition("<")[0] for run in space.trained(data.train)[0]] == ["A1", "A2"]


def test_a_template_may_test_how_a_message_begins(space, prepare):
    messages = [user("Q"), reply("A1"), user("<tool_response>\nIt is sunny all over the city.\n</tool_response>")]
    messages[1]["reasoning_content"] = "T"
    (trained,) = space.trained(prepare("qwen3", {"messages": [*messages, reply("A2")]}).train)
    assert trained == ["<think>\nT\n</think>\n\nA1<|im_end|>", "<think>\n\n</think>\n\nA2<|im_end|>"]


def test_a_greeting_and_two_replies_in_a_row(space, prepare):
    messages = [reply("A0"), user("Q"), reply("A1"), reply("A2")]
    assert space.trained(prepare(CHATML, {"messages": messages}).train) == [[f"A{n}<|im_end|>" for n in range(3)]]


def test_a_template_with_no_generation_prompt_or_with_one_always(space, prepare):
    body = CHATML.partition("{% if add_generation_prompt")[0]
    for template in (body, body + "{{ '<|im_start|>assistant\n' }}"):
        data = prepare(template, {"messages": THREE_REPLIES})
        assert space.trained(data.train) == [["A1<|im_end|>", "A2<|im_end|>", "A3<|im_end|>"]]


def test_a_header_spaced_otherwise_in_the_prompt_is_not_trained(space, prepare):
    template = CHATML.replace("{% if add_generation_prompt %}", "{% if add_generation_prompt %}  ")
    assert space.trained(prepare(template, chat("Q", "A")).train) == [["A<|im_end|>"]]


def test_a_marker_that_opens_every_turn_is_no_stop_token(space, prepare):
    template = (
        "{% for m in messages %}<|open|><|{{ m.role }}|>{{ m.content }}<|close|>{% endfor %}"
        "<|open|><|assistant|>{{ '<|hint|>' if add_generation_prompt }}{# <|user|> #}"
    ).replace("{{ m.content }}", "{{ '<|hint|>' if m.role == 'assistant' }}{{ m.content }}")
    assert space.trained(prepare(template, chat("Q", "A")).train) == [["A<|close|>"]]


def test_a_template_that_writes_a_calls_id_in_place_of_its_name(space, prepare):
    template = CHATML.replace("{{ message.content }}", "{{ message.content }}{% for c in message.tool_calls %}CALL")
    template = "{{ tools }}" + template.replace("CALL", "{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}")
    (trained,) = space.trained(prepare(template, tool_talk({"city": "Oslo"})).train)
    assert trained == ['functions.weather:0{"city": "Oslo"}<|im_end|>', "A1<|im_end|>"]


def test_the_date_that_a_template_writes_is_reported_and_can_be_fixed(space, prepare):
    first = prepare("llama3_2", chat("Q", "A"))
    entry, tokenizer = space.entry([chat("Q", "A")]), space.tokenizer
    again = space.mix(entry, tokenizer=tokenizer, chat_template_date=report_of(first).template_date)
    assert again.fingerprint == first.fingerprint
    earlier = space.mix(entry, tokenizer=tokenizer, chat_template_date="2001-02-03")
    assert "Today Date: 03 Feb 2001" in space.texts(earlier.train)[0]


def test_a_header_that_counts_the_turns(space, prepare):
    template = (
        "{% for m in messages %}{{ m.role }} {{ loop.index }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant {{ messages | length + 1 }}: {% endif %}"
    )
    assert space.trained(prepare(template, {"messages": THREE_REPLIES}).train) == [["A1</s>", "A2</s>", "A3</s>"]]


def test_replies_without_a_stop_token_are_counted(space, prepare):
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    plain += "{{ 'assistant: ' if add_generation_prompt }}"
    data = prepare(plain, {"messages": THREE_REPLIES})
    assert space.trained(data.train) == [["A1", "A2", "A3"]]
    assert report_of(data).replies_without_stop == 3

    data = prepare(byte_tokenizer(template_text("llama3")), chat("Q", "A"))
    assert space.trained(data.train) == [["A<|eot_id|>"]]
    assert (report_of(data).replies_without_stop, data.stop_token_ids) == (1, [])


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (CHATML.replace("message.content", "message.content[:12]"), "leaves out or cuts message 1"),
        (CHATML.replace("{{ message.content", "{{ message.content | count }}{{ message.content"), "rewrites"),
        (CHATML.replace("message.content", "message.content | upper"), "leaves out the text"),
        (
            CHATML.replace(">assistant\n{% endif", ">bot\n{% endif").replace(
                "{% if add_generation_prompt %}<|im_start|>", "{% if add_generation_prompt %}"
            ),
            "prompts for a reply with",
        ),
        ("{% for message in messages %}", "fails with"),
    ],
)
def test_where_it_cannot_be_sure_it_says_why(prepare, template, cause):
    with pytest.raises(UserError, match=cause):
        prepare(template, chat("A question of some length", "A"))


def test_a_system_message_that_the_template_drops_is_counted(prepare):
    template = CHATML.replace("in messages", "in messages if message.role != 'system'")
    data = prepare(template, {**chat("Q", "A"), "system": "S"})
    assert report_of(data).notes == {"system messages that the template leaves out": 1}


def test_bos_comes_once_and_an_eos_that_is_also_the_pad_token_is_trained(space, prepare):
    tokenizer = tokenizer_for("mistral")
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    data = prepare(tokenizer, chat("Q", "A"))
    assert space.texts(data.train) == ["<s> [INST] Q [/INST] A</s>"]
    assert space.trained(data.train) == [[" A</s>"]]


def test_a_tokenizer_without_offsets(space, prepare):
    tokenizer = ByT5Tokenizer(extra_ids=0, chat_template=template_text("tulu"))
    assert space.trained(prepare(tokenizer, chat("Qué?", "Sí")).train) == [["Sí</s>"]]


def test_train_on(space, prepare):
    row = {"messages": THREE_REPLIES}
    assert space.trained(prepare(CHATML, row, train_on="last").train) == [["A3<|im_end|>"]]
    everything = prepare(CHATML, row, train_on="all").train
    assert space.trained(everything) == [space.texts(everything)]
    weighted = {"messages": [user("Q1"), reply("A1", weight=0), user("Q2"), reply("A2", weight=1)]}
    assert space.trained(prepare(CHATML, weighted).train) == [["A2<|im_end|>"]]


def test_a_base_model_is_offered_the_named_templates(prepare):
    with pytest.raises(UserError, match="no chat template") as refusal:
        prepare(byte_tokenizer(chat_template=None), chat("Q", "A"))
    assert all(name in str(refusal.value) for name in ("chat_template", *NAMES))


FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\n<think>\n' if add_generation_prompt }}"
)
REASONED = [reply("<think>\nThought\n</think>\n\nAnswer"), reply("Answer", reasoning_content="Thought")]


@pytest.mark.parametrize("last", REASONED)
@pytest.mark.parametrize(
    ("template", "given", "expected"),
    [
        (FORGETFUL, "assistant\n<think>\n", "Thought\n</think>\n\nAnswer<|im_end|>"),
        ("qwen3_8", "assistant\n<think>\n", "Thought\n</think>\n\nAnswer<|im_end|>"),
        ("smollm2", "assistant\n", "<think>\nThought\n</think>\n\nAnswer<|im_end|>"),
        ("mistral", "[/INST]", " <think>\nThought\n</think>\n\nAnswer</s>"),
        ("mistral_medium_3_5", "[/INST]", "[THINK]Thought[/THINK]Answer</s>"),
        ("gemma4", "model\n", "<|channel>thought\nThought\n<channel|>Answer<turn|>"),
    ],
)
def test_the_last_reply_is_trained_as_the_model_will_write_it(space, prepare, template, given, expected, last):
    data = prepare(template, {"messages": [user("Q"), last]})
    assert space.trained(data.train) == [[expected]]
    assert given + expected in space.texts(data.train)[0]


@pytest.mark.slow
def test_every_template_that_trl_ships_trains_the_last_reasoning_once_and_counts_what_it_drops(space, prepare):
    for name in sorted(path.stem for path in TEMPLATES.glob("*.jinja")):
        rows = [{"messages": [user("Q1"), reply("A1", reasoning="Earlier"), user("Q2"), last]} for last in REASONED]
        data = prepare(name, *rows)
        for text, (*_, trained) in zip(space.texts(data.train), space.trained(data.train), strict=True):
            assert re.findall("Q2|Thought|Answer", trained) == ["Thought", "Answer"], name
            assert text.count("Thought") == 1, name
            assert text.rpartition("Q2")[2].count("</think>") <= 1, name
        lost = sum("Earlier" not in text for text in space.texts(data.train))
        assert report_of(data).notes["replies whose reasoning the template leaves out"] == lost, name


def test_a_second_call_that_the_template_drops_is_refused(prepare):
    row = tool_talk({"city": "Oslo"})
    row["messages"][1]["tool_calls"].append(call({"city": "Rome"}))
    with pytest.raises(UserError, match="leaves out a tool call of message 2"):
        prepare("gptoss", row)


@pytest.mark.parametrize("template", ["smollm2", "llama3", "gemma3", "mistral", "cohere2", "qwen3_5_think", "=alpaca"])
def test_a_prompt_that_is_already_in_the_template_is_used_as_it_is(space, prepare, template):
    tokenizer = tokenizer_for(template)
    prompt = tokenizer.apply_chat_template([user("Q")], tokenize=False, add_generation_prompt=True)
    ending = space.trained(prepare(tokenizer, chat("Q", "Answer")).train)[0][0].rpartition("Answer")[2]
    rows = [{"prompt": prompt, "completion": completion} for completion in ("A", f"A{ending}", f"A{ending}\n")]
    data = prepare(tokenizer, *rows, {"prompt": prompt.removeprefix("<s>"), "completion": "A"})
    assert space.texts(data.train) == [f"{prompt}A{ending}"] * 4
    assert space.trained(data.train) == [[f"A{ending}"]] * 4
    assert report_of(data).notes == {"prompts already in the chat template, used as they are": 4}


def test_a_completion_may_bring_the_header_and_another_template_is_reported(space, prepare):
    data = prepare(CHATML, {"prompt": "<|im_start|>user\nQ<|im_end|>\n", "completion": "<|im_start|>assistant\nA"})
    assert space.texts(data.train) == ["<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>"]
    assert space.trained(data.train) == [["A<|im_end|>"]]
    data = prepare(CHATML, {"prompt": "[INST] Q [/INST]", "completion": "A"})
    assert report_of(data).notes == {"rows whose text is already in another chat template": 1}


def test_a_reply_that_ends_in_the_stop_token_gets_no_second_one(space, prepare):
    assert prepare(CHATML, chat("Q", "A<|im_end|>\n")).fingerprint == prepare(CHATML, chat("Q", "A")).fingerprint


def test_a_row_may_set_the_templates_variables(space, prepare):
    row = {**chat("Q", "A"), "chat_template_kwargs": {"enable_thinking": False, "colour": "red"}}
    data = prepare("qwen3", row, chat("Q", "A"))
    assert space.trained(data.train) == [["A<|im_end|>"], ["<think>\n\n</think>\n\nA<|im_end|>"]]
    assert report_of(data).unused_columns == ["chat_template_kwargs.colour"]
