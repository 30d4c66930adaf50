PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
CPU_TORCH := torch==2.13.0+cpu

.PHONY: demo test test-quick lint format docs sanitize wheel environment

demo: .venv/.package
	$(BIN)/unmat match

test: .venv/.tools
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

# Leaves out the tests that wait for a compiler, an emulator, another process or a whole model.
SLOW := cuda or shim or reference or screen or compil or composition or derivatives or distributed \
	or model or generate or masks or transformers or example or docs or cli or tensor_cores
test-quick: .venv/.tools
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -k 'not ($(SLOW))'

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: .venv/.tools
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

docs: .venv/.tools
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs
	@echo "Open build/docs/index.html"

sanitize: .venv/.tools
	PYTHON=$(BIN)/python sh tests/sanitize.sh

wheel:
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT \
		&& $(MAKE) environment VENV="$$folder/venv" \
		&& "$$folder/venv/bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$$folder" . \
		&& cd "$$folder" && venv/bin/python -m pip install --quiet unmat-*.whl && venv/bin/unmat match

# PyPI's PyTorch for Linux brings gigabytes of CUDA libraries. Without a GPU, first look for the CPU
# build in pip's own sources and then in PyTorch's index; failing both, the package's install takes PyPI's.
environment:
	$(PYTHON) -m venv $(VENV)
	@nvidia-smi -L >/dev/null 2>&1 || [ "$$(uname)" != Linux ] \
		|| $(INSTALL) '$(CPU_TORCH)' 2>/dev/null \
		|| $(INSTALL) '$(CPU_TORCH)' --retries 1 --index-url https://download.pytorch.org/whl/cpu \
		|| echo "Found no CPU build of PyTorch; installing the default one."

.venv/.package: pyproject.toml
	$(MAKE) environment
	$(INSTALL) -e .
	touch $@

.venv/.tools: .venv/.package
	$(INSTALL) -e ".[$$($(BIN)/python -c 'import torch; print("dev" if torch.version.cuda else "dev,compilers")')]"
	touch $@
