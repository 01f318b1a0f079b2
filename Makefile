PYTHON ?= python3
BIN := .venv/bin

.PHONY: notebook notebooks docs demo test test-gpu chromium lint format

# Tunes a layer norm, on the GPU if there is one. A second run answers from the cache.
demo: .venv/.installed
	$(BIN)/fuser-dsl tune layer_norm --trials 24

# Idle OpenMP threads must sleep, or the two workers take turns spinning. Many tests start a
# process, which needs our bytecode even where Python is told to write none.
test: .venv/.installed-dev $(if $(CI),chromium)
	$(BIN)/python -m compileall -q fuser_dsl schedules tuning
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist worksteal

# The GPU tests, then random fusions of up to 1e8 elements. FUZZ takes the fuzzer's options.
FUZZ ?= --accepted 2000 --processes 8
test-gpu: .venv/.installed-dev
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "There is no CUDA device."'
	$(BIN)/pytest -m gpu -n 4 --dist worksteal
	$(BIN)/python tests/fuzz.py cuda --mode large $(FUZZ)

# The browser test is skipped without it, except in CI.
chromium:
	command -v chromium || { apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium; }

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Its root is the project's, so that the lessons' links reach the manual.
notebook: .venv/.installed-notebook
	$(BIN)/jupyter lab --ServerApp.root_dir=. --LabApp.default_url=/lab/tree/notebooks

# Refreshes the saved outputs. With an empty cache, the searches really run.
notebooks: .venv/.installed-notebook
	cache=$$(mktemp -d) && trap 'rm -r "$$cache"' EXIT && \
	FUSER_DSL_CACHE=$$cache $(BIN)/jupyter nbconvert --execute --inplace notebooks/*.ipynb \
		--ExecutePreprocessor.record_timing=False

# Refreshes the API reference, the manual's listings and the README's chart.
docs: .venv/.installed-notebook
	$(BIN)/python -m tools.api_reference
	$(BIN)/python -m tools.listings README.md docs/*.md
	$(BIN)/python -m tools.chart

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: setup.cfg constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[cuda,xgboost]'
	touch $@

.venv/.installed-notebook: setup.cfg constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[cuda,xgboost,notebook]'
	touch .venv/.installed $@

.venv/.installed-dev: setup.cfg constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[cuda,xgboost,notebook,ray,dev]'
	touch .venv/.installed $@
