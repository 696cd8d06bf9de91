PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/installed

.PHONY: demo test test-all lint notebooks stand-ins install-check

$(READY): pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "storyvae needs Python 3.11 or later; try: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# Each demo works in a new folder under runs/.
demo: $(READY)
	$(BIN)/storyvae generate --title="Lake fun" --samples=3
	@mkdir -p runs && run=$$(mktemp -d runs/demo-XXXX) && set -ex && \
	$(BIN)/storyvae prepare --train=storyvae/data/demo.csv --out=$$run/data && \
	$(BIN)/storyvae train --config=configs/rocstories.py:cvae_cache,tiny --data=$$run/data --workdir=$$run/model && \
	$(BIN)/storyvae generate --model=$$run/model --titles=$$run/data/test.csv --out=$$run/stories.jsonl && \
	$(BIN)/storyvae evaluate --stories=$$run/stories.jsonl --references=$$run/data/test.csv

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not processes"

# Also the tests that kill real processes or start several hosts.
test-all: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: $(READY)
	$(BIN)/python -m pip install --quiet --editable '.[notebooks]'
	@copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp notebooks/*.ipynb "$$copy" && \
	PATH="$(abspath $(BIN)):$$PATH" TMPDIR="$$copy" python .ci/execute_notebooks.py "$$copy"

# Installs PyTorch, and downloads two small models.
stand-ins: $(READY)
	$(BIN)/python -m pip install --quiet --editable '.[stand-ins]' torch==2.13.0
	$(BIN)/pytest -q tests/test_stand_ins.py

install-check:
	PYTHON=$(PYTHON) bash .ci/install-check
