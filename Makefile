# Each target installs what it needs into .venv first. PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
unexport PYTHONDONTWRITEBYTECODE # The tests start Python hundreds of times.

.PHONY: demo test test-quick test-all image test-containers test-gpu test-oldest lint docs install install-dev

demo: install
	"$(BIN)/fedshift" run

test-quick: install-dev
	"$(BIN)/pytest" -n 2 -m "not runs and not system" $(ARGS)

test: install-dev
	"$(BIN)/pytest" -n 2 -m "not system" $(ARGS)

# Without a Docker engine, the tests in containers skip and say so.
test-all: install-dev
	if docker info >/dev/null 2>&1; then $(MAKE) image; fi
	FEDSHIFT_IMAGE=fedshift:test "$(BIN)/pytest" -n 2 $(ARGS)

# These need a Docker engine with Compose. Where no image can be pulled, set BASE_IMAGE to one from scripts/base_image.
image:
	docker build --tag fedshift:test $(if $(BASE_IMAGE),--build-arg BASE_IMAGE=$(BASE_IMAGE)) .

test-containers: install-dev image
	FEDSHIFT_IMAGE=fedshift:test "$(BIN)/pytest" tests/containers $(ARGS)

# All that a GPU must prove. DEVICE=cpu rehearses it.
DEVICE ?= cuda
test-gpu: install-dev
	FEDSHIFT_TEST_DEVICE=$(DEVICE) "$(BIN)/pytest" tests/client_app/loading/test_cuda.py $(ARGS)
	"$(BIN)/python" benchmarks/gpu.py $(if $(filter cpu,$(DEVICE)),--tiny)

# The tests at the lower bounds of pyproject.toml, in an environment of their own. Flower brings uv along.
OLDEST := $(abspath build/oldest)
test-oldest: install-dev
	"$(BIN)/uv" venv --clear --seed --python "$(BIN)/python" "$(OLDEST)"
	"$(BIN)/uv" pip install --python "$(OLDEST)" --resolution lowest-direct -e ".[data,dicom,onnx,tensorboard]"
	"$(BIN)/uv" pip freeze --python "$(OLDEST)" --exclude-editable > "$(OLDEST)/versions.txt"
	"$(BIN)/uv" pip install --python "$(OLDEST)" --constraint "$(OLDEST)/versions.txt" -e ".[dev]"
	"$(OLDEST)/bin/pytest" -n 2 --ignore tests/containers $(ARGS)

lint: install-dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/python" scripts/link_package.py
	cd build/typing && "$(BIN)/mypy" --config-file ../../pyproject.toml -p fedshift
	cd build/typing && "$(BIN)/mypy" --config-file ../../pyproject.toml ../../examples ../../scripts ../../benchmarks

docs: install-dev
	"$(BIN)/mkdocs" build --strict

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
