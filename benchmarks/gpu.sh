#!/usr/bin/env bash
# The tests that need a GPU, then lorapipe against TRL on random weights: Llama 3.1 8B in bf16 and nf4, and eight layers
# of Qwen3-30B-A3B. Unsloth and TRL with Liger run too where they are installed; UNSLOTH_PYTHON may name Unsloth's Python.
# It downloads nothing, and needs a GPU of 80 GB and 32 GB of space in $TMPDIR. Arguments go to the benchmark.
set -uo pipefail
cd "$(dirname "$0")/.."
python=.venv/bin/python
[ -x $python ] || python=python3
export HF_HUB_OFFLINE=1

$python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("There is no CUDA GPU.")' || exit
nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader
$python -m pytest -m gpu -q
tests=$?
$python -m benchmarks.speed gpu gpu-nf4 gpu-experts --runs 1 "$@" && exit $tests
