"""Compiles the Triton kernels for real GPUs, with none present, and inspects the machine code.

Each case calls the backend as autograd does, so it compiles exactly what such a call would launch.
No kernel may spill registers, and one on aligned data must move it 128 bits at a time.
"""

import argparse
import contextlib
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

os.environ.pop("TRITON_INTERPRET", None)
sys.path.insert(0, str(Path(__file__).parent.parent))

import machine_code
import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from activations_cuda.dispatch import kernels as declared
from activations_cuda.dispatch.triton import launch
from activations_cuda.dispatch.triton.compiler import compile_kernel
from activations_cuda.ops.parametric import operation as learned_kernels
from activations_cuda.ops.parametric.catalog import MEMBERS
from activations_cuda.ops.pointwise import kernels as higher
from activations_cuda.ops.pointwise.kernels import affine_activate_
from activations_cuda.ops.pointwise.triton_formulas import FORMULAS
from activations_cuda.ops.pointwise.triton_higher import HIGHER

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
CONSTANTS = (1.0, 1.0, 1.0)
#: Bodies that touch only a few numbers for each row.
PER_ROW = ("activations_merge_kernel", "activations_compute_losses", "activations_total_kernel")


class AbsentGpu:
    """As much of a driver as Triton needs in order to compile."""

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        return 0


@contextlib.contextmanager
def compiling(capability: int) -> Iterator[list[Any]]:
    """Launches in this block only compile. Gives the kernel of each."""
    kernels: list[Any] = []

    def recorder(kernel: Any, grid: Any) -> Callable[..., None]:
        return lambda *arguments: kernels.append(kernel)

    triton.runtime.driver.set_active(AbsentGpu(capability))
    launch._prepare_launch.cache_clear()
    with (
        mock.patch.object(CompiledKernel, "__getitem__", recorder),
        # Compiled kernels are kept by device, so each capability stands for one.
        mock.patch.object(
            launch, "compile_kernel", lambda *key: compile_kernel(*key[:-1], capability)
        ),
    ):
        yield kernels


def activate(x: Tensor, formula: str) -> None:
    declared.activate("triton", x, formula, *CONSTANTS)


def activate_backward(x: Tensor, formula: str) -> None:
    declared.activate_backward("triton", x, x, formula, *CONSTANTS)


def double_backward(x: Tensor, formula: str) -> None:
    higher.double_backward("triton", x, x, x, 2, formula, *CONSTANTS)


def masked(x: Tensor) -> None:
    y, mask = declared.activate_masked("triton", x, "hardtanh", *CONSTANTS)
    declared.mask_backward("triton", x, mask, y.stride(), "hardtanh", *CONSTANTS)


def prelu(x: Tensor) -> None:
    weight = x.new_empty(x.shape[1])
    declared.prelu("triton", x, weight)
    declared.prelu_backward("triton", x, x, weight)


def learned(x: Tensor, name: str) -> None:
    table = x.new_empty((len(MEMBERS[name].defaults), x.shape[1]))
    learned_kernels.learned("triton", x, table, name, 1)
    learned_kernels.learned_backward("triton", x, x, table, name, 1, MEMBERS[name].learned)


def gated(x: Tensor, formula: str, limit: float = math.inf) -> None:
    options = (formula, *CONSTANTS, limit, 0.0, "gate_first", -1)
    y = declared.gated("triton", x, None, *options)
    declared.gated_backward("triton", y, x, None, *options)


def recomputed(x: Tensor, formula: str) -> None:
    declared.gated_backward_("triton", x, x, x, True, formula, *CONSTANTS)


def bias_activate(x: Tensor, formula: str, bias_needs_grad: bool = True) -> None:
    arguments = (x.new_empty(x.shape[-1]), torch.tensor(0), formula, *CONSTANTS, 0.1)
    declared.bias_activate("triton", x, *arguments)
    declared.bias_activate_backward("triton", x, x, *arguments, bias_needs_grad)


def affine(x: Tensor) -> None:
    coefficients = x.new_empty((2, x.shape[1]), dtype=torch.promote_types(x.dtype, F32))
    affine_activate_("triton", x, x, coefficients, x, "relu", *CONSTANTS)


def softmax(x: Tensor, dim: int = 1, log: bool = False, mask: torch.dtype | None = None) -> None:
    given, diagonal = (None, None) if mask is None else (torch.empty_like(x, dtype=mask), 0)
    declared.softmax("triton", x, given, x.dtype, dim, log, 1.0, diagonal, mask is not None)
    declared.softmax_backward("triton", x, x, x.dtype, dim, log, 1.0)


def cross_entropy(x: Tensor, soft: bool = False, options: bool = False) -> None:
    wide = torch.promote_types(x.dtype, F32)
    target = x if soft else torch.zeros_like(x[:, 0], dtype=torch.int64)
    weight = x.new_empty(x.shape[1], dtype=wide) if options else None
    rest = (-100, 0.1, 1.0, 30.0, 0.0) if options else (-100, 0.0, 1.0, 0.0, 0.0)
    if options:
        results, saved = declared.cross_entropy("triton", x, target, weight, wide, True, *rest)
        loss, scale = results[0], None
    else:
        loss, saved, scale = declared.cross_entropy_reduced(
            "triton", x, target, weight, x.dtype, True, *rest
        )
    declared.cross_entropy_backward("triton", loss, scale, saved, x, target, weight, *rest)


class Case(NamedTuple):
    call: Callable[..., None]
    dtype: torch.dtype
    shape: tuple[int, ...]
    options: dict[str, Any] = {}  # noqa: RUF012
    #: Whether the layout allows 128-bit accesses.
    wide: bool = True

    def __str__(self) -> str:
        words = [self.call.__name__, self.dtype, "x".join(map(str, self.shape))]
        words += [f"{key}={value}" for key, value in self.options.items()]
        return " ".join(map(str, words)).replace("torch.", "")

    def run(self) -> None:
        self.call(torch.empty(self.shape, dtype=self.dtype), **self.options)


def cases(dtypes: tuple[torch.dtype, ...] | None) -> Iterator[Case]:
    """Every body, formula and kind of tile. Each has one dtype unless `dtypes` are given."""
    odd = (10007,)
    chosen = [
        # Recomputation uses a formula's value and its slope.
        *[Case(recomputed, F32, odd, {"formula": formula}) for formula in FORMULAS],
        *[Case(double_backward, F32, odd, {"formula": formula}) for formula in HIGHER],
        Case(activate, BF16, odd, {"formula": "gelu"}),
        Case(activate_backward, F64, odd, {"formula": "gelu"}),
        Case(masked, F16, odd),
        *[Case(learned, BF16, (2, 16, 4096), {"name": name}) for name in [*MEMBERS][1:]],
        Case(prelu, BF16, (2, 16, 56, 56)),
        Case(gated, BF16, (4, 2000), {"formula": "swish", "limit": 7.0}),
        Case(bias_activate, BF16, (100, 768), {"formula": "gelu"}),
        Case(affine, BF16, (2, 16, 56, 56)),
        Case(softmax, F16, (64, 128), {"mask": torch.bool}),
        Case(softmax, BF16, (2, 16384)),
        Case(softmax, F32, (2, 100, 64), {"log": True}),
        Case(softmax, F32, (2, 50257)),
        Case(softmax, BF16, (128, 50257)),
        Case(cross_entropy, BF16, (2, 50257)),
        Case(cross_entropy, F64, (8, 1000), {"soft": True, "options": True}),
    ]
    if dtypes is None:
        yield from chosen
        return
    chosen += [
        Case(prelu, F32, (2, 16, 7, 7), wide=False),
        Case(bias_activate, F32, (100, 767), {"formula": "gelu"}, wide=False),
        Case(bias_activate, F32, (100, 768), {"formula": "mish", "bias_needs_grad": False}),
        Case(softmax, F32, (2, 16384), {"mask": F32}),
        Case(softmax, F32, (128, 32768)),
        Case(softmax, F32, (128, 65536), {"log": True}),
        Case(softmax, F32, (128, 20000), {"mask": F32}),
        Case(softmax, F32, (128, 40001), {"mask": torch.bool}, wide=False),
        Case(softmax, F32, (2, 16383), {"log": True}, wide=False),
        Case(softmax, F32, (2, 8191), {"mask": torch.bool}, wide=False),
        Case(softmax, F32, (2, 1000, 64)),
        Case(softmax, F32, (2, 255, 49), wide=False),
        Case(cross_entropy, F32, (2, 21, 64, 64), {"options": True}),
        Case(cross_entropy, F32, (2, 32000), {"soft": True, "options": True}),
        Case(cross_entropy, F32, (2, 50257), {"options": True}, wide=False),
        Case(cross_entropy, F32, (64, 10), wide=False),
    ]
    yield from (case._replace(dtype=dtype) for case in chosen for dtype in dtypes)


def inspect(kernel: Any) -> machine_code.Kernel:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        (report,) = machine_code.disassemble_kernels(cubin.name)
    return report


def faults(case: Case, reports: dict[Any, machine_code.Kernel]) -> Iterator[str]:
    for kernel, report in reports.items():
        if report.spills:
            yield f"{kernel.name} spills registers"
        labelled = kernel.name == "activations_compute_losses" and not case.options.get("soft")
        if labelled and "__assertfail" not in kernel.asm["ptx"]:
            yield f"{kernel.name} does not assert that labels are in range"
        if case.wide and kernel.name not in PER_ROW:
            if not report.wide_loads:
                yield f"{kernel.name} has no 128-bit load"
            # The first pass over a long row stores only its sums.
            if not report.wide_stores and not only_sums(kernel):
                yield f"{kernel.name} has no 128-bit store"


def only_sums(kernel: Any) -> bool:
    """Whether every store in the kernel is of one number for each row."""
    stored = re.findall(r"tt\.store .* : tensor<([\dx]+)x!", kernel.asm["ttir"])
    return all(shape.endswith("x1") for shape in stored)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, nargs="+", default=[80, 90], help="as in sm_80")
    parser.add_argument("--all", action="store_true", help="more layouts, each in every dtype")
    parser.add_argument("-k", default="", help="only cases whose name holds this text")
    arguments = parser.parse_args()
    failures = []
    for case in cases((F32, BF16, F16, F64) if arguments.all else None):
        for capability in arguments.arch if arguments.k in str(case) else ():
            with compiling(capability) as kernels:
                case.run()
            reports = {kernel: inspect(kernel) for kernel in kernels}
            print(f"sm_{capability} {case}")
            for kernel, report in reports.items():
                print(
                    f"    {kernel.name:36} {report.registers:3} registers, "
                    f"{len(report.code):5} instructions, "
                    f"128-bit: {report.wide_loads} loads, {report.wide_stores} stores",
                    flush=True,
                )
            failures += [f"sm_{capability} {case}: {fault}" for fault in faults(case, reports)]
    print("\n".join(failures) or "No spills, and every aligned kernel has 128-bit accesses.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
