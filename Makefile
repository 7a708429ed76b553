PYTHON ?= python3
SEED ?= 1
# How many control planes run side by side. Each keeps a third of a core busy.
CLUSTERS ?= 3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --require-hashes --requirement
LINK := $(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
LOCK := pyproject.toml $(wildcard requirements/*.txt)
BENCHMARKS ?= node topology update takeover burst cliffs passes live webhook gate traces \
	prediction races gangs gang_plans dra

.PHONY: demo test test-cluster test-rest test-shipped lint chaos bench generate lock check-image

demo: .venv/.demo
	$(BIN)/reslice demo $(BACKEND:%=--backend %)

# Without bytecode, each of the tests' many Python processes would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

# Cluster tests mostly wait, so the others run beside them.
test: .venv/.dev
	$(MAKE) --jobs=2 --keep-going --output-sync --no-print-directory test-cluster test-rest

test-cluster: .venv/.dev
	$(BIN)/pytest -m cluster -n $(CLUSTERS) --dist loadfile --no-loadscope-reorder

test-rest: .venv/.dev
	nice $(BIN)/pytest -m "not cluster" -n auto --maxprocesses 8 --dist worksteal

# Needs root. Builds the Dockerfile, and runs the image as pods on real clusters.
test-shipped: .venv/.dev
	$(BIN)/pytest tests/shipped

chaos: .venv/.dev
	$(BIN)/python -m tests.chaos --seed $(SEED)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(INSTALL) requirements/bench.txt
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

# Rewrites every derived file. docs/development.md lists them.
generate: .venv/.dev
	$(BIN)/python -m tools.generate

# Makes requirements/ agree with pyproject.toml. UPGRADE=all, or package names, also renews those.
lock: .venv/.dev
	$(BIN)/python -m tools.lock $(UPGRADE)

# Installs as the Dockerfile does, and runs the result. Needs no Docker.
check-image:
	$(PYTHON) -m tools.image

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.demo: $(LOCK) | $(BIN)/pip
	$(INSTALL) requirements/sandbox.txt
	$(LINK)
	touch $@

.venv/.dev: $(LOCK) | $(BIN)/pip
	$(INSTALL) requirements/dev.txt
	$(LINK)
	touch $@ .venv/.demo
