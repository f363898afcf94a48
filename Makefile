PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# The tests that `make test` runs, as pytest's -m takes them. `make test MARKS=` runs them all.
MARKS ?= not slow
WORKERS ?= 2
# Huge pages spare malloc most page faults, as in tests/support/harness/platforms.py.
PYTEST := GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/python -m pytest
SIDE_BY_SIDE := --numprocesses=$(WORKERS) --dist=loadgroup

.PHONY: install demo test-quick test test-slow lint bench gpu-check

install: $(INSTALLED)

# pip would compile the packages on one core.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	$(BIN)/python -c 'import compileall; compileall.compile_dir("$(VENV)/lib", quiet=2, workers=0)'
	touch $@

# Overrides go in ARGS: make demo ARGS='data.path=book.txt sync.every=20'
demo: $(INSTALLED)
	PATH="$(abspath $(BIN)):$$PATH" launch/one_node.sh examples/train_bytes.py $(ARGS)

test-quick: $(INSTALLED)
	$(PYTEST) -m quick $(ARGS)

test: $(INSTALLED)
	$(PYTEST) $(SIDE_BY_SIDE) -m '$(MARKS)' $(ARGS)

test-slow: $(INSTALLED)
	$(PYTEST) $(SIDE_BY_SIDE) -m slow $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	$(BIN)/python benchmarks/run.py $(ARGS)

gpu-check: $(INSTALLED)
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)
