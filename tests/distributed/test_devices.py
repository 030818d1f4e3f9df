"""What the commands do about the driver and the allocator before they use a GPU."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

from lorapipe.cli import main
from lorapipe.distributed import devices
from tests.support.runs import write_config, write_rows

VARIABLES = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020)."


@pytest.fixture
def driver(tmp_path, monkeypatch):
    path = tmp_path / "nvidiactl"
    path.touch()
    monkeypatch.setattr(devices, "_NVIDIA_DRIVER", path)
    monkeypatch.setattr(devices, "_GPU_DRIVERS", (path,))
    monkeypatch.setattr(os, "environ", environment())
    return path


def environment():
    return {name: value for name, value in os.environ.items() if name not in (*VARIABLES, "DS_ACCELERATOR")}


def allocator_settings():
    return {name: os.environ[name] for name in VARIABLES if name in os.environ}


@pytest.mark.parametrize("own", [{}, *({name: "max_split_size_mb:64"} for name in VARIABLES), {VARIABLES[0]: ""}])
def test_segments_are_expandable_unless_the_user_has_set_the_allocator(own, driver):
    os.environ.update(own)
    devices.configure_allocator()
    assert allocator_settings() == (own or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


def test_other_drivers_keep_their_allocator(driver):
    driver.unlink()
    devices.configure_allocator()
    assert allocator_settings() == {}


@pytest.mark.parametrize("argv", [["train", "--config", "run.toml"], ["doctor"]])
def test_the_allocator_is_set_before_torch_is_imported(argv):
    script = f"""
import sys
from lorapipe.cli import main
from lorapipe.distributed import devices
devices.configure_allocator = lambda: sys.exit(f"torch is imported: {{'torch' in sys.modules}}")
main({argv})
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert result.stderr == "torch is imported: False\n"


@pytest.mark.parametrize("command", ["train", "plan", "doctor"])
def test_a_driver_that_is_too_old_gets_a_plain_message(command, driver, llama, tmp_path, monkeypatch, capfd):
    def refuse():
        raise RuntimeError(f"{TOO_OLD}\nException raised from device_count_impl")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: warnings.warn(TOO_OLD, stacklevel=1) or False)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "a"}])
    config = {"model": llama, "output_dir": tmp_path / "runs", "datasets": [{"dataset_path": rows}]}
    flags = ["--config", str(write_config(tmp_path / "run.toml", config))] * (command != "doctor")
    assert main([command, *flags]) == 1
    output = "".join(capfd.readouterr())
    assert "error: This machine has GPUs, but torch" in output
    assert output.endswith(f"torch says: {TOO_OLD}\n")


@pytest.mark.gpu
def test_torch_takes_the_setting():
    script = """
from lorapipe.distributed.devices import configure_allocator
configure_allocator()
import torch
kept = torch.ones(2**22, device="cuda")
print({segment["is_expandable"] for segment in torch.cuda.memory_snapshot()})
"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=120)
    assert result.stdout == "{True}\n", result.stderr
