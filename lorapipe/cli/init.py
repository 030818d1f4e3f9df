"""Check a model and a data file, and write a commented starter config for them."""

import json
import logging
import os
import shlex
from argparse import ArgumentParser, Namespace
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, Any

from lorapipe.errors import UserError

if TYPE_CHECKING:
    from lorapipe.cli.detection import DataFacts, ModelFacts

logger = logging.getLogger(__name__)

_SEQUENCE_LEN = 2048


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a folder or a Hub id")
    parser.add_argument("--data", required=True, metavar="FILE", help="a file, a folder, a glob or a Hub dataset")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("config.toml"),
        metavar="FILE",
        help="where to write it; never overwritten (default: %(default)s)",
    )


def run(args: Namespace) -> int:
    from lorapipe.core.console import console

    output = Path(args.output).expanduser()
    config = shlex.quote(str(output))
    template = Template(files("lorapipe.config").joinpath("starter.toml").read_text(encoding="utf-8"))
    if os.path.lexists(output):  # Before the checks, which take a while.
        raise _exists(output)
    paths, facts = _check(args, output)
    text = template.substitute(
        {name: _toml_string(path) for name, path in paths.items()} | _settings(facts["model"], facts["data"]),
        config=config if config.isprintable() else "FILE",
    )
    try:
        content = text.encode()
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.open("xb") as file:
            file.write(content)
    except UnicodeEncodeError as error:
        raise UserError("A config file cannot hold a path that is not UTF-8. Rename the file.") from error
    except FileExistsError as error:
        raise _exists(error.filename) from error
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Choose another place with --output.") from error
    commands = "".join(f"\n  lorapipe {command} --config {config}" for command in ("data", "plan", "train"))
    console.print(f"Wrote {output}. Next:{commands}")
    return 0


def _exists(path: Path) -> UserError:
    return UserError(f"{path} exists, and is left as it is. Choose another name with --output.")


def _check(args: Namespace, output: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """The model and the data, spelled so that the config finds them from any working directory, and what they are."""
    from lorapipe.cli.detection import detect_data, detect_model
    from lorapipe.config.sources.paths import find_data, find_pretrained

    logger.info("Checking the model and the data.")
    is_beside_config = output.parent.resolve() == Path.cwd()
    paths, facts, mistakes = {}, {}, []
    for name, find, detect in ("model", find_pretrained, detect_model), ("data", find_data, detect_data):
        typed = getattr(args, name)
        try:
            found = find(typed, [Path.cwd()])
            facts[name] = detect(found)
        except UserError as error:
            mistakes.append(f"--{name} {typed}: {error}")
        else:
            paths[name] = typed if is_beside_config else found
    if mistakes:
        raise UserError("\n".join(mistakes))
    return paths, facts


def _settings(model: "ModelFacts", data: "DataFacts") -> dict[str, str]:
    """The lines of the starter that depend on what was detected. Those that do not apply are comments."""
    template = "# To train with another chat template than the model's own:\n# chat_template = 'chatml'"
    if data.needs_template and model.lacks_template:
        # Tulu's ends a reply with the EOS that a base model already knows, but writes no tools.
        name = "chatml" if data.has_tools else "tulu"
        logger.info("The model has no chat template, so the config names '%s'.", name)
        template = f"# The model has no chat template of its own.\nchat_template = '{name}'"
    rl = "# If the rows are pairs of a chosen and a rejected reply:\n# [rl]\n# method = 'dpo'"
    if data.has_pairs:
        logger.info("The rows are preference pairs, so the config trains with DPO.")
        rl = "# The rows are pairs of a chosen and a rejected reply.\n[rl]\nmethod = 'dpo'"
    columns = "# If the columns have names of your own:\n# columns = {prompt = 'question', completion = 'answer'}"
    if data.unread_columns:
        names = ", ".join(map(_toml_string, data.unread_columns))
        columns = f"# Say which of {names} holds what:\n# columns = {{prompt = '...', completion = '...'}}"
    length = f"sequence_len = {min(_SEQUENCE_LEN, model.context or _SEQUENCE_LEN)}"
    unless_tiny = "# " * data.is_tiny
    return {
        "chat_template": template,
        "eval_keys": f"{unless_tiny}eval_before_first_step = true\n{unless_tiny}eval_steps = 100",
        "lr": "5e-6" if data.has_pairs else "2e-4",
        "dataset_type": "dataset_type = 'axolotl'\n" * data.is_axolotl,
        # Rows of tokens have been cut already, and longer ones would be dropped.
        "sequence_len": "# " * data.has_tokens + length,
        "eval_size": "0" if data.is_tiny else "0.05",
        "columns": columns,
        "rl": rl,
    }


def _toml_string(text: str) -> str:
    if text.isprintable() and "'" not in text:
        return f"'{text}'"
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
