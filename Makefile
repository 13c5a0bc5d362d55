PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-wine pytest lint bench runtime-wheel bytecode

demo: bytecode
	$(BIN)/python -m drypoint demo

test: .venv/dev.stamp
	$(MAKE) --no-print-directory --jobs=2 --keep-going lint pytest

pytest: bytecode
	$(BIN)/pytest -q --numprocesses=logical --maxprocesses=8 --dist=worksteal

# On Windows' own Python and torch. For example: make test-wine ARGS="-k cache"
WINE_TESTS := tests/system/test_native_code.py tests/system/test_other_systems.py tests/backend/test_cache.py \
	tests/runtime/test_model.py tests/runtime/test_frozen.py tests/runtime/native/test_threads.py \
	tests/cli/test_commands.py tests/codegen/kernels/test_kernels.py tests/jit/guards \
	tests/jit/test_processes.py tests/jit/test_breaks.py tests/capture/autograd/test_steps.py \
	tests/lowering/test_arithmetic.py tests/lowering/test_data.py tests/lowering/test_random.py

test-wine:
	tools/wine.sh -m pytest -q -m "not linux" $(WINE_TESTS) $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

runtime-wheel: .venv/dev.stamp
	$(BIN)/python tools/runtime_wheel.py dist

# For example: make bench ARGS="--workloads vit,resnet50 --fast", or make bench ARGS=--precision
bench: .venv/bench.stamp
	$(BIN)/python -m benchmarks.run $(ARGS)

# As pip does for any other package. An editable install lacks it where Python may not write its own.
bytecode: .venv/dev.stamp
	$(BIN)/python -m compileall -q src

.venv/dev.stamp: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# llama.cpp is a fair peer only when it is built for this CPU, which takes some minutes.
.venv/bench.stamp: .venv/dev.stamp
	$(BIN)/pip install --quiet --no-binary llama-cpp-python --editable ".[bench]"
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry
	touch $@
