PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint pytest

demo: .venv/installed-sim
	$(BIN)/siftline-sim demo --out demo

test: lint pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

pytest: .venv/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

.venv/installed-%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[$*]'
	touch $@
