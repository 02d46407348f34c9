# Everything is installed into .venv, which is made on first use.
PYTHON ?= python3
BIN := .venv/bin
# Installed only where Python has no torch yet.
TORCH := torch==2.13.0
NATIVE := CMakeLists.txt pyproject.toml $(shell find csrc cmake -type f)

.PHONY: demo test test-install lint bench clean

demo: .venv/installed
	$(BIN)/hwsafe demo

test: .venv/installed .venv/tools
	$(BIN)/python -m pytest

test-install: .venv/installed .venv/tools
	$(BIN)/python -m pytest -m install

lint: .venv/installed .venv/tools
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/clang-format --dry-run --Werror $(shell git ls-files '*.cpp' '*.h' '*.cu' '*.cuh')

bench: .venv/installed
	$(BIN)/python -m benchmarks

-include tests/*/targets.mk

clean:
	rm -rf .venv .cache build

# A .pth file shares the packages of a Python that has torch, even if it is a venv itself.
.venv/ready:
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -c 'import torch' 2>/dev/null \
	  || { site=$$($(PYTHON) -c 'import torch; print(torch.__path__[0] + "/..")' 2>/dev/null) \
	    && echo "$$site" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/torch.pth"; } \
	  || $(BIN)/python -m pip install --quiet $(TORCH)
	touch $@

.venv/installed: .venv/ready $(NATIVE)
	$(BIN)/python -m pip install --quiet 'scikit-build-core>=0.11' 'pybind11>=3.0'
	$(BIN)/python -c 'import shutil, sys; sys.exit(not shutil.which("cmake"))' \
	  || $(BIN)/python -m pip install --quiet cmake ninja
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pip install --quiet --no-build-isolation \
	  --config-settings build-dir=build/dev --editable .
	touch $@

.venv/tools: .venv/ready requirements-dev.txt
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	touch $@
