PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench generate

demo: .venv/.demo
	$(BIN)/reslice demo

test: .venv/.dev
	$(BIN)/pytest

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/pip install --quiet --editable ".[bench]"
	for name in node burst scale saved live traces; do $(BIN)/python -m benchmarks.$$name || exit; done

# Rewrites every derived file: crds/, geometries/allowed/ and the gRPC stubs.
generate: .venv/.dev
	$(BIN)/python -m tools.generate

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[sandbox]"
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[sandbox,dev]"
	touch $@ .venv/.demo
