"""A card's code loads the model that was trained, and a user's names in it stay text."""

from itertools import pairwise

import pytest
import torch
from markdown_it import MarkdownIt
from transformers import BitsAndBytesConfig

from lorapipe.core.batch import Position
from lorapipe.merge import merge_adapter
from lorapipe.saver.model_card import model_card
from tests.support.exports import Trained, run_snippet
from tests.support.families import save_family
from tests.support.in_process import make_config
from tests.support.oracle import load_model, make_rows, token_losses

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ROWS = make_rows((30,))
CHANGES = {"rope_scaling": {"type": "yarn", "factor": 4}, "add_tokens": [f"<|{number}|>" for number in range(7)]}


@torch.no_grad()
def assert_snippet_loads(folder, trained):
    loaded = run_snippet(folder)
    torch.testing.assert_close(token_losses(loaded["model"].eval(), ROWS), trained.losses(ROWS), atol=1e-4, rtol=1e-4)
    assert loaded["tokenizer"].get_vocab() == trained.tokenizer.get_vocab()


@pytest.mark.parametrize(
    ("family", "keys"),
    [("llama", {}), ("llama", CHANGES), ("qwen3_5", {}), ("mistral3", CHANGES), ("mistral3", {"full_fine_tune": True})],
    ids=["text", "rope and tokens", "multimodal", "multimodal with rope and tokens", "multimodal, whole"],
)
def test_the_snippet_loads_what_was_trained(family, keys, tmp_path):
    trained = Trained(save_family(tmp_path / "base", family), **keys)
    assert_snippet_loads(trained.export(tmp_path / "export"), trained)
    if not trained.config.full_fine_tune:
        merge_adapter(tmp_path / "export", tmp_path / "merged")
        assert_snippet_loads(tmp_path / "merged", trained)


def test_the_snippet_loads_a_quantized_base_with_a_new_rope(llama, tmp_path):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    load_model(llama, quantization_config=settings, device_map="cpu").save_pretrained(tmp_path / "base")
    trained = Trained(tmp_path / "base", tokenizer=str(llama), rope_theta=500.0)
    model = run_snippet(trained.export(tmp_path / "export"))["model"]
    assert model.is_loaded_in_4bit
    assert model.config.rope_parameters["rope_theta"] == 500


def shown(card):
    """What a reader sees in the headings and in the table's cells, and the kinds of markup in the whole card."""
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(card.split("---\n", 2)[2])
    inline = [(opening.tag, token) for opening, token in pairwise(tokens) if token.children]
    texts = [(tag, "".join(child.content for child in token.children)) for tag, token in inline]
    kinds = {child.type for _, token in inline for child in token.children}
    return [text for tag, text in texts if tag in ("h1", "h2", "td")], kinds


@pytest.mark.parametrize(
    ("name", "visible"),
    [
        ("my-run_2, v1.5", None),
        ("*a* _b_ ~~c~~ [d](e) ![f](g) <img src=h> &amp; #", None),
        ("`a` | ``b`` \\| c", None),
        ("a\n\n## Config\n```python\nb", r"a\n\n## Config\n```python\nb"),
        ("\x1b[2J\x9b31m\x07\r\u202e", r"\x1b[2J\x9b31m\x07\r\u202e"),
    ],
    ids=["plain", "markup", "code and cells", "lines", "escape codes"],
)
def test_names_stay_text(name, visible, llama, adapter, tmp_path):
    visible, config = visible or name, make_config(llama).model_copy(update={"run_name": name})
    model_card(config, Position(), {f"eval/{name}/loss": 0.5}, is_adapter=False).write(tmp_path)
    card = (tmp_path / "README.md").read_bytes().decode()
    assert card.replace("\n", "").isprintable()
    assert shown(card) == ([visible, "Metrics", f"eval/{visible}/loss", "0.5", "Config"], {"text", "code_inline"})

    merge_adapter(adapter, tmp_path / name)
    assert shown((tmp_path / name / "README.md").read_text())[0][0] == visible
