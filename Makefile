PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL_DEV ?= $(BIN)/pip install --no-compile
# tests/conftest.py puts the longest files first, and xdist must keep that order.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: trace circuit contrast probe erase detect test test-all quick lint

# Pass flags with ARGS, as in: make probe ARGS="--out runs/number"
probe: $(VENV)/.installed
	$(BIN)/geoprobe probe $(ARGS)

trace: $(VENV)/.installed
	$(BIN)/geoprobe trace $(ARGS)

circuit: $(VENV)/.installed
	$(BIN)/geoprobe circuit $(ARGS)

contrast: $(VENV)/.installed
	$(BIN)/geoprobe contrast $(ARGS)

erase: $(VENV)/.installed
	$(BIN)/geoprobe erase $(ARGS)

detect: $(VENV)/.installed
	$(BIN)/geoprobe detect $(ARGS)

# Without stored bytecode, each of the tests' processes would compile all of JAX and torch again.
test test-all quick: export PYTHONDONTWRITEBYTECODE =

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow" $(ARGS)

# Also the slow tests: two hosts, larger downloads, long sweeps, and studies in more families.
test-all: $(VENV)/.installed-dev
	$(PYTEST) $(ARGS)

# About a minute: the readers, the stored formats, the core of the maths and every model family.
quick: $(VENV)/.installed-dev
	$(PYTEST) -m quick $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(INSTALL_DEV) --quiet --editable ".[dev]"
	touch $@ $(VENV)/.installed
