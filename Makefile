PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
UPGRADE ?= --upgrade

# Packages are installed without bytecode. Unless the first import keeps it, every process of the tests compiles torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test lint lock

demo: $(VENV)/.base
	$(BIN)/qcompiler demo

install: $(VENV)/.dev

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=logical --maxprocesses=4 --dist=loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy qcompiler
	$(BIN)/lint-imports

# Pins every package at its newest release. `make lock UPGRADE=` keeps the pins that pyproject.toml still allows.
lock: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --quiet --all-extras --universal --no-annotate $(UPGRADE) \
		--custom-compile-command "make lock" --output-file constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	touch $@ $(VENV)/.base
