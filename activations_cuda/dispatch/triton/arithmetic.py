"""The arithmetic that formulas and row algorithms are built from, in float32 or float64.

Kernels are compiled with contraction off, so every product is rounded unless `tl.fma` says
otherwise, and one expression gives the same bits in every kernel.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_HAS_PTX = tl.constexpr(not INTERPRETED and torch.version.hip is None)

INF = tl.constexpr(math.inf)
LOG2E = tl.constexpr(1 / math.log(2))

# Taylor series, lowest power first: `(expm1(z) - z) / z**2`, and `(2 atanh(s) - 2 s) / s**3`.
_EXPM1 = tl.constexpr(tuple(1 / math.factorial(k) for k in range(2, 15)))
_ATANH = tl.constexpr(tuple(2 / (2 * k + 1) for k in range(1, 17)))


def device(function: Callable[..., Any]) -> Any:
    """`triton.jit`, for a function that only kernels call.

    The interpreter patches the whole language on entering a jitted function, which takes longer
    than a small kernel does. A plain function runs under its kernel's patches.
    """
    return function if INTERPRETED else triton.jit(function)


@device
def exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` in fewer instructions, since a subnormal result may become zero."""
    return tl.exp2(x * LOG2E)


@device
def reciprocal(x: tl.tensor) -> tl.tensor:
    """`1 / x` within one unit in the last place, unless `x` or the result is subnormal."""
    if _HAS_PTX and x.dtype == tl.float32:
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1
        )
    else:
        return 1 / x


@device
def polynomial(x: tl.tensor, COEFFICIENTS: tl.constexpr, TERMS: tl.constexpr) -> tl.tensor:
    total = tl.full((), COEFFICIENTS[TERMS - 1], x.dtype)
    for power in tl.static_range(TERMS - 2, -1, -1):
        total = tl.fma(total, x, tl.full((), COEFFICIENTS[power], x.dtype))
    return total


@device
def expm1(z: tl.tensor, exp_z: tl.tensor) -> tl.tensor:
    """`exp(z) - 1` for `z <= 0`."""
    series = polynomial(z, _EXPM1, 7 if z.dtype == tl.float32 else 13)
    return tl.where(z > -0.5, tl.fma(z * z, series, z), exp_z - 1)


@device
def log1p(x: tl.tensor) -> tl.tensor:
    """`log(1 + x)` for `x` in [0, 1]: `2 atanh(s)`, with `s` confined to a correction."""
    s = x * reciprocal(x + 2)
    square = s * s
    series = polynomial(square, _ATANH, 7 if x.dtype == tl.float32 else 16)
    return tl.fma(s, tl.fma(square, series, -x), x)


@device
def multiply_or_zero(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    """`x * slope`, but zero where the slope is zero, whatever `x` holds."""
    return tl.where(slope == 0, 0.0, x * slope)


@device
def at_most(x: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(x, high, tl.PropagateNan.ALL)


@device
def at_least(x: tl.tensor, low: tl.tensor) -> tl.tensor:
    return tl.maximum(x, low, tl.PropagateNan.ALL)


@device
def constant(value: tl.constexpr, like: tl.tensor) -> tl.tensor:
    """A literal outside an operator would be rounded to float32."""
    return tl.full(like.shape, value, like.dtype)
