PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/installed

.PHONY: demo tour test test-all lint notebooks stand-ins install-check accelerator-check compile-check floors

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

# Runs the last commit's notebooks as Colab would: from its packages, by their own install cell.
COLAB_PYTHON ?= python3.13
notebooks:
	$(COLAB_PYTHON) -m venv .venv-colab
	.venv-colab/bin/pip install --quiet --requirement .ci/colab.txt
	@copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp notebooks/*.ipynb "$$copy" && \
	PATH="$(abspath .venv-colab/bin):$$PATH" TMPDIR="$$copy" python .ci/execute_notebooks.py "$$copy"

# Installs PyTorch, and downloads four small models.
stand-ins: $(READY)
	$(BIN)/python -m pip install --quiet --editable '.[stand-ins]' torch==2.13.0
	DOWNLOADS=1 $(BIN)/pytest -q tests/test_stand_ins.py tests/test_base.py tests/test_default_model.py

# On a machine that has its own JAX, name that Python, as in DEVICE_PYTHON=python3.
DEVICE_PYTHON ?= $(BIN)/python
accelerator-check: $(if $(filter $(BIN)/%,$(DEVICE_PYTHON)),$(READY))
	$(DEVICE_PYTHON) -m benchmarks.accelerator_check --out=runs/accelerator-$$(date +%Y%m%d-%H%M%S).json $(CHECK_FLAGS)

# JAX's CUDA plugin takes 400 MB, so it gets a folder of its own. With no data, this compiles a part.
compile-check: $(READY)
	@version=$$($(BIN)/python -c 'import jax; print(jax.__version__)') && plugin=$(VENV)/cuda-$$version && set -ex && \
	{ test -d $$plugin || $(BIN)/pip install --quiet --no-deps --target $$plugin \
	  jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version; } && \
	$(BIN)/python -m benchmarks.compile_check --plugin=$$plugin --rocstories=$(ROCSTORIES) \
	  --writingprompts=$(WRITINGPROMPTS) --out=runs/compile-$$(date +%Y%m%d-%H%M%S).json

# The tests that lean most on libraries, with every requirement at the least version that it allows.
FLOOR_TESTS = collections data hub readers released
floors:
	$(PYTHON) -m venv .venv-floors
	sed 's/>=/==/' requirements.txt > .venv-floors/floors.txt
	.venv-floors/bin/pip install --quiet --requirement .venv-floors/floors.txt --editable '.[dev]'
	touch .venv-floors/installed
	$(MAKE) VENV=.venv-floors test TESTS="$(FLOOR_TESTS:%=tests/test_%.py)"

install-check:
	PYTHON=$(PYTHON) bash .ci/install-check
