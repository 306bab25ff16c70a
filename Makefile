PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= .venv-lowest
# pip compiles nothing, since few of the libraries' modules are ever imported. Python keeps those that it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-lowest lint install gpu-kit

install: .venv/installed

# A new folder each time, because the same one would only say that its run has finished.
demo: install
	$(BIN)/sapwood train examples/demo.yaml output=runs/demo-$$(date +%Y%m%d-%H%M%S)

test: install
	$(BIN)/pytest -n 2 --dist worksteal

# The oldest versions that pyproject.toml allows, which pip cannot choose. It downloads several gigabytes.
# That transformers needs torchvision for some families' images.
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct --upgrade --editable '.[dev]' \
		'torchvision>=0.26'
	$(LOWEST)/bin/pytest -n 2 --dist worksteal

lint: install
	$(BIN)/ruff check src tests benchmarks examples
	$(BIN)/ruff format --check src tests benchmarks examples
	$(BIN)/mypy

gpu-kit: install
	$(BIN)/python benchmarks/gpu_kit/build.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
