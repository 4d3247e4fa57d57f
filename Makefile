PYTHON ?= python3
BIN = .venv/bin
NEW_ENOUGH = import sys; sys.version_info >= (3, 11) or sys.exit('nanopoly needs Python 3.11 or later; name one, as in: make demo PYTHON=python3.12')
BESIDES_TORCH = pytest hypothesis $(shell sed '/^\#/d; /^torch/d; s/>=.*//' requirements.txt)
LAYER_TESTS = $(addprefix tests/test_, triplu.py shapes.py pyramid.py models.py hosts.py released.py)

.PHONY: demo quick test test-torch gpu league lesson lint

demo: .venv/installed
	$(BIN)/python train.py config/quickstart.py
	$(BIN)/python sample.py --out_dir=out/quickstart --start="The class"

quick: .venv/for-tests
	$(BIN)/python -m pytest -q -n auto --maxprocesses=4 -m "not slow"

test: .venv/for-tests
	$(BIN)/python -m pytest -n auto --maxprocesses=4

# The layers under another release of torch, in an environment of its own: make test-torch TORCH=2.11
test-torch:
	$(if $(TORCH),,$(error name a release, as in: make test-torch TORCH=2.11))
	$(PYTHON) -m venv .venv-$(TORCH)
	.venv-$(TORCH)/bin/python -m pip install --quiet "torch==$(TORCH).*" $(BESIDES_TORCH)
	.venv-$(TORCH)/bin/python -m pytest $(LAYER_TESTS)

# With $(PYTHON) and the torch that it has. The report is out/gpu.txt.
gpu:
	$(PYTHON) -m scripts.check_gpu

# Hours on a CPU. The rules are in config/league.py. For some only: make league STAGES="steps seconds"
league: .venv/installed
	$(BIN)/python -m scripts.run_league $(STAGES) --compile=true
	$(BIN)/python -m scripts.write_results

# The .md files are the sources. This runs them into notebooks, and copies out the README's picture.
lesson: .venv/for-tests
	$(BIN)/python -m jupytext --to ipynb --set-kernel python3 docs/lesson.md docs/lesson2.md
	$(BIN)/python -m nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False docs/lesson.ipynb docs/lesson2.ipynb
	$(BIN)/python -m nbconvert --coalesce-streams --inplace docs/lesson.ipynb docs/lesson2.ipynb
	$(BIN)/python -c "import base64, nbformat, sys; \
		[cell] = [c for c in nbformat.read('docs/lesson.ipynb', 4).cells if 'readme' in c.metadata.get('tags', [])]; \
		sys.stdout.buffer.write(base64.b64decode(cell.outputs[0].data['image/png']))" > docs/img/why_multiply.png

lint: .venv/for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# A .venv is made anew only if it has no pip, or too old a Python.
.venv/installed: requirements.txt
	@$(BIN)/python -c "import pip; $(NEW_ENOUGH)" 2>/dev/null || { $(PYTHON) -c "$(NEW_ENOUGH)" && $(PYTHON) -m venv --clear .venv; }
	$(BIN)/python -m pip install --quiet -r requirements.txt
	touch $@

.venv/for-tests: .venv/installed requirements-dev.txt
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	touch $@
