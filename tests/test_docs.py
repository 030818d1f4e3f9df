"""The README and the manual: each block runs or says why not, and each link and quoted message is real."""

import ast
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest
import tomli_w
import torch
from safetensors.torch import load_file

from lorapipe.cli import main
from lorapipe.config import load_config
from tests.support.oracle import make_rows
from tests.support.runs import Ranks, train, write_config, write_rows

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?ms)^ *```(\w*)[^\n]*\n(.*?)^ *```")


def blocks(language):
    for page in PAGES:
        found = [textwrap.dedent(code) for name, code in BLOCK.findall(page.read_text()) if name == language]
        for number, code in enumerate(found, start=1):
            # These start their own ranks, and so import every library anew.
            marks = [pytest.mark.slow] * ("lorapipe.train(" in code)
            yield pytest.param(code, id=f"{page.name}-{number}", marks=marks)


def in_own_process(folder, target, *arguments):
    """A block may register an objective or import a plugin, which the other tests must not see."""
    (status,), (output,) = Ranks(folder, 1, _in_folder, folder, target, arguments).wait()
    assert status == 0, output


def _in_folder(folder, target, arguments):
    os.chdir(folder)
    target(*arguments)
    return 0


def placeholders(config):
    """The files that a config names, which a reader would have."""
    entries = config["datasets"] + config.get("eval_datasets", [])
    yield from (entry["dataset_path"].replace("*", "0") for entry in entries)
    yield from (name if name.endswith(".py") else f"{name.replace('.', '/')}.py" for name in config.get("plugins", []))
    yield from (name.partition(":")[0] for name in config.get("rl", {}).get("rewards", []))
    folders = (config.get(key) for key in ("model", "tokenizer", "init_adapter", "resume_from_checkpoint"))
    yield from (f"{folder}/config.json" for folder in folders if isinstance(folder, str))
    if config.get("chat_template", "").endswith(".jinja"):
        yield config["chat_template"]


@pytest.mark.parametrize("code", list(blocks("toml")))
def test_a_toml_block_loads_beside_the_required_keys(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    config = {"model": "model", "output_dir": "runs", "datasets": [{}]} | tomllib.loads(code)
    for entry in config["datasets"]:
        entry.setdefault("dataset_path", "rows.jsonl")
    for name in placeholders(config):
        path = Path(name).expanduser().resolve()
        assert path.is_relative_to(tmp_path), "Write a relative path in the block."
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    Path("config.toml").write_text(tomli_w.dumps(config))
    if "plugins" in config:
        monkeypatch.undo()
        in_own_process(tmp_path, load_config, "config.toml")
    else:
        load_config("config.toml")


@pytest.fixture(scope="module")
def export(llama, tmp_path_factory):
    """An adapter that differs from its base in all that a loader must follow: the rope, and the size of the tables."""
    folder = tmp_path_factory.mktemp("docs")
    keys = {
        "model": llama,
        "output_dir": folder / "runs",
        "datasets": [{"dataset_path": write_rows(folder / "rows.jsonl", make_rows())}],
        "max_steps": 1,
        "add_tokens": [f"<new{number}>" for number in range(8)],
        "rope_scaling": {"type": "yarn", "factor": 2},
    }
    return train(folder, keys).folder / "final"


@pytest.fixture
def project(llama, export, tmp_path):
    """What the blocks take for granted: a config.toml, and the folders path/to/base and path/to/adapter."""
    (tmp_path / "path/to").mkdir(parents=True)
    (tmp_path / "path/to/base").symlink_to(llama)
    (tmp_path / "path/to/adapter").symlink_to(export)
    dataset = {"dataset_path": write_rows(tmp_path / "rows.jsonl", make_rows())}
    keys = {"model": llama, "output_dir": "runs", "cache_dir": "cache", "datasets": [dataset], "max_steps": 1}
    write_config(tmp_path / "config.toml", keys)
    return tmp_path


def is_quoted_from_the_source(code):
    lines = [line.strip() for line in code.splitlines()]
    sources = ([line.strip() for line in path.read_text().splitlines()] for path in ROOT.glob("lorapipe/**/*.py"))
    return any("\n".join(lines) in "\n".join(source) for source in sources)


@pytest.mark.parametrize("code", list(blocks("python")))
def test_a_python_block_runs(code, project):
    if is_quoted_from_the_source(code):
        return
    (project / "block.py").write_text(code)
    if "lorapipe.train(" not in code:
        in_own_process(project, _run_block)
        return
    on_cpu = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "block.py"], cwd=project, env=os.environ | on_cpu, check=True, timeout=500)


def _run_block():
    """A block that loads the adapter must get the trained tables and the stretched rope."""
    from peft import PeftModel

    for model in (value for value in runpy.run_path("block.py").values() if isinstance(value, PeftModel)):
        saved = load_file("path/to/adapter/adapter_model.safetensors")
        for name, table in ("embed_tokens", model.get_input_embeddings()), ("lm_head", model.get_output_embeddings()):
            expected = next(tensor for key, tensor in saved.items() if key.endswith(f"{name}.weight"))
            assert torch.equal(table.weight, expected)
        assert model.config.rope_parameters["rope_type"] == "yarn"


def commands():
    """The lines of the shell blocks, but for the benchmarks' own. `benchmarks.tutorial` runs the tutorial's."""
    for block in blocks("sh"):
        (code,) = block.values
        if not block.id.startswith(("tutorial", "benchmarks")) and not code.startswith("# Not run by the tests"):
            for line in filter(None, (line.partition("#")[0].strip() for line in code.splitlines())):
                yield pytest.param(line, marks=[pytest.mark.slow] * ("doctor" in line))


@pytest.fixture(scope="module")
def finished_run(llama, tmp_path_factory):
    """A folder with the files that the manual's commands name."""
    folder = tmp_path_factory.mktemp("commands")
    turns = [[("user", f"Double {n}."), ("assistant", f"It is {2 * n}.")] for n in range(12)]
    chats = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    dataset = {"dataset_path": write_rows(folder / "chats.jsonl", chats), "eval_size": 2}
    keys = {"model": llama, "datasets": [dataset], "max_steps": 1, "sampling": {"max_new_tokens": 4}}
    train(folder, keys).folder.rename(folder / "runs/RUN")
    write_config(folder / "config.toml", keys | {"output_dir": "runs"})
    write_rows(folder / "prompts.jsonl", chats[:2])
    return folder


@pytest.mark.parametrize("line", list(commands()))
def test_a_command_runs(line, finished_run, llama, tmp_path):
    folder = shutil.copytree(finished_run, tmp_path / "project")
    program, *argv = shlex.split(line)
    assert program == "lorapipe", "Say in the block's first line why the tests do not run it."
    if argv[0] == "init":
        (folder / "config.toml").unlink()
        argv[argv.index("--model") + 1] = str(llama)
    (folder / "typed").write_text("Hello.\n")
    in_own_process(folder, _run_command, argv)


def _run_command(argv):
    sys.stdin = Path("typed").open()  # noqa: SIM115
    assert main(argv) == 0


@pytest.mark.parametrize("code", list(blocks("jsonl")))
def test_example_rows_are_read_as_training_data(code, llama, tmp_path):
    rows = list(map(json.loads, code.splitlines()))
    dataset = {"dataset_path": write_rows(tmp_path / "rows.jsonl", rows)}
    keys = {"model": llama, "output_dir": tmp_path, "cache_dir": tmp_path / "cache", "datasets": [dataset]}
    in_own_process(tmp_path, main, ["data", "--config", str(write_config(tmp_path / "config.toml", keys))])
    assert f"dataset0: {len(rows)} row" in (tmp_path / "rank0.log").read_text()


def test_troubleshooting_quotes_the_programs_own_messages():
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("lorapipe/**/*.py"))
    constants = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    source = "\n".join(value for value in constants if isinstance(value, str))
    ours = (ROOT / "docs/troubleshooting.md").read_text().partition("## Messages from other programs")[0]
    parts = [part.strip() for message in re.findall(r"(?m)^\| `(.+?)` \|", ours) for part in message.split("...")]
    assert len(parts) > 10
    assert [part for part in parts if part not in source] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", BLOCK.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.+)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], link
