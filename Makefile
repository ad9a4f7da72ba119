# The version in .python-version, if it is installed: onnxruntime has no build for a later one yet.
VERSION := $(shell cat .python-version)
PYTHON ?= $(shell python$(VERSION) -c '' 2>/dev/null && echo python$(VERSION) || echo python3)
BIN := .venv/bin
RECENT := -c 'import sys; sys.exit(sys.version_info < (3, 14))'

.PHONY: demo test lint venv

demo: .venv/.demo
	$(BIN)/principals demo

test: lint
	OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Keeps .venv if its Python runs, is recent enough and has pip. Otherwise it builds a new one.
venv:
	@if $(BIN)/python $(RECENT) 2>/dev/null && $(BIN)/pip --version >/dev/null 2>&1; then exit 0; fi; \
	if ! $(PYTHON) $(RECENT) 2>/dev/null; then \
	  echo "principals needs Python 3.14 or newer, and $(PYTHON) is $$($(PYTHON) --version 2>/dev/null || echo missing)." >&2; \
	  echo "Name another one, for example: make $(MAKECMDGOALS) PYTHON=python$(VERSION)" >&2; \
	  exit 1; \
	fi; \
	echo "Building .venv with $$($(PYTHON) --version)."; \
	if ! $(PYTHON) -m venv --clear .venv; then \
	  echo "Could not build .venv. On Debian and Ubuntu, install the package python3-venv." >&2; \
	  exit 1; \
	fi

# .venv/.demo and .venv/.dev record that the extra of that name is installed. The shell checks them,
# since make reads a file's date before `venv` has had the chance to clear it.
.venv/.%: venv
	@if [ -f $@ ] && [ -z "$$(find pyproject.toml constraints.txt -newer $@)" ]; then exit 0; fi; \
	echo "Installing principals[$*] and the packages that it needs into .venv."; \
	if ! $(BIN)/pip show --quiet torch 2>/dev/null; then \
	  echo "This downloads PyTorch. On Linux its default build brings CUDA: about 3 GB to download,"; \
	  echo "and 6 GB on disk. A build without CUDA takes about 2 GB on disk, all packages included."; \
	  echo "To use one, stop now, install the version in constraints.txt with $(BIN)/pip as PyTorch's"; \
	  echo "site describes, and run make again."; \
	fi; \
	$(BIN)/pip install --constraint constraints.txt --editable ".[$*]" && touch $@
