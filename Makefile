# Each target makes .venv first, if it is missing or out of date.
PYTHON ?= python3
BIN := .venv/bin
CASE ?= chat
WORKERS ?= 2

.PHONY: demo test lint bench install

install: .venv/installed

.venv/installed: pyproject.toml requirements.txt constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "lorapipe needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

demo: install
	$(BIN)/python examples/demo/run.py

test: install
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.$(if $(filter counts generate grpo sweep,$(CASE)),$(CASE),speed $(CASE)) $(if $(DATA),$(if $(filter counts sweep,$(CASE)),,--data $(DATA))) $(ARGS)
