PYTHON ?= python3
SEED ?= 1
BIN := .venv/bin
BENCHMARKS ?= node topology update takeover burst scale eviction saved commands live webhook traces \
	prediction races

.PHONY: demo test test-cluster test-rest lint chaos bench generate check-image

demo: .venv/.demo
	$(BIN)/reslice demo

# Cluster tests mostly wait, so the others run beside them.
test: .venv/.dev
	$(MAKE) --jobs=2 --keep-going --output-sync --no-print-directory test-cluster test-rest

test-cluster: .venv/.dev
	$(BIN)/pytest -m cluster

test-rest: .venv/.dev
	nice $(BIN)/pytest -m "not cluster"

chaos: .venv/.dev
	$(BIN)/python -m tests.chaos --seed $(SEED)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/pip install --quiet --editable ".[bench]"
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

# Rewrites every derived file. docs/development.md lists them.
generate: .venv/.dev
	$(BIN)/python -m tools.generate

# Installs as the Dockerfile does, and runs the result. Needs no Docker.
check-image:
	$(PYTHON) -m tools.image

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[sandbox]"
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[sandbox,dev]"
	touch $@ .venv/.demo
