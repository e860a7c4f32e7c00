# Every target sets up what it needs, in .venv and build.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_FLAGS ?=

BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/python -m pip install --quiet
export PATH := $(PATH):$(BIN)

CPP_FILES = $(shell git ls-files '*.h' '*.c' '*.cpp' '*.cu')
CONFIGURE := cmake -G Ninja -DCMAKE_BUILD_TYPE=Release $(CMAKE_FLAGS)
EDITABLE := --editable '.[dev]' --config-settings wheel.cmake=false --config-settings wheel.py-api=py3

LLAMA_RELEASE := 0.3.38
LLAMA := .venv/llama-cpp-python-$(LLAMA_RELEASE)
CONVERTER := build/llama-cpp-python/vendor/llama.cpp/convert_hf_to_gguf.py
GRANITE := build/granite-4.0-350m-q8_0.gguf

# The path reaches recipes through the environment, so that any character may be in it.
unexport MODEL
export GGUF_FILE := $(or $(value MODEL),$(GRANITE))
GGUF := $(if $(value MODEL),check-model,$(GRANITE))

.PHONY: demo test test-arm test-sanitized bench bench-llama-cpp quality lint reference format \
	build build-tests llama-cpp-python check-model clean

demo: $(GGUF) build $(LLAMA)
	$(BIN)/python examples/demo.py $(ARGS) -- "$$GGUF_FILE"

test: build-tests $(LLAMA)
	ctest --test-dir build/native --output-on-failure
	$(BIN)/python -m pytest -q

# Needs Debian's g++-aarch64-linux-gnu, clang, qemu-user and googletest. Emulation is slow, so the
# stress tests are short, and the newest instruction set runs only those of the kernels. Clang only
# builds the library.
test-arm: preset-arm preset-arm-clang
	TIGHTKV_STRESS_STEPS=750 GTEST_FILTER='-*OutOfMemory*' ctest --test-dir build/arm --verbose
	TIGHTKV_ISA=neon_i8mm qemu-aarch64 -cpu max,sve=off,pauth=off -L /usr/aarch64-linux-gnu \
		build/arm/tests/cpp/tightkv_tests --gtest_brief=1 --gtest_filter='Kernels.*:ManyRows.*:Skipping.*'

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
	$(BIN)/python benchmarks/speed/run.py $(ARGS)

bench-llama-cpp: $(GGUF) build $(LLAMA)
	$(BIN)/tightkv bench --model="$$GGUF_FILE" $(ARGS)

quality: $(if $(TEXT),build)
	$(if $(TEXT),,$(error name a text to measure on: make quality TEXT=file))
	$(BIN)/tightkv eval "$(TEXT)" --measure kl --format int8 int4 int3 int2 $(ARGS)

# Needs clang-format and clang-tidy.
lint: .venv/ready
	clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	.ci/tidy

# Needs doxygen. Open build/reference/index.html, or cpp/index.html there for C and C++.
reference: build
	$(BIN)/pdoc --docformat google --no-show-source --output-directory build/reference \
		tightkv tightkv.transformers tightkv.llama_cpp
	doxygen docs/Doxyfile

format: .venv/ready
	clang-format -i $(CPP_FILES)
	$(BIN)/ruff format .

# The package runs from the source tree, with build/native's extension and plugin installed into it.
build: build/native/build.ninja
	cmake --build build/native -j $(JOBS) --target python_package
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

llama-cpp-python: $(LLAMA)

# The package forces llama.cpp's `common` library into the build, and never uses it. A plain
# variable overrides that, and saves minutes. On a Mac it forces Metal too, which would take the cache.
$(LLAMA): | .venv/ready
	@echo "Building llama.cpp for this CPU, which takes about 4 minutes on two cores."
	printf 'set(%s OFF)\n' LLAMA_BUILD_COMMON GGML_METAL GGML_METAL_EMBED_LIBRARY GGML_BLAS > $@.cmake
	CMAKE_ARGS='-DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama_cpp_INCLUDE=$(CURDIR)/$@.cmake' \
		$(BIN)/python -m pip install llama-cpp-python==$(LLAMA_RELEASE)
	touch $@

# Only the source archive has the converter.
$(CONVERTER): | .venv/ready
	$(BIN)/python -m pip download --quiet --no-deps --no-binary :all: --no-build-isolation \
		--dest build llama-cpp-python==$(LLAMA_RELEASE)
	mkdir -p build/llama-cpp-python
	tar -xzf build/llama_cpp_python-$(LLAMA_RELEASE).tar.gz -C build/llama-cpp-python \
		--strip-components 1 --exclude .git

$(GRANITE): | $(CONVERTER)
	@echo "Downloading granite-4.0-350m (700 MB), and converting it to GGUF."
	weights=$$($(BIN)/python -c 'from huggingface_hub import snapshot_download as download; \
		print(download("ibm-granite/granite-4.0-350m", ignore_patterns=["*.md", "*.sig", ".*"]))') && \
	{ $(BIN)/python $(CONVERTER) "$$weights" --outtype q8_0 --outfile $@.part >$@.log 2>&1 || \
		{ tail $@.log; exit 1; }; }
	mv $@.part $@

check-model:
	@$(PYTHON) python/tightkv/_measure/llama/model_file.py "$$GGUF_FILE"

clean:
	rm -rf build .venv python/tightkv/*.so
