# Each target first makes .venv, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test quick gpu lint setup constraints

demo: setup
	$(BIN)/shoal demo

test: setup
	scripts/loopback-only $(BIN)/pytest $(ARGS)

quick: setup
	$(BIN)/pytest -m "not slow and not ray" --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

gpu: setup
	$(BIN)/pytest -m gpu tests/trainers $(ARGS)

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
	$(BIN)/pip freeze --exclude-editable | grep -Ev '^(cuda-|nvidia-|triton=)' >> constraints.txt
