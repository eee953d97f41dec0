# The stand-in for NVIDIA's libraries. Run from the repository's root, as run.py does.
PYTHON ?= python
NVCC ?= $(shell $(PYTHON) -c "import setup; print(setup.find_cuda_toolkits()[0])")/bin/nvcc

CUDNN = $(shell $(PYTHON) -c "import nvidia.cudnn as c; print(*c.__path__)")

# Under the driver's name it also answers those who open the driver by that name. nvcc only finds
# the headers: none of this is device code. Calls of the real cuDNN are bound when first made.
build/stand_in/libcuda.so.1: $(wildcard tests/stand_in/*.cpp tests/stand_in/*.h)
	@mkdir -p $(@D)
	$(NVCC) -std=c++20 -O1 -shared --cudart none --no-device-link -I$(CUDNN)/include \
		-Xcompiler -fPIC,-Wall,-Wno-deprecated-declarations -Xlinker -soname=$(@F),-z,lazy \
		$(filter %.cpp,$^) -o $@
