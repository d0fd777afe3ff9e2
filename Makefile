PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-cluster test-extras gpu-check lint docs

demo: .venv/installed
	$(BIN)/distcl run evocl-digits

test: .venv/installed
	$(BIN)/pytest -m 'not cluster and not extras' --numprocesses 2 --dist loadfile

test-cluster: .venv/installed
	$(BIN)/pytest -m cluster

test-extras: .venv/installed
	$(BIN)/pytest -m extras --numprocesses 2

gpu-check: .venv/installed
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.gpu

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python -m distcl.settings.reference > docs/configuration.md
	$(BIN)/python -m benchmarks.tables

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
