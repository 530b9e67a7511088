# Panda3D, which the house and the tests need, has no build for a later Python. The quick start runs on any.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
SEED ?= 0
BIN := .venv/bin
INSTALLED := .venv/.installed
CORE := .venv/.core-installed
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --editable
RUN := checkpoints/quickstart$(if $(filter-out 0,$(SEED)),-seed-$(SEED))

.PHONY: install install-test-simulators quickstart test test-slow lint check-gpu

install: $(INSTALLED)

# The quick start needs no extra, and so no compiler.
$(CORE): pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) .
	touch $@

$(INSTALLED): $(CORE)
	$(PIP_INSTALL) '.[dev]'
	touch $@

# The slow tests install each of these on first use.
install-test-simulators: $(foreach name,alfred habitat minedojo,.venv-test-$(name)/installed)

.venv-test-%/installed:
	scripts/setup_$*.sh --without-engine $(@D)
	touch $@

# `--ckpt_path last` starts the run if there is none, and otherwise resumes it.
quickstart: $(CORE)
	$(BIN)/lightning fit --config configs/quickstart.yaml --seed_everything $(SEED) \
		--trainer.default_root_dir $(RUN) --ckpt_path last
	$(BIN)/lightning test --ckpt_path $(RUN)/last.ckpt

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal
	$(BIN)/pytest tests/devices --simulate-device --numprocesses auto --maxprocesses 8 --dist worksteal

test-slow: install
	$(BIN)/pytest -m slow --numprocesses 2 --dist worksteal $(OPTIONS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It installs nothing: without .venv it uses the machine's own Python, as on a GPU image with no network.
check-gpu:
	$(or $(wildcard $(BIN)/python),python3) scripts/check_gpu.py $(OPTIONS)
