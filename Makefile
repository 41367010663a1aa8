# Each target sets up .venv first, from the lock file. PYTHON=... picks the interpreter for a new one.
PYTHON ?= $(shell sh .ci/newest-python)
BIN := .venv/bin

.PHONY: run test test-all lint benchmark findings notebooks lock

run: .venv/.installed
	$(BIN)/sr-jax --config=configs/digits_sr.py

test: .venv/.installed-dev
	$(BIN)/pytest -n 2

test-all: .venv/.installed-dev
	$(BIN)/pytest -n 2 -m ''

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/.installed
	$(BIN)/python experiments/benchmark/run.py $(if $(TORCH_PYTHON),--torch-python=$(TORCH_PYTHON))

findings: .venv/.installed
	$(BIN)/python experiments/findings/page.py

notebooks: .venv/.installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter execute --inplace experiments/notebooks/*.ipynb

lock: .venv/.installed
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 --no-header --no-annotate \
		--quiet --output-file requirements.lock

$(BIN)/python:
	@test -n "$(PYTHON)" || { echo "sr_jax needs Python 3.11, 3.12 or 3.13. Name one: make PYTHON=..." >&2; exit 2; }
	"$(PYTHON)" -m venv .venv

.venv/.installed: pyproject.toml requirements.lock | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable .
	touch $@

.venv/.installed-dev: pyproject.toml requirements.lock | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable '.[dev]'
	touch $@ .venv/.installed
