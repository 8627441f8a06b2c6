PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench lint install

demo: install
	$(BIN)/policyloop demo

test: install
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

bench: install
	$(BIN)/python -m benchmarks

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: setup.cfg requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
