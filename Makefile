PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Without cached bytecode, each of the tests' processes spends over half a second on compiling Demur.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-quick test-compose
run: .venv/demo.installed
	$(BIN)/python scripts/demo.py

test: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(PYTEST)

# No training, browser or external server, and no test that starts its own process.
test-quick: .venv/dev.installed
	$(PYTEST) -m "not slow"

# Builds the images and starts the stack on the engine that DOCKER_HOST names.
test-compose: .venv/dev.installed
	$(BIN)/pytest --exitfirst --verbose tests/compose

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
