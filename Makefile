# Every target sets up what it needs, in .venv and build.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_FLAGS ?=

BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/python -m pip install --quiet
export PATH := $(PATH):$(BIN)

CPP_FILES = $(shell git ls-files '*.h' '*.c' '*.cpp' '*.cu')
CONFIGURE := cmake -G Ninja -DCMAKE_BUILD_TYPE=Release $(CMAKE_FLAGS)
EDITABLE := --editable '.[dev]' --config-settings wheel.cmake=false

.PHONY: demo test test-arm test-sanitized bench quality lint format build build-tests clean

demo: build
	$(BIN)/python examples/demo.py

test: build-tests
	ctest --test-dir build/native --output-on-failure
	$(BIN)/python -m pytest -q

# Needs Debian's g++-aarch64-linux-gnu, qemu-user and googletest. Emulation is slow, so the stress
# tests are short.
test-arm: preset-arm
	TIGHTKV_STRESS_STEPS=750 GTEST_FILTER='-*OutOfMemory*' ctest --test-dir build/arm --verbose

# Needs Debian's clang, libc++-dev, libc++abi-dev, libclang-rt-dev, libomp-dev and googletest.
# Races do not depend on the instruction set, so the thread sanitizer runs on the fastest alone.
test-sanitized: preset-address preset-threads
	build/address/tests/cpp/tightkv_tests --gtest_brief=1
	TIGHTKV_ISA= build/threads/tests/cpp/tightkv_tests --gtest_brief=1

preset-%: .venv/ready
	cmake --preset $*
	cmake --build build/$* -j $(JOBS)

bench: build
	$(PIP) optimum-quanto
	$(BIN)/tightkv bench $(ARGS)

quality: $(if $(TEXT),build)
	$(if $(TEXT),,$(error name a text to measure on: make quality TEXT=file))
	$(BIN)/tightkv eval "$(TEXT)" --measure kl --format int8 int4 int3 int2 $(ARGS)

# Needs clang-format and clang-tidy.
lint: .venv/ready
	clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	cmake --preset tidy
	run-clang-tidy -quiet -j $(JOBS) -p build/tidy '^(?!.*/nanobind/)'

format: .venv/ready
	clang-format -i $(CPP_FILES)
	$(BIN)/ruff format .

# The package runs from the source tree, with the extension of build/native installed into it.
build: build/native/build.ninja
	cmake --build build/native -j $(JOBS) --target _core
	cmake --install build/native --component python --prefix python

build-tests: build
	cmake -B build/native -DTIGHTKV_TESTS=ON
	cmake --build build/native -j $(JOBS)

build/native/build.ninja: | .venv/ready
	$(CONFIGURE) -B build/native -DTIGHTKV_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python \
		-DCMAKE_EXPORT_COMPILE_COMMANDS=ON

# torch takes gigabytes, so one that is already installed is used, which only pip can do. Otherwise
# uv is many times faster.
.venv/ready: pyproject.toml
	if $(PYTHON) -c 'import torch' 2>/dev/null; then \
		$(PYTHON) -m venv --system-site-packages .venv && $(PIP) uv $(EDITABLE); \
	else \
		$(PYTHON) -m venv .venv && $(PIP) uv && \
		{ $(BIN)/uv pip install --quiet --python $(BIN)/python $(EDITABLE) || $(PIP) $(EDITABLE); }; \
	fi
	touch $@

clean:
	rm -rf build .venv python/tightkv/*.so
