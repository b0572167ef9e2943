PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-matrix test-all lint corpus docs clean

demo: $(VENV)/.package
	$(BIN)/trace demo

test: $(VENV)/.tools
	$(BIN)/pytest -n auto -m "not matrix"

test-matrix: $(VENV)/.tools
	$(BIN)/pytest -n auto -m matrix

test-all: $(VENV)/.tools
	$(BIN)/pytest -n auto

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

corpus: $(VENV)/.tools
	$(BIN)/python tests/corpus/score.py --jobs 2 $(CASES)

docs: $(VENV)/.package
	$(BIN)/python -m analyzer.report.manual > docs/rules.md

clean:
	rm -rf $(VENV) build dist *.egg-info tracer/fingerprint/*.so

$(VENV)/.requirements: requirements-run.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -r requirements-run.txt
	touch $@

$(VENV)/.package: $(VENV)/.requirements pyproject.toml setup.py $(wildcard tracer/fingerprint/kernel/*)
	$(PIP) --no-build-isolation --no-deps --editable .
	touch $@

# DeepSpeed's build imports torch, so it cannot be in the requirements file.
$(VENV)/.tools: requirements-dev.txt | $(VENV)/.package
	$(PIP) -r requirements-dev.txt
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(PIP) --no-build-isolation deepspeed==0.20.3
	touch $@
