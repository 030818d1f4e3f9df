"""Reading a YAML file so that no value is lost or changed on the way."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from lorapipe.config.sources.toml_file import pasting_fault, read_text
from lorapipe.errors import UserError


class _Loader(yaml.SafeLoader):
    """Numbers and dates stay as they were written, since `revision: 1.10` and `name: 007` are text."""


for _kind in "int", "float", "timestamp":
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def read_yaml(path: Path, keys_read: Collection[str]) -> Any:
    """YAML lets the last of two equal keys win. That is refused within the top-level keys that are read."""
    text = read_text(path)
    try:
        document = yaml.load(text, _Loader)
        if isinstance(root := yaml.compose(text, _Loader), yaml.MappingNode):
            root.value = [(key, value) for key, value in root.value if key.value in keys_read]
            _refuse_repeats(path, root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        has_tab = "\t" in "".join(text.split("\n")[line - 1 : line])
        cause = "YAML takes spaces, not tabs" if has_tab else ", ".join(filter(None, (error.context, error.problem)))
        raise UserError(f"{path}, {pasting_fault(text) or f'line {line}: not valid YAML: {cause}.'}") from None
    except (yaml.YAMLError, RecursionError, KeyError) as error:
        raise UserError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
    return document


def _refuse_repeats(path: Path, root: yaml.Node) -> None:
    waiting, seen = [root], set()
    while waiting:
        if (node := waiting.pop()) in seen or isinstance(node, yaml.ScalarNode):
            continue
        seen.add(node)  # An alias leads to the same node again.
        if isinstance(node, yaml.SequenceNode):
            waiting += node.value
            continue
        first: dict[str, yaml.Node] = {}
        for key, value in node.value:
            earlier = first.setdefault(key.value, value)
            is_same = earlier is value or (isinstance(value, yaml.ScalarNode) and earlier.value == value.value)
            if not is_same and key.value != "<<":
                raise UserError(f"{path}, line {key.start_mark.line + 1}: {key.value} is set twice. Remove one.")
            waiting.append(value)
