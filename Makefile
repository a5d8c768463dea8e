# Everything installs into .venv. To use an environment of your own, give its interpreter: make demo PYTHON=python
PYTHON ?= .venv/bin/python
BIN = $(dir $(shell command -v $(PYTHON)))
ifeq ($(PYTHON),.venv/bin/python)
INSTALLED = .venv/.installed
INSTALLED_DEV = .venv/.installed-dev
endif

.PHONY: demo test test-frameworks lint lab bench

demo: $(INSTALLED)
	@$(PYTHON) data/demo.py

test: $(INSTALLED_DEV)
	$(PYTHON) -m pytest -q -n auto --dist loadfile --ignore tests/frameworks

# The frameworks are large and pin much, so they get an environment of their own. Each worker imports one, so its
# bytecode must be cached.
test-frameworks: build/frameworks/.installed
	PYTHONDONTWRITEBYTECODE= build/frameworks/bin/python -m pytest -q -n auto --disable-warnings tests/frameworks

lint: $(INSTALLED_DEV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(BIN)lint-imports

lab: $(INSTALLED_DEV)
	$(PYTHON) -m jupyterlab notebooks/gate.ipynb

bench: $(INSTALLED_DEV)
	$(PYTHON) -m tests.benchmarks.peers

build/frameworks/.installed: pyproject.toml tests/frameworks/requirements.txt
	python3 -m venv --clear build/frameworks
	build/frameworks/bin/python -m pip install --quiet uv
	build/frameworks/bin/uv pip install --quiet --system-certs --python build/frameworks --editable . -r tests/frameworks/requirements.txt
	touch $@

.venv/bin/python:
	python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "evalkit needs Python 3.11 or newer")'
	python3 -m venv .venv

.venv/.installed: EXTRAS =
.venv/.installed-dev: EXTRAS = [dev]
.venv/.installed .venv/.installed-dev: pyproject.toml | .venv/bin/python
	$(PYTHON) -m pip install --quiet --editable '.$(EXTRAS)'
	$(PYTHON) -m compileall -q evalkit
	touch $@
