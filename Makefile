PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses logical --maxprocesses 4
PROMPT ?= Write a Python function that checks whether a word is a palindrome, and explain how it works.
REPORT ?= gpu-check.json
NATIVE := CMakeLists.txt $(shell find executor/backends/cpu/native -type f)

.PHONY: run test quick lint gpu-check

run: .venv/installed
	@$(BIN)/specphase generate "$$PROMPT"
export PROMPT

test: lint
	$(PYTEST)

quick: .venv/dev-installed
	$(PYTEST) -m 'not slow'

lint: .venv/dev-installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

# Uses $(PYTHON) as it is, with the dependencies and the `cuda` extra: nothing is built or downloaded.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --report $(REPORT) $(PARTS)

# PyPI's torch for Linux brings gigabytes of CUDA libraries. Without a GPU, take a CPU build:
# one that pip is already set up to find, or else the one from PyTorch's own index.
CPU_TORCH := torch==2.13.0+cpu
.venv/torch-installed:
	$(PYTHON) -m venv .venv
	@if nvidia-smi -L >/dev/null 2>&1; then $(BIN)/pip install -q torch flashinfer-python==0.7.8; \
	elif [ "$$(uname -s)" = Linux ]; then $(BIN)/pip install -q $(CPU_TORCH) 2>/dev/null || \
		$(BIN)/pip install -q $(CPU_TORCH) --index-url https://download.pytorch.org/whl/cpu; fi
	@touch $@

.venv/installed: .venv/torch-installed pyproject.toml $(NATIVE)
	$(BIN)/pip install -q -e .
	@touch $@

# The tests run the Python of FlashInfer and of three drafter packages on the CPU, without their CUDA dependencies.
.venv/dev-installed: .venv/torch-installed pyproject.toml $(NATIVE)
	$(BIN)/pip install -q -e '.[dev]'
	$(BIN)/pip install -q --no-deps flashinfer-python==0.7.8 speculators==0.9.0 specforge==0.2.0 dflash==0.1.0
	@touch $@ .venv/installed
