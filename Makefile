# Every target sets up its own environment in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml setup.py $(wildcard specdec/ops/cpu/*.cc specdec/ops/cpu/*.h)

.PHONY: demo test test-core lint format clean

demo: $(VENV)/.installed
	$(BIN)/specdec demo $(FLAGS)

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2 --dist loadfile $(FLAGS)

# The tests that need neither PyTorch nor a download.
test-core: $(VENV)/.installed-test-core
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not hub" \
		tests/ops tests/decoding tests/drafters $(FLAGS)

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.installed-lint
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

clean:
	rm -rf $(VENV) build dist *.egg-info .pytest_cache .mypy_cache .ruff_cache

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "specdec needs Python 3.11 or newer: pass PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	@touch $@

$(VENV)/.installed-%: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	@touch $@ $(VENV)/.installed
