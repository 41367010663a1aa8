# Each target sets up .venv first, from the lock file. PYTHON=... picks the interpreter for a new one.
PYTHON ?= $(shell sh .ci/newest-python)
BIN := .venv/bin
# JAX's build for this machine's GPU, if it has one. EXTRA=tpu names another, and EXTRA= keeps to the CPU.
ifeq ($(origin EXTRA),undefined)
EXTRA := $(if $(PYTHON),$(shell "$(PYTHON)" -I sr_jax/runtime/gpus.py))
endif
READY := .venv/.installed $(if $(EXTRA),.venv/.extra-$(EXTRA))
# The tests that need PyTorch have an environment of their own, since its usual build is several GB.
TORCH ?= torch
OLDEST_PYTHON ?= $(PYTHON)

.PHONY: run test test-all test-torch test-jax-0.11 test-onnx lint docs benchmark gpu-check census findings notebooks lock

run: $(READY)
	$(BIN)/sr-jax --config=configs/digits_sr.py

test: .venv/.installed-dev
	$(BIN)/pytest -n 2

test-all: .venv/.installed-dev
	$(BIN)/pytest -n 2 -m ''

# This environment may have the oldest JAX, so the CPU kernels are tested in it too.
test-torch: .venv-torch/.installed
	.venv-torch/bin/pytest -n 2 -m '' $$(grep -rl --include='test_*.py' 'importorskip("torch")' tests) tests/kernels/test_cpu_*.py \
		-k 'not avx2 and not for_arm'

# The GPU kernels must also lower on the oldest JAX that gets them.
test-jax-0.11: .venv/.installed-dev .jax-0.11/.installed
	PYTHONPATH=.jax-0.11 $(BIN)/pytest -m slow tests/kernels/test_pallas_gpu.py -k lower_for_a_gpu

test-onnx: .venv/.installed-dev .venv-onnx/.installed
	PYTHONPATH=$(CURDIR)/.venv-onnx $(BIN)/pytest -n 2 -m '' tests/interop/test_onnx.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.installed-docs
	$(BIN)/mkdocs build
	@echo 'The manual is in site/. To read it with search: $(BIN)/mkdocs serve'

benchmark: $(READY)
	$(BIN)/python experiments/benchmark/run.py $(if $(TORCH_PYTHON),--torch-python=$(TORCH_PYTHON)) $(FLAGS)

gpu-check: $(READY)
	$(BIN)/python experiments/benchmark/gpu_check.py $(if $(TORCH_PYTHON),--torch-python=$(TORCH_PYTHON)) $(FLAGS)

census: .cuda-plugin/.installed
	$(BIN)/python experiments/benchmark/census.py --store --card=h100 --card=a100 --card=a6000 $(FLAGS)

findings: .venv/.installed
	$(BIN)/python experiments/findings/page.py

notebooks: .venv/.installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter execute --inplace $(filter-out %/colab.ipynb,$(wildcard experiments/notebooks/*.ipynb))

lock: .venv/.installed
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --extra docs --universal --python-version 3.11 --no-header --no-annotate \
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

.venv/.installed-docs: pyproject.toml requirements.lock | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint requirements.lock --editable '.[docs]'
	touch $@ .venv/.installed

# A new driver can change the extra. Two CUDA plug-ins fail together, and their libraries share files, so the other one goes first.
cuda_packages = jax-cuda$(1)-plugin jax-cuda$(1)-pjrt nvidia-cudnn-cu$(1) nvidia-nccl-cu$(1) nvidia-nvshmem-cu$(1)
REPLACED_BY_cuda := $(call cuda_packages,12)
REPLACED_BY_cuda12 := $(call cuda_packages,13)

.venv/.extra-%: .venv/.installed
	rm -f .venv/.extra-*
	$(if $(REPLACED_BY_$*),$(BIN)/python -m pip uninstall -qq --yes $(REPLACED_BY_$*))
	$(BIN)/python -m pip install --constraint requirements.lock --editable '.[$*]'
	touch $@

.venv-torch/.installed: pyproject.toml requirements.lock
	"$(OLDEST_PYTHON)" -m venv .venv-torch
	.venv-torch/bin/python -m pip install --quiet '$(TORCH)' pyautoattack==0.2.0
	.venv-torch/bin/python -m pip install --quiet --constraint requirements.lock --editable '.[dev]'
	.venv-torch/bin/python -m pip install --quiet --no-deps timm==1.0.32
	touch $@

.jax-0.11/.installed: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target .jax-0.11 jax==0.11.2 jaxlib==0.11.2
	touch $@

# What the extra `onnx` adds, and the older Orbax that it brings. It goes on the path before .venv.
.venv-onnx/.installed: .ci/onnx.lock | $(BIN)/python
	rm -rf .venv-onnx
	$(BIN)/python -m pip install --quiet --no-deps --target .venv-onnx --requirement .ci/onnx.lock
	touch $@

# XLA's compiler for NVIDIA GPUs. It stays out of .venv, where JAX would try to start it.
.cuda-plugin/.installed: .venv/.installed
	$(BIN)/python -m pip install --quiet --upgrade --target .cuda-plugin \
		"jax-cuda13-plugin[with-cuda]==$$($(BIN)/python -c 'import jax; print(jax.__version__)')"
	touch $@
