"""A conversation has the same ids and labels however it is written."""

import json
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorapipe.dataloader.chat.named import template_text
from lorapipe.dataloader.readers.record import Record
from lorapipe.dataloader.source import Source
from lorapipe.dataloader.tokenizing.encoder import Encoder, RowRules
from lorapipe.dataloader.tokenizing.tokenizer import ModelLimits
from lorapipe.errors import UserError
from tests.dataloader.dialects import DIALECTS, TOOLS, Call, Round, Talk, openai
from tests.dataloader.support import chat, reply, report_of, user
from tests.support.tiny import byte_tokenizer

END = "<|im_end|>"
DPO = {"rl": {"method": "dpo"}}
TEXT = st.text("ab 1\n\"'{}[]\\é水", min_size=1, max_size=12).map(str.strip).filter(bool)


@st.composite
def talks(draw):
    count = draw(st.integers(1, 3))
    certainly_trained = draw(st.integers(0, count - 1))
    rounds = []
    for number in range(count):
        names = draw(st.lists(st.sampled_from([tool["name"] for tool in TOOLS]), max_size=3))
        calls = [Call(f"c{number}{at}", name, {"query": draw(TEXT)}, draw(TEXT)) for at, name in enumerate(names)]
        trained = number == certainly_trained or draw(st.booleans())
        rounds.append(Round(draw(TEXT), tuple(calls), draw(st.just("") | TEXT), draw(TEXT), trained))
    return Talk(draw(st.just("") | TEXT), tuple(rounds))


@pytest.fixture(scope="module")
def encoder():
    rules = RowRules(ModelLimits(264, None, (258,)), None, None, False, None, date(2020, 1, 1))
    return Encoder(Source("rows"), rules, byte_tokenizer(template_text("chatml")))


def trained_by_hand(talk):
    for each in (each for each in talk.rounds if each.trained):
        calls = [json.dumps({"name": c.name, "arguments": c.arguments}, ensure_ascii=False) for c in each.calls]
        if calls:
            yield "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls) + END
        yield (f"<think>\n{each.reasoning}\n</think>\n\n" if each.reasoning else "") + each.answer + END


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(talk=talks())
def test_a_random_conversation_with_tools_and_flags_in_every_dialect(encoder, talk):
    usual = openai(talk)
    expected = encoder.tokenizer.apply_chat_template(usual["messages"], usual["tools"] or None, tokenize=False)
    for call in (call for each in talk.rounds for call in each.calls):
        expected = expected.replace(json.dumps(call.arguments), json.dumps(call.arguments, ensure_ascii=False))
    blocks = [encoder.encode(0, [Record(dialect.__name__, dialect(talk))]) for dialect in DIALECTS]
    first = blocks[0].blocks[0]
    assert encoder.tokenizer.decode(first.input_ids) == expected
    assert encoder.tokenizer.decode(first.labels[first.labels >= 0]) == "".join(trained_by_hand(talk))
    for dialect, encoded in zip(DIALECTS, blocks, strict=True):
        (block,) = encoded.blocks
        assert block.input_ids.tolist() == first.input_ids.tolist(), dialect.__name__
        assert block.labels.tolist() == first.labels.tolist(), dialect.__name__
        assert encoded.report.unused_columns == [], dialect.__name__


TWO_ROUNDS = [{"role": "system", "content": "S"}, user("Q1"), reply("A1"), user("Q2"), reply("A2")]


@pytest.mark.parametrize(
    "row",
    [
        {"system": "S", "query": "Q2", "response": "A2", "history": [["Q1", "A1"]]},
        {"system": "S", "prompt": "Q2", "completion": "A2", "history": [user("Q1"), reply("A1")]},
        {"System": "S", "Question": "Q2", "Answer": "A2", "History": '[{"user": "Q1", "bot": "A1"}]'},
        {"system": "S", "conversation": [{"human": "Q1", "assistant": "A1"}, {"human": "Q2", "assistant": "A2"}]},
        {"conversation": [{"system": "S", "input": "Q1", "output": "A1"}, {"input": "Q2", "output": "A2"}]},
        {"system_message": "S", "dialog": [["Q1", "A1"], ["Q2", "A2"]]},
        {"messages": TWO_ROUNDS[:-1], "response": "A2"},
        {"messages": [{"author": turn["role"], "text": turn["content"]} for turn in TWO_ROUNDS]},
    ],
)
def test_other_layouts_of_a_plain_conversation(space, row):
    data = space.prepare([row])
    assert data.fingerprint == space.prepare([{"messages": TWO_ROUNDS}]).fingerprint
    assert report_of(data).unused_columns == []


def parts(role, text):
    return {"role": role, "parts": [{"text": text}]}


ASKED = [user("Q1"), reply("A1"), user("Q2\n\nInput")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q2", "input": "Input", "history": [["Q1", "A1"]], "chosen": "Good", "rejected": "Bad"},
        {"question": "Q2", "context": "Input", "history": [["Q1", "A1"]], "chosen": "Good", "rejected": "Bad"},
        {"input": {"messages": ASKED}, "preferred_output": [reply("Good")], "non_preferred_output": [reply("Bad")]},
        {"messages": [*ASKED, reply("Good")], "chosen": "Good", "rejected": "Bad"},
        {"prompt": ASKED, "chosen_response": "Good", "rejected_response": "Bad"},
        {
            "contents": [parts("user", "Q1"), parts("model", "A1"), parts("user", "Q2\n\nInput")],
            "completions": [
                {"score": 0, "completion": parts("model", "Bad")},
                {"score": 1, "completion": parts("model", "Good")},
            ],
        },
    ],
)
def test_other_layouts_of_a_pair(space, row):
    data = space.mix(space.entry([row]), **DPO)
    usual = space.mix(space.entry([{"prompt": ASKED, "chosen": "Good", "rejected": "Bad"}]), **DPO)
    assert (data.fingerprint, report_of(data).unused_columns) == (usual.fingerprint, [])


def test_a_rejected_response_beside_messages_makes_a_pair_when_pairs_are_asked_for(space):
    row = {**chat("Q", "Good"), "rejected_response": "Bad"}
    data = space.mix(space.entry([row], dataset_type="preference"), **DPO)
    assert space.trained(data.train) == [[f"Good{END}"], [f"Bad{END}"]]
    assert report_of(space.prepare([row])).unused_columns == ["rejected_response"]


def test_a_column_of_reasoning_is_part_of_the_reply(space):
    rows = [{"question": "Q", "reasoning": reasoning, "answer": "A"} for reasoning in ("Because.", "on")]
    data = space.mix(space.entry(rows), chat_template="chatml")
    assert space.trained(data.train) == [[f"<think>\nBecause.\n</think>\n\nA{END}"], [f"A{END}"]]


def test_unknown_columns_get_no_guessed_mapping(space):
    with pytest.raises(UserError, match=r"columns = \{prompt = '\.\.\.', completion = '\.\.\.'\}"):
        space.prepare([{"system": "S", "frage": "Q", "antwort": "A"}])
    with pytest.raises(UserError, match="'answer' or 'solution' could be the completion"):
        space.prepare([{"problem": "Q", "solution": "Long", "answer": "4"}])


def test_a_column_that_may_belong_in_the_prompt_is_asked_about(space):
    row = {"question": "Which?", "choices": ["Red", "Blue"], "answer": "Red"}
    with pytest.raises(UserError, match="'choices' may belong in the prompt"):
        space.prepare([row])
    data = space.prepare([row], columns={"input": "choices"})
    assert data.fingerprint == space.prepare([chat("Which?\n\nRed\n\nBlue", "Red")]).fingerprint


def test_a_context_that_the_prompt_already_quotes_comes_once(space):
    context = "The river is long and slow."
    data = space.prepare([{"prompt": f"{context} Is it?", "context": context, "completion": "Yes"}])
    assert data.fingerprint == space.prepare([chat(f"{context} Is it?", "Yes")]).fingerprint


def calling(*ids):
    return reply("", tool_calls=[{"id": id, "function": {"name": f"tool_{id}", "arguments": {}}} for id in ids])


def result(content, **names):
    return {"role": "tool", "content": content, **names}


def test_results_without_ids_follow_their_names_and_text_joins_the_call_after_it(space):
    messy = [reply("Wait."), calling("a", "b"), result("B", name="tool_b"), result("A", name="tool_a")]
    tidy = [{**calling("a", "b"), "content": "Wait."}, result("A"), result("B")]
    rows = [{"messages": [user("Q"), *turns, reply("Done.")]} for turns in (messy, tidy)]
    first, second = space.texts(space.mix(space.entry(rows), chat_template="chatml").train)
    assert first == second


@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        ([calling("a", "b"), result("A", tool_call_id="a"), result("C", tool_call_id="c")], "'c' answers no open call"),
        ([calling("a", "b"), result("B", tool_call_id="b")], "call 1 of a reply has no result"),
        ([calling("a"), {**calling("b"), "weight": 0}], "flagged differently"),
    ],
)
def test_calls_and_results_that_do_not_add_up_are_refused(space, turns, cause):
    with pytest.raises(UserError, match=cause):
        space.mix(space.entry([{"messages": [user("Q"), *turns, reply("Done.")]}]), chat_template="chatml")
