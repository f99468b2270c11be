PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Tests start many interpreters, and each would compile every library again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint docs reference install

demo: $(VENV)/installed
	$(BIN)/dimly demo

test: $(VENV)/installed-dev
	$(BIN)/pytest -n auto --dist loadgroup -m 'not long'

test-all: $(VENV)/installed-dev
	$(BIN)/pytest -n auto --dist loadgroup

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/installed-dev
	$(BIN)/zensical build --strict --clean

reference: $(VENV)/installed-dev
	$(BIN)/python tools/write_reference.py

install: $(VENV)/installed
$(BIN)/pip:
	$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "dimly needs Python 3.11 or later")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@ $(VENV)/installed
