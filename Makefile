PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= -n 2 --dist loadgroup
FLOOR := $(CURDIR)/.venv-floor
MIDDLE := $(CURDIR)/.venv-middle

.PHONY: run test test-slow test-floor test-middle test-latest test-models test-families test-context test-hosts test-packaging test-gpu test-ipu lint bench

run: .venv/ready
	$(BIN)/python examples/train_mlp.py $(ARGS)

test: .venv/ready
	$(BIN)/python -m pytest $(WORKERS) $(ARGS)

# What `test` leaves out for speed: the tests marked slow, and all examples of the property tests.
test-slow: .venv/ready
	ALL_EXAMPLES=1 $(BIN)/python -m pytest $(WORKERS) -m "slow or hypothesis" $(ARGS)

# `test` and `test-slow` on the oldest Python and torch that the package supports. Needs micromamba.
test-floor: .venv-floor/ready
	ALL_EXAMPLES=1 $(FLOOR)/bin/python -m pytest $(WORKERS) -m "not (models or hosts or packaging)" $(ARGS)

# A short set on a torch between the oldest and the pinned one: what depends most on the version. Needs micromamba.
MIDDLE_TESTS := tests/test_older_torch.py tests/test_on_devices.py tests/parameters/test_split_operations.py \
	tests/parameters/test_split_tools.py tests/collectives/test_bad_calls.py tests/nn/test_layers.py
test-middle: .venv-middle/ready
	$(MIDDLE)/bin/python -m pytest $(WORKERS) $(MIDDLE_TESTS) $(ARGS)

# The newest torch and transformers that pip gives. Delete .venv-latest to upgrade them.
test-latest: .venv-latest/ready
	.venv-latest/bin/python -m pytest $(WORKERS) $(ARGS)

test-models test-hosts test-packaging: test-%: .venv/ready
	$(BIN)/python -m pytest -m $* $(ARGS)

# Every transformers architecture against its dense form. It goes on where it stopped; delete build/families.jsonl to
# start anew. ARGS may name model types, or give --seconds.
test-families: .venv/ready
	$(BIN)/python tests/sweep_families.py $(ARGS)

# Every causal language model of transformers on a context axis, against its dense form.
test-context: .venv/ready
	$(BIN)/python tests/sweep_context.py $(ARGS)

# The tests that need CUDA, in one process, so that they share their replicas. One GPU is enough.
# It installs nothing, and takes the current environment if that has a CUDA torch, and else .venv.
SEES_GPU := -c "import sys, torch; sys.exit(not torch.cuda.is_available())" 2>/dev/null
test-gpu:
	@if $(PYTHON) $(SEES_GPU); then python="$(PYTHON)"; elif $(BIN)/python $(SEES_GPU); then python=$(BIN)/python; \
	else echo "neither $(PYTHON) nor .venv has a torch that sees a GPU; check nvidia-smi, or pass PYTHON="; exit 1; fi; \
	set -x; PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $$python -m pytest -m gpu -rfEs $(ARGS)

# In the Poplar SDK's own environment, which has its own torch.
test-ipu:
	$(PYTHON) -c "import poptorch"
	$(PYTHON) -m pip install -q -e ".[test]"
	ALL_EXAMPLES=1 $(PYTHON) -m pytest -m ipu $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/bench-ready
	$(BIN)/python benchmarks/run.py $(ARGS)

.venv/ready: setup.cfg requirements-dev.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt -e ".[test,models]"
	touch $@

.venv/bench-ready: .venv/ready
	$(BIN)/pip install -q -r requirements-dev.txt -e ".[bench]"
	touch $@

.venv-floor/ready: setup.cfg
	test -d $(FLOOR) || micromamba create -q -y -p $(FLOOR) -c conda-forge python=3.8 'pytorch=2.0.0=cpu_generic*' pip numpy
	$(FLOOR)/bin/pip install -q -e ".[test]"
	touch $@

.venv-middle/ready: setup.cfg
	test -d $(MIDDLE) || micromamba create -q -y -p $(MIDDLE) -c conda-forge python=3.12 pytorch-cpu=2.10 pip
	$(MIDDLE)/bin/pip install -q -e ".[test,models]"
	touch $@

.venv-latest/ready: setup.cfg
	test -d .venv-latest || $(PYTHON) -m venv .venv-latest
	.venv-latest/bin/pip install -q --upgrade torch transformers trl sentence-transformers -e ".[test,models]"
	touch $@
