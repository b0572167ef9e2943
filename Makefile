PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-matrix test-matrix-ci test-all lint corpus stress bench bench-record bench-analysis bench-verify docs gpu gpu-build gpu-test gpu-ranks gpu-corpus gpu-bench bytecode clean

demo: $(VENV)/.package
	$(BIN)/trace demo

test: $(VENV)/.tools bytecode
	$(BIN)/pytest -n auto --dist worksteal -m "not matrix"

test-matrix: $(VENV)/.tools bytecode
	$(BIN)/pytest -n auto --dist worksteal -m matrix

test-all: test test-matrix

# On two cores the whole matrix does not fit into CI's 45 minutes. This part judges real programs.
CI_MATRIX := tests/test_corpus.py tests/test_libraries.py tests/test_install.py \
	tests/analyzer/rules/test_variants.py tests/replay/experiments tests/cli/test_verify.py
test-matrix-ci: $(VENV)/.tools bytecode
	$(BIN)/pytest -n auto --dist worksteal -m matrix $(CI_MATRIX)

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

corpus: $(VENV)/.tools bytecode
	$(BIN)/python -m tests.corpus.score --jobs 2 $(CASES)

stress: $(VENV)/.tools bytecode
	$(BIN)/python -m tests.stress.kills
	$(BIN)/python -m tests.stress.traces
	$(BIN)/python -m tests.stress.capsules

bench: bench-record bench-analysis bench-verify

OVERHEAD := $(BIN)/python -m benchmarks.overhead --pairs 3
bench-record: bytecode
	$(BIN)/python -m benchmarks.fingerprint
	for kind in gpt cnn mlp; do $(OVERHEAD) $$kind --turns 100 || exit; done
	$(OVERHEAD) gpt --turns 40 --ranks 2
	$(OVERHEAD) cnn --turns 60 --ranks 2
	$(OVERHEAD) gpt --turns 40 --level module
	$(OVERHEAD) gpt --turns 8 --level op --debug-mode

bench-verify: bytecode
	$(BIN)/python -m benchmarks.experiments

# RUNS=FOLDER keeps the 8 GB of runs for the next time.
bench-analysis: bytecode
	$(BIN)/python -m benchmarks.check $(RUNS)
	$(BIN)/python -m benchmarks.diff $(RUNS)

docs: $(VENV)/.package
	$(BIN)/python -m ranktrace._analyzer.report.rules_page > docs/rules.md
	$(BIN)/python -m ranktrace._tracer.format.reference docs/format.md

# From the checkout, with the packages that PYTHON has: nothing is installed or downloaded.
GPU_PARTS := gpu-test gpu-ranks gpu-corpus gpu-bench
gpu:
	$(MAKE) --keep-going $(GPU_PARTS)

$(GPU_PARTS): export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
$(GPU_PARTS): gpu-build
gpu-build:
	@$(PYTHON) -m tests.gpu.requirements
	-$(PYTHON) setup.py --quiet build_ext --inplace

GPU_CORPUS := tests/gpu/test_corpus.py tests/gpu/test_experiments.py
GPU_RANKS := tests/gpu/test_nccl.py tests/gpu/test_megatron.py
GPU_PYTEST := $(PYTHON) -m pytest -n auto --maxprocesses 12 --dist worksteal --durations 5
gpu-test:
	$(GPU_PYTEST) tests/gpu $(addprefix --ignore ,$(GPU_RANKS) $(GPU_CORPUS))

gpu-ranks:
	$(GPU_PYTEST) $(GPU_RANKS)

gpu-corpus:
	$(GPU_PYTEST) $(GPU_CORPUS)

GPU_OVERHEAD := $(PYTHON) -m benchmarks.overhead --gpu --pairs 1 --turns 16
gpu-bench:
	$(PYTHON) -m benchmarks.fingerprint --device cuda
	$(PYTHON) -m benchmarks.snapshots trained --device cuda
	$(PYTHON) -m benchmarks.snapshots frozen --device cuda
	$(GPU_OVERHEAD) gpt124m
	$(GPU_OVERHEAD) gpt124m --fake-ranks 8 --micro-batches 4
	$(GPU_OVERHEAD) deep
	$(GPU_OVERHEAD) deep --fake-ranks 8

# As an installed package has it. Under PYTHONDONTWRITEBYTECODE each process would compile anew.
bytecode: $(VENV)/.package
	$(BIN)/python -m compileall -q tracer analyzer replay ranktrace

clean:
	rm -rf $(VENV) build dist *.egg-info tracer/fingerprint/*.so

$(VENV)/.requirements: requirements-run.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -r requirements-run.txt
	touch $@

$(VENV)/.package: $(VENV)/.requirements pyproject.toml setup.py $(wildcard tracer/fingerprint/kernel/*)
	$(PIP) --no-build-isolation --no-deps --editable .
	touch $@

# DeepSpeed's build imports torch, so it cannot be in the requirements file. Nor can torchtitan,
# whose trainer needs much that the tests do not.
$(VENV)/.tools: requirements-dev.txt | $(VENV)/.package
	$(PIP) -r requirements-dev.txt
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(PIP) --no-build-isolation deepspeed==0.20.3
	$(PIP) --no-deps torchtitan==0.4.0 spmd_types==0.3.1
	touch $@
