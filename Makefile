# Each target does its own set-up. It takes Python 3.10 or later and a C++20 compiler.
# docs/testing.md describes the targets.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)
GPU_JOBS ?= 12
# Further arguments for pytest or the benchmark.
ARGS ?=
# What `make test-install` tries, if not all: wheel, sdist, git, editable, cmake.
WAYS ?=
# A folder made by `make gpu-bundle`. With it, `make test-gpu` builds and downloads nothing.
BUNDLE ?=
# The Python version of the machine that will run the bundle.
BUNDLE_PYTHON ?= 3.12

venv := $(abspath $(VENV))
python := $(venv)/bin/python
pip := $(python) -m pip --disable-pip-version-check --quiet
pytest := $(python) -m pytest -q
release := build/release
simulator := $(release)/tests/sim/libpagewarp_sim.so
gpu_programs := $(release)/tests/primitives/pagewarp_primitive_tests \
                $(release)/tests/runtime/runtime_device_tests \
                $(release)/examples/attention_example
code_folders := $(wildcard include src bindings examples tests)
cxx_files = $(shell find $(code_folders) -name '*.h' -o -name '*.cc' -o -name '*.cuh' -o -name '*.inc')
package_inputs := pyproject.toml CMakeLists.txt \
  $(shell find include src bindings cmake python -type f -not -name '*.pyc')

# The C++ tests find NVRTC in a toolkit, else in the wheel that came with PyTorch.
wheel_cuda = $(firstword $(wildcard $(venv)/lib/python*/site-packages/nvidia/cu13))
with_nvrtc = CUDA_HOME=$(firstword $(CUDA_HOME) $(wildcard /usr/local/cuda) $(wheel_cuda))

export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
export CMAKE_GENERATOR ?= Ninja
# The requirements are installed without bytecode, so their first import must keep it.
unexport PYTHONDONTWRITEBYTECODE
ifeq ($(BUNDLE),)
export PATH := $(venv)/bin:$(PATH)
endif
test test-cxx test-cpu test-sim test-all: export PAGEWARP_CACHE_DIR ?= $(CURDIR)/build/kernel-cache

.PHONY: demo bench test test-cxx test-cpu test-sim test-install test-all test-gpu gpu-bundle \
        lint format clean package cxx
.NOTPARALLEL:

demo: package
	$(python) -m pagewarp.demo

bench: package
	$(venv)/bin/pagewarp bench $(ARGS)

# ---- Tests

test: test-cxx test-cpu test-sim

test-cxx: cxx
	$(with_nvrtc) ctest --preset release -j $(JOBS)

test-cpu: package
	$(pytest) -n $(JOBS) --dist=worksteal $(ARGS)

test-sim: package cxx
	$(pytest) -n $(JOBS) --dist=worksteal --target=sim --simulator=$(simulator) $(ARGS)

test-install:
	$(PYTHON) tools/test_install.py $(WAYS)

test-all: test test-install build/nvrtc12
	$(pytest) -n $(JOBS) --full
	$(pytest) -n $(JOBS) --full --target=sim --simulator=$(simulator) \
	  -k 'corrupt or sanitize or generate or transformers or distributed or fusion'
	PAGEWARP_NVRTC_LIBRARY=$(CURDIR)/build/nvrtc12/nvidia/cuda_nvrtc/lib/libnvrtc.so.12 \
	  $(pytest) -n $(JOBS) tests/python/test_compile.py -k test_plan_compiles
	$(with_nvrtc) cmake --workflow --preset sanitize
	@# Python is not built with the sanitizers, so their runtime goes first, and its leaks are ignored.
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 $(pytest) -n $(JOBS) --capture=sys --target=sim \
	  --simulator=build/sanitize/tests/sim/libpagewarp_sim.so -k 'mixed_batch or bad_page_ids'

ifeq ($(BUNDLE),)
test-gpu: package cxx
	$(with_nvrtc) tools/test_gpu.sh $(python) $(GPU_JOBS) "$(gpu_programs)" $(ARGS)
else
test-gpu:
	rm -rf build/bundle-site
	$(PYTHON) -m pip --disable-pip-version-check --quiet install --no-index --no-deps --no-compile \
	  --target build/bundle-site $(BUNDLE)/*.whl
	PYTHONPATH=$(CURDIR)/build/bundle-site tools/test_gpu.sh $(PYTHON) $(GPU_JOBS) \
	  "$(addprefix $(BUNDLE)/,$(notdir $(gpu_programs)))" $(ARGS)
endif

gpu-bundle: cxx
	rm -rf dist
	$(pip) wheel --no-build-isolation --no-deps -C build-dir=build/wheel --wheel-dir dist .
	$(pip) download --no-deps --only-binary :all: --python-version $(BUNDLE_PYTHON) --dest dist \
	  $$(grep ^apache-tvm-ffi tools/requirements-test.txt)
	cp $(gpu_programs) dist

# ---- Style

lint: $(venv)/.pagewarp-lint package
	clang-format --dry-run --Werror $(cxx_files)
	ruff format --check
	ruff check
	@# mypy uses one core, so clang-tidy runs beside it.
	mypy & $(python) tools/tidy.py --jobs $(JOBS); tidy=$$?; wait $$! && exit $$tidy

format: $(venv)/.pagewarp-lint
	clang-format -i $(cxx_files)
	ruff check --fix-only
	ruff format

# ---- Set-up

package: $(venv)/.pagewarp-package

cxx: $(venv)/.pagewarp-test
	$(with_nvrtc) cmake --preset release
	cmake --build --preset release

$(python):
	$(PYTHON) -m venv $(venv)

$(venv)/.pagewarp-test $(venv)/.pagewarp-lint: $(venv)/.pagewarp-%: tools/requirements-%.txt | $(python)
	@echo "Installing $< into $(VENV). The first time, this can take a few minutes."
	$(pip) install --no-compile -r $<
	@touch $@

$(venv)/.pagewarp-package: $(venv)/.pagewarp-test $(package_inputs)
	$(pip) install --no-build-isolation --no-deps --force-reinstall -C build-dir=build/wheel .
	@touch $@

build/nvrtc12: | $(python)
	$(pip) install --target $@ 'nvidia-cuda-nvrtc-cu12>=12.8,<13'

clean:
	rm -rf build dist
