# `make demo` and `make test` do all their own set-up, in .venv. OPTIONS goes to a check's script.
VENV ?= .venv
PYTHON := $(VENV)/bin/python
export PATH := $(abspath $(VENV))/bin:$(PATH)

PYTEST_OPTIONS := -q -n auto --dist worksteal
PYTEST := OMP_NUM_THREADS=1 $(PYTHON) -m pytest $(PYTEST_OPTIONS)
SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')
# AddressSanitizer has to be in the process before Python is, and needs the C++ runtime with it.
SANITIZED = ASAN_OPTIONS=detect_leaks=0$(1) \
	LD_PRELOAD="$(shell $(CXX) -print-file-name=libasan.so) $(shell $(CXX) -print-file-name=libstdc++.so)"

.PHONY: demo test test-all lint format build test-native test-slow test-reference test-instruction-sets \
	test-cuda-host test-stand-in test-triton test-long machine-code benchmark gpu-check install-check \
	arm-check mutation-check test-eager-paths

demo: build $(VENV)/.demo
	$(PYTHON) examples/demo.py

test: build $(VENV)/.test
	$(PYTEST) --backend native -m "not slow"

test-all: test test-slow test-reference test-eager-paths test-instruction-sets test-cuda-host test-stand-in test-triton machine-code

$(VENV)/.base:
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install -q --upgrade "pip>=25.1"
	echo "$(CURDIR)" > "$$($(PYTHON) -c 'import site; print(site.getsitepackages()[0])')/checkout.pth"
	touch $@

# One of the dependency groups in pyproject.toml.
$(VENV)/.%: pyproject.toml | $(VENV)/.base
	$(PYTHON) -m pip install -q --group $*
	touch $@

build: $(VENV)/.build
	@mkdir -p build
	@echo "Building the kernel libraries, which takes minutes the first time. The log is build/build.log."
	@$(PYTHON) setup.py -q build_ext --inplace > build/build.log 2>&1 || { tail -n 60 build/build.log; exit 1; }
	@sed -n '/^activations_cuda: /p' build/build.log
	@$(PYTHON) tools/check_libraries.py

test-slow: build $(VENV)/.test
	$(PYTEST) --backend native -m slow

test-reference: build $(VENV)/.test
	$(PYTEST) --backend reference -k reference

# `make test` mostly records calls in the C++ module. These also replay each call, or run without it.
BEHAVIOUR_TESTS := $(patsubst %,tests/ops/test_%.py,autocast errors memory ownership) tests/nn
test-eager-paths: build $(VENV)/.test
	$(PYTEST) --backend native --eager-path replay -m "not slow" -k "not linear" $(BEHAVIOUR_TESTS)
	$(PYTEST) --backend native --eager-path python -m "not slow" -k "not linear" $(BEHAVIOUR_TESTS) \
		tests/ops/test_gradients.py

test-native: build $(VENV)/.test
	$(PYTEST) -m "kernel or cpu" --backend native

# `make test` runs the best library that this CPU has.
test-instruction-sets: build $(VENV)/.test
	ATEN_CPU_CAPABILITY=default $(PYTEST) -m kernel --backend native
	if grep -qs avx512f /proc/cpuinfo; then ATEN_CPU_CAPABILITY=avx2 $(PYTEST) -m kernel --backend native; fi

test-cuda-host: $(VENV)/.test
	$(MAKE) -s -j2 -f tests/cuda_host/Makefile PYTHON=$(PYTHON)
	$(SANITIZED) $(PYTEST) -m kernel --backend cuda-host --capture=sys --ignore tests/ops/test_cuda_indices.py
	@# Poisoning these tests' results, of up to 8 GiB, would take far longer than the tests.
	$(call SANITIZED,:poison_heap=0) $(PYTHON) -m pytest -q --backend cuda-host --capture=sys tests/ops/test_cuda_indices.py

# The real CUDA library, under a torch that finds GPUs where there are none.
test-stand-in: build $(VENV)/.test
	OMP_NUM_THREADS=1 $(PYTHON) tests/stand_in/run.py -m pytest $(PYTEST_OPTIONS) tests/stand_in

test-triton: $(VENV)/.test
	$(PYTEST) -m kernel --backend triton

test-long: build $(VENV)/.test
	HYPOTHESIS_PROFILE=long $(PYTHON) -m pytest -q --huge tests/ops/test_properties.py tests/ops/test_stress.py tests/ops/test_huge.py

machine-code: build
	$(PYTHON) tools/check_machine_code.py
	printf '%s\n' 80 90 | xargs -P 2 -n 1 $(PYTHON) tools/check_triton.py --arch

mutation-check: $(VENV)/.test
	$(PYTHON) tools/check_mutations.py $(OPTIONS)

install-check: $(VENV)/.install
	$(PYTHON) tools/check_install.py $(OPTIONS)

arm-check: $(VENV)/.install
	$(PYTHON) tools/check_arm.py $(OPTIONS)

lint: $(VENV)/.lint
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(SOURCES)

format: $(VENV)/.lint
	ruff check --fix-only -q .
	ruff format .
	clang-format -i $(SOURCES)

benchmark: build $(VENV)/.demo
	$(PYTHON) benchmarks/run.py $(OPTIONS)

# Uses the machine's own Python and torch, and no network. STAGES picks among its stages.
gpu-check:
	python3 tools/gpu_check.py $(STAGES) $(OPTIONS)
