from pathlib import Path

import pytest

from lorapipe.config.key_types import config_type
from tools.config_reference import documents

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("name", ["config.md", "config.schema.json"])
def test_the_generated_documents_are_current(name):
    is_current = (DOCS / name).read_text(encoding="utf-8") == documents()[name]
    assert is_current, "Run `python -m tools.config_reference`."


def test_every_key_is_on_the_page_with_its_meaning():
    page = documents()["config.md"]
    for _, table in config_type().tables():
        for name, key in table.keys.items():
            assert key.schema.get("description"), name
            assert f"| `{name}` |" in page
