# Every target sets up .venv itself. docs/building.md describes them.

PYTHON ?= python3
TORCH_VERSION ?= 2.13.0
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTEST_ARGS ?=

BIN := $(CURDIR)/.venv/bin
VENV := .venv/ready-with-torch-$(TORCH_VERSION)
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-hosts test-gpu test-architectures lint format install wheel local-wheel sweep host clean
.NOTPARALLEL:

demo: install
	"$(BIN)/python" examples/demo.py "$(MODEL)"

# Run from an empty folder, so that `import fp8blk` can only find the installed wheel.
test: lint install sweep host
	@"$(BIN)/python" -c 'import torch; print("Testing on", \
	  f"the CPU and {torch.cuda.get_device_name()}" if torch.cuda.is_available() else "the CPU: there is no GPU")'
	outside=$$(mktemp -d) && trap 'rm -rf "$$outside"' EXIT && cd "$$outside" && \
	  PYTHONPATH="$(CURDIR)/build/host" "$(BIN)/python" -m pytest "$(CURDIR)/tests" $(PYTEST_ARGS)

# Without torch's cache each tensor is an allocation of its own, whose bounds memcheck then knows.
SANITIZE = PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
  --kernel-name kns=fp8blk

test-gpu: install
	@"$(BIN)/python" -c 'import sys, torch, fp8blk; torch.cuda.is_available() and fp8blk.build_info()["cuda"] \
	  or sys.exit("make test-gpu needs a GPU that torch sees, and a build with nvcc")'
	"$(BIN)/pytest" -m gpu $(PYTEST_ARGS)
	$(SANITIZE) --tool memcheck "$(BIN)/python" tests/launch_all_kernels.py
	"$(BIN)/python" tests/racecheck.py

test-architectures: install
	"$(BIN)/python" tests/sweep_architectures.py $(ARGS)

# The plugins, in the released vLLM and SGLang. Each name has a requirements file, and starts with its host.
HOSTS = $(patsubst tests/hosts/requirements-%.txt,%,$(wildcard tests/hosts/requirements-*.txt))

test-hosts: local-wheel build/hosts/ready
	build/hosts/venv/bin/pip install --quiet --force-reinstall --no-deps dist/fp8blk-*.whl
	for host in $(HOSTS); do for file in tests/hosts/real_$${host%%-*}*.py; do \
	  PYTHONPATH="$(CURDIR)/build/hosts/$$host" build/hosts/venv/bin/python -m pytest \
	    $$file $(PYTEST_ARGS) || exit; \
	done; done

build/hosts/ready: $(wildcard tests/hosts/requirements*.txt)
	rm -rf build/hosts
	$(PYTHON) -m venv build/hosts/venv
	build/hosts/venv/bin/pip install --quiet -r tests/hosts/requirements.txt
	for host in $(HOSTS); do \
	  build/hosts/venv/bin/pip install --quiet --no-deps --target build/hosts/$$host \
	    -r tests/hosts/requirements-$$host.txt || exit; \
	done
	touch $@

CXX_SOURCES = $(shell find csrc benchmarks tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

lint: $(VENV)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	@"$(BIN)/clang-format" --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)
	"$(BIN)/ruff" check --fix-only .
	"$(BIN)/ruff" format .
	@"$(BIN)/clang-format" -i $(CXX_SOURCES)

# `wheel` is for any machine, and `local-wheel` for this one's GPU.
# setuptools never empties build/lib*, so a deleted module would stay in the wheel.
wheel: export FP8BLK_CUDA_ARCHS ?= all
wheel local-wheel: $(VENV)
	rm -rf build/lib* dist/fp8blk-*.whl
	"$(BIN)/pip" wheel --verbose --no-build-isolation --no-deps --wheel-dir dist .

install: local-wheel
	"$(BIN)/pip" install --quiet --force-reinstall --no-deps dist/fp8blk-*.whl

sweep: local-wheel
	@case $$(echo dist/fp8blk-*.whl) in \
	  *-any.whl) echo "The wheel has the CPU ops alone, so fp8blk_sweep is not built either" ;; \
	  *) "$(BIN)/cmake" --build build/cuda --target fp8blk_sweep ;; \
	esac

host: $(VENV)
	"$(BIN)/cmake" -G Ninja -S . -B build/host -DPython_EXECUTABLE="$(BIN)/python" \
	  -DFP8BLK_CUDA_LIBRARY=OFF -DFP8BLK_HOST_MODULE=ON
	"$(BIN)/cmake" --build build/host

clean:
	rm -rf build dist python/*.egg-info python/fp8blk/libfp8blk.so

# Only CUTLASS's headers are used, so its package's dependencies are left out.
$(VENV): requirements-dev.txt third_party/cutlass/requirements.txt
	test -x "$(BIN)/pip" || $(PYTHON) -m venv .venv
	rm -f .venv/ready-with-torch-*
	"$(BIN)/pip" install --quiet torch==$(TORCH_VERSION) -r requirements-dev.txt
	"$(BIN)/pip" install --quiet --no-deps -r third_party/cutlass/requirements.txt
	touch $@
