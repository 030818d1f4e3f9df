"""Drawn tokens: their distribution, and what they do and do not depend on."""

import pytest
import torch

from lorapipe.config.schema.sampling import Sampling
from lorapipe.core.prompt import Prompt
from lorapipe.generation import Reply
from lorapipe.generation.sampler import Sampler
from tests.support.oracle import load_model
from tests.support.replies import PROMPTS, generate
from tests.support.tiny import byte_tokenizer

DRAWS = 6000
ALL_FILTERS = {"temperature": 0.6, "top_k": 30, "top_p": 0.8, "min_p": 0.2}


@pytest.fixture(scope="module")
def reference(llama, adapter):
    return load_model(llama, adapter)


def stock_distribution(model, prompt, temperature=1.0, temperature_last=False, top_k=0, **filters):
    settings = {"do_sample": True, "max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    first = 1.0 if temperature_last else temperature
    (scores,) = model.generate(torch.tensor([prompt]), temperature=first, top_k=top_k, **filters, **settings).scores
    return (scores[0].double() * first / temperature).softmax(dim=0)


def assert_drawn_from(tokens, distribution):
    """Pearson's test, with the rare tokens in one bin. A fair sampler fails it for one seed in a thousand."""
    counts, expected = torch.bincount(torch.tensor(tokens), minlength=len(distribution)), distribution * len(tokens)
    assert not counts[expected == 0].any(), "A token that the filters remove was drawn."
    bins = [(counts[at].sum(), expected[at].sum()) for at in (*(expected >= 5).nonzero(), expected < 5)]
    terms = torch.stack([(found - wanted) ** 2 / wanted for found, wanted in bins if wanted > 0])
    assert torch.special.gammaincc(torch.tensor((len(terms) - 1) / 2), terms.sum() / 2) > 1e-3


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 7},
        {"top_p": 0.4},
        {"min_p": 0.3},
        ALL_FILTERS,
        {"temperature": 3.0, "min_p": 0.3, "temperature_last": True},
    ],
    ids=str,
)
def test_tokens_follow_the_stock_distribution(reference, settings):
    prompt = Prompt(tuple(PROMPTS[0]), 1, frozenset())
    logits = reference(torch.tensor([prompt.ids])).logits[0, -1].detach().expand(DRAWS, -1)
    draws = Sampler(Sampling(**settings))(logits, [Reply(prompt, None, seed=0, row=row) for row in range(DRAWS)])
    tokens = [draw.token for draw in draws]
    assert_drawn_from(tokens, stock_distribution(reference, PROMPTS[0], **settings))
    with pytest.raises(AssertionError):
        assert_drawn_from(tokens, stock_distribution(reference, PROMPTS[0], **settings | {"temperature": 0.4}))


def test_the_command_draws_from_it_too(llama, adapter, reference, tmp_path):
    config = {"model": llama, "sampling": ALL_FILTERS | {"max_new_tokens": 1, "batch_size": 500}}
    replies = generate(tmp_path, config, "--adapter", adapter, prompts=PROMPTS[:1] * 1000)
    assert_drawn_from([token for (token,) in replies], stock_distribution(reference, PROMPTS[0], **ALL_FILTERS))


def test_a_reply_depends_on_neither_the_layout_nor_its_neighbours(llama, tmp_path):
    config = {"model": llama, "sampling": {"max_new_tokens": 12, "top_p": 0.9}}
    replies = generate(tmp_path / "one", config)
    assert replies[0] != replies[-1], "The same prompt in another row gets another reply."
    flags = ["--set", "sampling.batch_size=2", "--set", "sampling.cache_gib=2e-4"]
    others = [[7, 7, 7] if row % 3 == 1 else prompt for row, prompt in enumerate(PROMPTS)]
    found = generate(tmp_path / "three", config | {"pipeline_stages": 3}, *flags, prompts=others)
    assert [reply == before for reply, before in zip(found, replies, strict=True)] == [n % 3 != 1 for n in range(11)]


def test_no_stop_token_comes_before_min_new_tokens():
    reply, sampler = Reply(Prompt((1,), 9, frozenset([2])), None, seed=0, row=0), Sampler(Sampling(min_new_tokens=3))
    while not reply.is_finished:
        reply.append(*sampler(torch.tensor([[0.0, -99, 50]]), [reply])[0])
    assert (reply.ids, reply.log_probs) == ([0, 0, 0, 2], [-50, -50, -50, 0])


def test_each_of_the_five_numbers_changes_the_seed():
    prompt, start = Prompt((1, 2), 4, frozenset()), {"seed": 0, "row": 0, "sample": 0, "step": 0}
    replies = [Reply(prompt, None, **start | change) for change in ({}, {}, *({name: 1} for name in start))]
    replies[1].append(3)
    assert len({reply.next_seed for reply in replies}) == 6


def test_a_reply_stops_at_a_marker_in_pieces_and_never_shows_half_of_it_or_of_a_character():
    tokenizer = byte_tokenizer()
    reply, shown = Reply(Prompt((1,), 99, frozenset(), ("<end>",)), tokenizer, seed=0, row=0), []
    for token in tokenizer.encode("é<e <end>"):
        assert not reply.is_finished
        reply.append(token)
        shown.append(reply.settled_text)
    assert reply.has_stopped
    assert list(dict.fromkeys(shown)) == ["", "é", "é<e "]
