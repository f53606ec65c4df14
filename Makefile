# Each target sets up what it needs in .venv. `make test PYTHON=python3.13` picks the interpreter.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
# Where Python is told to write no bytecode, each new process would spend a second on the source.
PRECOMPILE := $(BIN)/python -m compileall -q src

.PHONY: demo test test-exhaustive test-platforms lint fuzz bench test-cuda clean

demo: $(VENV)/demo.stamp
	$(BIN)/python examples/seismic.py

test: $(VENV)/test.stamp
	$(PRECOMPILE)
	$(BIN)/python -m pytest -n auto -m "not exhaustive"

# Whole-corpus sweeps on the GPU back ends, and other slow tests. `SHARD=1/3` runs a third of them.
SHARD ?= 0/1
test-exhaustive: $(VENV)/test.stamp
	$(PRECOMPILE)
	$(BIN)/python -m pytest -n auto -m exhaustive --shard $(SHARD)

# Windows, Arm, and the oldest and newest dependencies. `PLATFORMS=windows` picks some.
test-platforms: | $(BIN)/python
	$(BIN)/python tools/test_platforms.py $(PLATFORMS)

lint: $(VENV)/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

PROGRAMS ?= 1000
fuzz: $(VENV)/test.stamp
	$(BIN)/python tests/fuzz/run.py --programs $(PROGRAMS)

bench: $(VENV)/test.stamp
	$(PRECOMPILE)
	$(BIN)/python bench/install_peers.py
	$(BIN)/python bench/run.py --json out/bench.json
	$(BIN)/python bench/chart.py out/bench.json out/bench.png
	$(BIN)/python bench/polybench.py
	$(BIN)/python bench/libraries.py
	$(BIN)/python bench/geometry.py
	$(BIN)/python bench/counts.py
	$(BIN)/python bench/bridges.py

# Needs an NVIDIA GPU.
test-cuda: $(VENV)/test.stamp
	UNSPOOL_TEST_ON_CUDA=1 $(BIN)/python -m pytest tests/gpu -k "not vulkan"
	$(BIN)/python bench/on_gpu.py

clean:
	rm -rf $(VENV) out dist

$(BIN)/python:
	@echo "Setting up $(VENV). The first run downloads its packages, which can take minutes."
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.stamp: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[examples]"
	@touch $@

$(VENV)/test.stamp: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable ".[examples,dev]"
	@touch $@
