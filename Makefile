# Each target installs what it needs into .venv first. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin

.PHONY: demo test lint install install-dev

demo: install
	"$(BIN)/fedshift" run

test: install-dev
	"$(BIN)/pytest" -n 2 $(ARGS)

lint: install-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/python" scripts/link_package.py
	cd build/typing && "$(BIN)/mypy" --config-file ../../pyproject.toml -p fedshift
	cd build/typing && "$(BIN)/mypy" --config-file ../../pyproject.toml ../../examples ../../scripts ../../benchmarks

install: $(VENV)/.installed
install-dev: $(VENV)/.installed-dev

$(VENV)/bin/pip:
	$(PYTHON) -m venv "$(VENV)"

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	"$(BIN)/pip" install -e .
	touch "$@"

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/bin/pip
	"$(BIN)/pip" install -e ".[dev]"
	touch "$@" "$(VENV)/.installed"
