MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# tests/conftest.py groups the tests for the two workers, and starts the longest groups first.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: serve test test-slow lint dev

serve: $(VENV)/.installed
	exec $(BIN)/headrace serve "$(MODEL)" $(ARGS)

test: dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: dev
	$(PYTEST) -m slow $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

dev: $(VENV)/.installed-dev

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

# The tests read only trl's chat templates. Its dependencies include pandas, which every Ray process would import.
$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --no-deps trl
	touch $@ $(VENV)/.installed
