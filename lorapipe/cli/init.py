"""Write a commented starter config for a model and a data file."""

import json
import shlex
from argparse import ArgumentParser, Namespace
from importlib.resources import files
from pathlib import Path
from string import Template

from lorapipe.errors import UserError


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
    paths = {name: _toml_string(path) for name, path in _find_paths(args, output).items()}
    text = template.substitute(paths, config=config if config.isprintable() else "FILE")
    try:
        content = text.encode()
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.open("xb") as file:
            file.write(content)
    except UnicodeEncodeError as error:
        raise UserError("A config file cannot hold a path that is not UTF-8. Rename the file.") from error
    except FileExistsError as error:
        raise UserError(f"{error.filename} exists, and is left as it is. Choose another name with --output.") from error
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Choose another place with --output.") from error
    commands = "".join(f"\n  lorapipe {command} --config {config}" for command in ("data", "plan", "train"))
    console.print(f"Wrote {output}. Next:{commands}")
    return 0


def _find_paths(args: Namespace, output: Path) -> dict[str, str]:
    """The model and the data, spelled so that the config finds them from any working directory."""
    from lorapipe.config.sources.paths import find_data, find_pretrained

    is_beside_config = output.parent.resolve() == Path.cwd()
    paths, mistakes = {}, []
    for name, find in ("model", find_pretrained), ("data", find_data):
        typed = getattr(args, name)
        try:
            found = find(typed, [Path.cwd()])
        except UserError as error:
            mistakes.append(f"--{name} {typed}: {error}")
        else:
            paths[name] = typed if is_beside_config else found
    if mistakes:
        raise UserError("\n".join(mistakes))
    return paths


def _toml_string(text: str) -> str:
    if text.isprintable() and "'" not in text:
        return f"'{text}'"
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
