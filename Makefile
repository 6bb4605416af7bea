PYTHON ?= python3
BIN := .venv/bin
CXX_FILES := $(wildcard csrc/*/*.cuh csrc/*/*.cpp csrc/*/*.h tests/*/*.h tests/*/*.cpp tests/sim/*/*.h tests/sim/*/*.cpp tests/sim/*/*.cu)
OLD_NVRTCS := build/nvrtc/12.6 build/nvrtc/12.8 build/nvrtc/12.9

.PHONY: test test-all lint format demo docs examples benchmark blackwell

test: lint $(OLD_NVRTCS)
	$(BIN)/pytest -q -n auto --maxprocesses 8

test-all: lint $(OLD_NVRTCS)
	$(BIN)/pytest -q -n auto --maxprocesses 8 --every-case

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_FILES)

demo: .venv/installed
	$(BIN)/python examples/demo.py

docs: .venv/installed
	$(BIN)/mkdocs build

examples: .venv/installed
	ls examples/*.py | xargs -n 1 -P 2 $(BIN)/python

benchmark: .venv/installed
	$(BIN)/python benchmarks/attention.py
	$(BIN)/python benchmarks/attention_training.py
	$(BIN)/python benchmarks/shapes.py
	$(BIN)/python benchmarks/packed.py
	$(BIN)/python benchmarks/paged.py
	$(BIN)/python benchmarks/integer.py
	$(BIN)/python benchmarks/mx.py
	$(BIN)/python benchmarks/layers.py
	$(BIN)/python benchmarks/checkpoints.py
	$(BIN)/python benchmarks/models.py
	$(BIN)/python benchmarks/workloads.py
	$(BIN)/python benchmarks/chart.py

# For the owner of an sm_100 or sm_103. A check that fails or hangs ends the run.
blackwell: .venv/installed
	for family in attention attention_backward grouped integer mx; do timeout 600 $(BIN)/python -m torchext.self_check $$family || exit; done
	$(BIN)/pytest -q -n auto --maxprocesses 8 -k "sm80 or sm100 or sm103"
	$(MAKE) benchmark

.venv/installed: pyproject.toml setup.py $(wildcard csrc/launcher/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@

# Those of PyTorch's builds for CUDA 12, for tests/test_old_nvrtc.py.
build/nvrtc/%: | .venv/installed
	$(BIN)/python -m pip install --quiet --no-deps --target $@ 'nvidia-cuda-nvrtc-cu12==$*.*'
