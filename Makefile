# Each target sets up its own environment in $(VENV). Choose the interpreter with PYTHON=python3.13.
PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint bench

demo: $(VENV)/.plot
	$(VENV)/bin/python examples/demo.py

test: $(VENV)/.test
	$(VENV)/bin/pytest --numprocesses=2 --dist=loadfile

lint: $(VENV)/.lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/.bench
	$(VENV)/bin/python benchmarks/run.py $(ARGS)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(addprefix $(VENV)/.,plot test lint bench): $(VENV)/.%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/pip install --quiet --editable ".[$*]"
	touch $@
