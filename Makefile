PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/installed

.PHONY: demo tour test test-all lint notebooks stand-ins install-check accelerator-check floors

$(READY): pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "storyvae needs Python 3.11 or later; try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: $(READY)
	@$(BIN)/storyvae generate --title="Lake fun" --samples=3

# Prepares, trains, generates and scores on a tiny corpus, in a new folder under runs/.
tour: $(READY)
	@mkdir -p runs && run=$$(mktemp -d runs/tour-XXXX) && set -ex && \
	$(BIN)/storyvae prepare --train=storyvae/data/demo.csv --out=$$run/data && \
	$(BIN)/storyvae train --config=configs/rocstories.py:cvae_cache,tiny --data=$$run/data --workdir=$$run/model && \
	$(BIN)/storyvae generate --model=$$run/model --titles=$$run/data/test.csv --out=$$run/stories.jsonl && \
	$(BIN)/storyvae evaluate --stories=$$run/stories.jsonl --references=$$run/data/test.csv

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not processes" $(TESTS)

# Also the tests that kill real processes or start several hosts.
test-all: test
	$(BIN)/pytest -q -n 2 --dist loadfile -m processes

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: $(READY)
	$(BIN)/python -m pip install --quiet --editable '.[notebooks]'
	@copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp notebooks/*.ipynb "$$copy" && \
	PATH="$(abspath $(BIN)):$$PATH" TMPDIR="$$copy" python .ci/execute_notebooks.py "$$copy"

# Installs PyTorch, and downloads four small models.
stand-ins: $(READY)
	$(BIN)/python -m pip install --quiet --editable '.[stand-ins]' torch==2.13.0
	DOWNLOADS=1 $(BIN)/pytest -q tests/test_stand_ins.py tests/test_base.py tests/test_default_model.py

# On a machine that has its own JAX, name that Python, as in DEVICE_PYTHON=python3.
DEVICE_PYTHON ?= $(BIN)/python
accelerator-check: $(if $(filter $(BIN)/%,$(DEVICE_PYTHON)),$(READY))
	$(DEVICE_PYTHON) -m benchmarks.accelerator_check --out=runs/accelerator-$$(date +%Y%m%d-%H%M%S).json

# The quick tests, with every requirement at the least version that it allows.
floors:
	$(PYTHON) -m venv .venv-floors
	sed 's/>=/==/' requirements.txt > .venv-floors/floors.txt
	.venv-floors/bin/pip install --quiet --requirement .venv-floors/floors.txt --editable '.[dev]'
	touch .venv-floors/installed
	$(MAKE) VENV=.venv-floors test

install-check:
	PYTHON=$(PYTHON) bash .ci/install-check
