# The CUDA kernels, compiled for the host under sanitizers. Run from the repository's root.
PYTHON ?= python
CSRC ?= csrc
OUT ?= build/cuda_host

TORCH := $(shell $(PYTHON) -c "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)")
FLAGS := -std=c++20 -fPIC -MMD -fvisibility=hidden -ffp-contract=off -fno-strict-aliasing -fcf-protection=none \
	-DAC_CUDA -Itests/cuda_host -I$(CSRC) $(if $(filter x86_64,$(shell uname -m)),-mf16c -mfma)
# fibers.cpp identifies a barrier by its return addresses, so no call may be duplicated or elided.
FLAGS += -fno-omit-frame-pointer -fno-optimize-sibling-calls -fno-thread-jumps -fno-tree-ch
# Fibers have stacks of their own, which AddressSanitizer cannot follow.
SANITIZE := -fsanitize=address,alignment,bounds,shift,signed-integer-overflow \
	-fno-sanitize-recover=all --param asan-stack=0
OBJECTS := $(patsubst $(CSRC)/%,$(OUT)/%.o,$(wildcard $(CSRC)/cuda/*.cu $(CSRC)/bindings/*.cpp))

all: $(OUT)/cuda_host.so $(OUT)/divergent_kernels

$(OUT)/cuda_host.so: $(OBJECTS) $(OUT)/fibers.o
	$(CXX) -shared $(SANITIZE) $^ -L$(TORCH)/lib -ltorch_cpu -o $@

$(OUT)/divergent_kernels: tests/cuda_host/divergent_kernels.cpp $(OUT)/fibers.o
	$(CXX) $(FLAGS) -O1 $< $(OUT)/fibers.o -o $@

$(OUT)/%.cu.o: $(CSRC)/%.cu
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(SANITIZE) -O1 -x c++ -c $< -o $@

$(OUT)/%.cpp.o: $(CSRC)/%.cpp
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(SANITIZE) -O1 -DTORCH_TARGET_VERSION=0x020B000000000000 -I$(TORCH)/include -c $< -o $@

$(OUT)/fibers.o: tests/cuda_host/fibers.cpp
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -O2 -c $< -o $@

-include $(OBJECTS:.o=.d) $(OUT)/fibers.d
