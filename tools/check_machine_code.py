"""Inspects what nvcc makes of the CUDA kernels. It needs the built library, and no GPU.

In the built library, no kernel may spill, and each that runs along memory must move 128 bits at a
time.
"""

import re
import subprocess
import sys
from collections.abc import Iterator

from checkout import ROOT
from machine_code import Kernel, disassemble_kernels

LIBRARIES = ROOT / "activations_cuda" / "lib"

#: A derivative that is zero everywhere reads nothing, and a loss writes a few numbers a row.
_ALWAYS_ZERO = re.compile("ActivateBackward, Step|HigherBackward<3>, (Hardswish|SquaredRelu)")
_WRITES_PER_ROW = re.compile("CrossEntropy<|<Entropy,|Divergence,")


def shorten_name(kernel: Kernel) -> str:
    return re.sub(r"ac::|void |\(.*", "", kernel.name)


def find_symbol_faults() -> Iterator[str]:
    for library in LIBRARIES.glob("*.abi3.so"):  # The eager module is built for one torch.
        needed = subprocess.check_output(["nm", "-DCu", str(library)], text=True)
        for symbol in re.findall(r".*\b(?:Sleef_|c10::|at::).*", needed):
            yield f"{library.name} needs {symbol.strip()}, which is outside torch's stable ABI"


def find_kernel_faults() -> Iterator[str]:
    built = disassemble_kernels(LIBRARIES / "cuda.abi3.so")
    print(f"{len(built)} kernels in cuda.abi3.so\n")
    for kernel in built:
        name = shorten_name(kernel)
        if kernel.spills:
            yield f"{name} spills registers"
        # Across rows, a warp is coalesced with one element a thread.
        if name.startswith(("add_partials", "total_kernel")) or name.endswith(", 1>"):
            continue
        if not kernel.wide_loads and not _ALWAYS_ZERO.search(name):
            yield f"{name} has no 128-bit load"
        if not kernel.wide_stores and not _WRITES_PER_ROW.search(name):
            yield f"{name} has no 128-bit store"


def main() -> int:
    faults = [*find_symbol_faults(), *find_kernel_faults()]
    print("", *faults or ["No faults."], sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
