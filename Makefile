PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test test-slow lint race gpu-check

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/edgerun demo

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

race: $(INSTALLED)
	$(BIN)/python -m benchmarks.race vit smollm swan-tiny vla-tiny simo-tiny
	$(BIN)/python -m benchmarks.verbs swan-tiny vit
	$(BIN)/python -m benchmarks.performance_page

# Installs and downloads nothing: it uses $(PYTHON) as it is. PARTS names the parts to run.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(PARTS)
