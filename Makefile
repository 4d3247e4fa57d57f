PYTHON ?= python3
BIN = .venv/bin
BESIDES_TORCH = pytest hypothesis $(shell sed '/^\#/d; /^torch/d; s/>=.*//' requirements.txt)
LAYER_TESTS = $(addprefix tests/test_, triplu.py shapes.py pyramid.py models.py released.py)

.PHONY: demo test test-torch lint

demo: .venv/installed
	$(BIN)/python train.py config/quickstart.py
	$(BIN)/python sample.py --out_dir=out/quickstart --start="The class"

test: .venv/installed
	$(BIN)/python -m pytest

# The layers under another release of torch, in an environment of its own: make test-torch TORCH=2.11
test-torch:
	$(if $(TORCH),,$(error name a release, as in: make test-torch TORCH=2.11))
	$(PYTHON) -m venv .venv-$(TORCH)
	.venv-$(TORCH)/bin/python -m pip install --quiet "torch==$(TORCH).*" $(BESIDES_TORCH)
	.venv-$(TORCH)/bin/python -m pytest $(LAYER_TESTS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: requirements.txt requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	touch $@
