# The tests need LiteRT, which has no build for a Python newer than .python-version. The demo runs on newer ones too.
PYTHON ?= $(shell command -v python$(file <.python-version) || echo python3)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: bench-arm-loops bench-divergence bench-export bench-large-model bench-overhead
.PHONY: bench-models bench-avx2 bench-operators bench-scaling bench-memory bench-new-sizes
.PHONY: demo demo-oldest test test-aarch64 test-free-threaded test-pytorch lint format

demo: $(VENV)/.installed
	$(BIN)/nnjit demo

# The demo with every direct dependency at its lower bound in pyproject.toml.
OLDEST_VENV ?= build/oldest
demo-oldest: $(VENV)/.installed-dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(OLDEST_VENV)
	$(BIN)/uv pip install --quiet --python $(OLDEST_VENV) --resolution lowest-direct \
		--editable '.[audio,bfloat16,capi,cluster,generate,litert]'
	$(OLDEST_VENV)/bin/nnjit demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2

# LiteRT has no free-threaded build, so the tests run in the usual environment and start this one's Python.
FREE_THREADED_PYTHON ?= python3.14t
FREE_THREADED_VENV ?= build/free-threaded
test-free-threaded: $(VENV)/.installed-dev
	$(FREE_THREADED_PYTHON) -m venv $(FREE_THREADED_VENV)
	$(FREE_THREADED_VENV)/bin/python -m pip install --quiet --disable-pip-version-check --editable .
	NNJIT_FREE_THREADED_PYTHON=$(FREE_THREADED_VENV)/bin/python $(BIN)/pytest tests/runtime/test_free_threading.py

# A sample of the tests inside an emulated AArch64 Python, whose processor has all three instruction sets.
# The emulator is slow at byte-compiling, so the host does that. Tests that start a process cannot run in it.
AARCH64 ?= $(CURDIR)/build/aarch64
AARCH64_SAMPLE := test_run_into or (test_concurrency and not fork and not process_exits) \
	or (resnet8_cifar_int8 and not generic) or i8mm-resnet8_cifar_int16x8 or neon-resnet8_cifar_f32
test-aarch64: $(VENV)/.installed-dev
	PATH="$(abspath $(BIN)):$$PATH" EXTRA_PACKAGES=pytest ../shared/aarch64/setup.sh $(AARCH64)
	PYTHONPYCACHEPREFIX=$(AARCH64)/pycache $(BIN)/python -m compileall -q -x '/(tests?|idlelib|site-packages)/' \
		$(AARCH64)/conda/lib/python3.14 $(AARCH64)/site $(CURDIR)/src
	NNJIT_AARCH64_PYTHON=$(AARCH64)/python $(BIN)/pytest tests/aarch64/test_feature_detection.py
	CPU=neoverse-n2 $(AARCH64)/python -m pytest -k '$(AARCH64_SAMPLE)' \
		tests/api/test_run_into.py tests/runtime/test_concurrency.py tests/test_real_models.py

# PyTorch is large, so it gets a separate environment. Releases after 2.15 have no NNAPI client.
PYTORCH_VENV ?= build/pytorch
test-pytorch:
	$(PYTHON) -m venv $(PYTORCH_VENV)
	$(PYTORCH_VENV)/bin/python -m pip install --quiet --editable '.[capi]' pytest torch==2.15.0
	$(PYTORCH_VENV)/bin/nnjit capi $(PYTORCH_VENV)/capi
	LD_LIBRARY_PATH=$(PYTORCH_VENV)/capi/lib $(PYTORCH_VENV)/bin/pytest --noconftest tests/capi/pytorch_client.py

# Each exits 1 if it misses a threshold in benchmarks/targets.py. Pass flags as ARGS='--threads 2'.
# MODERN=DIRECTORY adds the large models to bench-models, and gives bench-divergence its models.
bench-models bench-operators bench-scaling bench-memory bench-new-sizes bench-divergence bench-large-model \
		bench-export bench-overhead: bench-%: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.$(subst -,_,$*) $(ARGS)

# Estimates with no threshold. It needs llvm-mca-22.
bench-arm-loops: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.arm_loops $(ARGS)

bench-avx2: $(VENV)/.installed-dev
	mkdir -p build
	$(CC) -O2 -shared -fPIC benchmarks/only_avx2.c -o build/only_avx2.so
	LD_PRELOAD=$(CURDIR)/build/only_avx2.so $(BIN)/python -m benchmarks.models $(ARGS)

# Long runs of the fuzzers, which the tests run only briefly. docs/security.md describes them.
FUZZ_FACTOR ?= 100
FUZZ_SECONDS ?= 3600
CORPUS := build/corpus
FUZZ := NNJIT_FUZZ_FACTOR=$(FUZZ_FACTOR) $(BIN)/pytest --numprocesses auto

.PHONY: fuzz fuzz-graphs fuzz-damaged fuzz-coverage
fuzz: fuzz-graphs fuzz-damaged fuzz-coverage

fuzz-graphs: $(VENV)/.installed-dev
	$(FUZZ) tests/fuzzing --ignore tests/fuzzing/test_damaged_models.py

fuzz-damaged: $(CORPUS)
	NNJIT_CORPUS=$(CORPUS) $(FUZZ) tests/fuzzing/test_damaged_models.py

fuzz-coverage: $(CORPUS)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[fuzz]'
	mkdir -p build/found
	PYTHONPATH=tests $(BIN)/python -m fuzzing.coverage build/found $(CORPUS) -artifact_prefix=build/ \
		-max_total_time=$(FUZZ_SECONDS) -timeout=20 -rss_limit_mb=4096

$(CORPUS): | $(VENV)/.installed-dev
	NNJIT_CORPUS=$@ $(BIN)/pytest --quiet -p fuzzing.harvest -k 'not native' \
		tests/tflite tests/nnapi tests/math tests/movement tests/recurrent tests/detection

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# pip byte-compiles a normal install but not an editable one, whose first command would then start slowly.
$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	$(BIN)/python -m compileall -q src
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	$(BIN)/python -m compileall -q src
	@touch $@ $(VENV)/.installed
