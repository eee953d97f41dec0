"""Compiles the kernel for a signature that is spelled out.

`triton.jit` infers one from each call's arguments. That takes longer than the launch, rounds a
float64 to float32, and compiles anew for an integer that is 1 or a multiple of 16, since
`do_not_specialize` does not reach into the tuples that hold a tensor's strides.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from .tiles import each_tile
from .tiling import Aligned


class Variable(NamedTuple):
    """An argument that is not compiled in: its type, and a number known to divide it."""

    type: str
    divisor: int = 1


def pointer(dtype: torch.dtype, aligned: bool) -> Variable:
    return Variable(mangle_type(triton.MockTensor(dtype)), 16 if aligned else 1)


def generalize_arguments(argument: Any) -> Any:
    """`argument`, with a `Variable` for each size and stride in it."""
    if type(argument) is tuple:
        return tuple(map(generalize_arguments, argument))
    if isinstance(argument, int):
        return Variable("i32" if argument < 2**31 else "i64", 8 if type(argument) is Aligned else 1)
    return argument


@functools.cache
def compile_kernel(
    arguments: tuple[Any, ...], warps: int, registers: int | None, asserts: bool, device: int
) -> Any:
    """`each_tile` for the current device. Triton loads the result on only that one."""
    constants, attributes = {}, {}

    def declare(argument: Any, path: tuple[int, ...]) -> Any:
        if type(argument) is tuple:
            return tuple(declare(member, (*path, i)) for i, member in enumerate(argument))
        if not isinstance(argument, Variable):
            constants[path] = getattr(argument, "value", argument)
            return "constexpr"
        attributes[path] = [["tt.divisibility", argument.divisor]]
        return argument.type

    signature = dict(zip(each_tile.arg_names, declare(arguments, ()), strict=True))
    options = {"num_warps": warps, "maxnreg": registers, "debug": asserts}
    options |= {"enable_fp_fusion": False, "sanitize_overflow": False}
    return triton.compile(ASTSource(each_tile, signature, constants, attributes), options=options)
