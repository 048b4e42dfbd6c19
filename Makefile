# Each target first makes .venv, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PARALLEL := --numprocesses logical --maxprocesses 4
# Many slow tests mostly wait, so one process more than there are cores keeps them all busy.
OVERSUBSCRIBED := --numprocesses $(shell expr $$(getconf _NPROCESSORS_ONLN) + 1) --maxprocesses 4

.PHONY: demo test quick gpu floors lint setup constraints

# These tests compare tensors on the CPU, and a `Loop` would take any GPU that it saw.
test quick floors: export CUDA_VISIBLE_DEVICES :=

demo: setup
	$(BIN)/shoal demo

# A Ray cluster needs the machine to itself. Status 5 means that ARGS chose no test of that kind.
test: setup
	scripts/loopback-only $(BIN)/pytest -m "not ray" $(OVERSUBSCRIBED) --dist loadfile --no-loadscope-reorder $(ARGS) || [ $$? = 5 ]
	scripts/loopback-only $(BIN)/pytest -m ray $(ARGS) || [ $$? = 5 ]

quick: setup
	$(BIN)/pytest -m "not slow and not ray" $(PARALLEL) --dist worksteal $(ARGS)

# With BIN=/some/bin it uses the python3 there, which needs neither Ray nor Shoal, and installs nothing.
gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu: $(if $(filter file,$(origin BIN)),setup)
	@$(BIN)/python3 scripts/check-gpu
	$(BIN)/python3 -m pytest -m gpu $$(grep -rl --include='test_*.py' 'mark\.gpu' tests) --timeout 200 \
		--numprocesses logical --maxprocesses 8 --dist worksteal $(ARGS); \
	tests=$$?; $(BIN)/python3 -m benchmarks.gpu --repeats 1 && exit $$tests

# The tests that need no Ray, with each direct dependency at its lower bound.
floors: setup
	$(BIN)/python scripts/install-floors .venv/floors
	scripts/loopback-only .venv/floors/bin/python -m pytest -m "not ray" $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Shoal needs Python 3.11+: try make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# Records what is installed. torch chooses its own CUDA libraries, which differ by platform.
constraints:
	echo '# The tested versions, written by `make constraints`.' > constraints.txt
	$(BIN)/pip freeze --exclude-editable | grep -Ev '^(cuda-|nvidia-(cu|n)|triton=)' >> constraints.txt
