PYTHON ?= python3
BIN := .venv/bin
CXX_FILES := $(wildcard csrc/*/*.cuh csrc/*/*.cpp csrc/*/*.h tests/*/*.h tests/sim/*/*.h tests/sim/*/*.cpp tests/sim/*/*.cu)

.PHONY: test lint format demo benchmark

test: lint
	$(BIN)/pytest -q -n auto --maxprocesses 8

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

benchmark: .venv/installed
	$(BIN)/python benchmarks/attention.py
	$(BIN)/python benchmarks/attention_training.py
	$(BIN)/python benchmarks/integer.py
	$(BIN)/python benchmarks/mx.py

.venv/installed: pyproject.toml setup.py $(wildcard csrc/launcher/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@
