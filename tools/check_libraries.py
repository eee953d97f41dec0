"""Fails unless the package loads the kernel libraries that are built. `make build` runs it.

With the argument `cuda`, it also fails if the CUDA library is missing.
"""

import sys
from pathlib import Path

import torch

import activations_cuda as ac
from activations_cuda.dispatch import eager

LIBRARIES = Path(ac.__file__).parent / "lib"


def check_device(device_type: str) -> None:
    # Naming a backend that is unavailable raises, with the reason.
    with ac.use_backend("native"):
        ac.GELU()(torch.ones(1, device=device_type))
    print(f"activations_cuda: the native kernels run on {device_type}")


def main() -> None:
    names = {path.name.partition(".")[0]: path for path in LIBRARIES.glob("*.so")}
    if any(name.startswith("cpu_") for name in names):
        check_device("cpu")
    if "cuda" in sys.argv or ("cuda" in names and torch.cuda.is_available()):
        check_device("cuda")
    elif "cuda" in names:
        torch.ops.load_library(str(names["cuda"]))
        print("activations_cuda: the CUDA library loads, and there is no GPU to run it")
    if eager.module is not None:
        print("activations_cuda: eager calls run in C++")
    elif eager.get_module_path().exists():
        raise RuntimeError(eager.unavailable_reason)


if __name__ == "__main__":
    try:
        main()
    except (RuntimeError, OSError) as error:
        sys.exit(f"A library that was just built does not load: {error}")
