"""Second and third derivatives. csrc/math/higher.h has the same closed forms."""

import triton.language as tl
from torch import Tensor

from ...dispatch.triton import tiling
from ...dispatch.triton.arithmetic import (
    LOG2E,
    at_least,
    at_most,
    chain,
    constant,
    device,
    exp,
    expm1,
    reciprocal,
)
from ...dispatch.triton.launch import is_double, launch
from ...dispatch.triton.tiles import Operand, Tile, load, store
from . import triton_formulas as formulas
from .catalog import Formula
from .triton_formulas import (
    _GELU_CUBIC,
    _GELU_LINEAR,
    _GELU_SATURATED,
    _NORMAL_PEAK,
    FORMULAS,
    Pair,
)

#: Beyond this, `exp(-x)` is zero even in float64.
_EXP_SATURATED = tl.constexpr(750.0)


@device
def _clamp(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return at_most(at_least(x, -LIMIT), LIMIT)


@device
def _ratios(z: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The slope of sigmoid, and its second and third derivatives as multiples of that."""
    tail = exp(-tl.abs(z))
    upper = reciprocal(tail + 1)
    slope, negative = tail * upper * upper, expm1(-tl.abs(z), tail) * upper
    return slope, tl.where(z > 0, negative, -negative), tl.fma(slope, -6.0, 1.0)


@device
def sigmoid(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    slope, ratio2, ratio3 = _ratios(x)
    return slope * ratio2, slope * ratio3


@device
def tanh(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    second, third = sigmoid(x * 2, a, b, c)
    return second * 8, third * 16


@device
def elu(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    _, slope = formulas.elu(x, a, b, c)
    second = tl.where(x >= 0, 0.0, slope * c)
    return second, second * c


@device
def elu_from_output(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    return tl.where(x >= 0, 0.0, c), constant(0.0, x)


@device
def gelu(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    z = _clamp(x, _GELU_SATURATED)
    density = tl.exp2(z * z * (LOG2E * -0.5)) * _NORMAL_PEAK
    return density * tl.fma(z, -z, 2.0), density * z * tl.fma(z, z, -4.0)


@device
def gelu_tanh(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    z, linear = _clamp(x, _GELU_SATURATED), constant(_GELU_LINEAR, x)
    slope, ratio2, ratio3 = _ratios(z * tl.fma(z * z, constant(_GELU_CUBIC, x), linear))
    u1, u3 = tl.fma(z * z, constant(_GELU_CUBIC * 3, x), linear), constant(_GELU_CUBIC * 6, x)
    g2 = tl.fma(ratio2 * u1, u1, u3 * z)
    g3 = tl.fma(u1, tl.fma(ratio3 * u1, u1, ratio2 * u3 * z * 3), u3)
    return slope * tl.fma(z, g2, u1 * 2), slope * tl.fma(z, g3, g2 * 3)


@device
def swish(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    z = _clamp(x * a, _EXP_SATURATED)
    slope, ratio2, ratio3 = _ratios(z)
    return slope * a * tl.fma(z, ratio2, 2.0), slope * a * tl.fma(z, ratio3, ratio2 * 3) * a


@device
def squared_relu(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    return (x > 0).to(x.dtype) * 2, constant(0.0, x)


@device
def hardswish(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    return tl.where(tl.abs(x) < 3, constant(1 / 3, x), 0.0), constant(0.0, x)


@device
def softplus(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    slope, ratio2, _ = _ratios(x * a)
    second = tl.where(x * a > b, 0.0, slope * a)
    return second, second * ratio2 * a


@device
def mish(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    """`x g(x)`, where `g'' = g' q`. With `exp(x) = u / v`, neither side overflows."""
    z = _clamp(x, _EXP_SATURATED)
    tail = exp(-tl.abs(z))
    u, v = tl.where(z > 0, 1.0, tail), tl.where(z > 0, tail, 1.0)
    n = u * (u + v * 2)
    inverse = reciprocal(n + v * v * 2)
    gate, slope = n * inverse, (v * inverse * 2) * (v * inverse * 2) * (u * (u + v))
    s, s_slope = formulas.sigmoid(z, a, b, c)
    rise = gate * 2 + 1
    q, dq = tl.fma(rise, -s, 1.0), -tl.fma(rise, s_slope, slope * s * 2)
    return slope * tl.fma(z, q, 2.0), slope * tl.fma(z, tl.fma(q, q, dq), q * 3)


@device
def softsign(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    _, slope = formulas.softsign(x, a, b, c)
    ratio = tl.where(x == 0, 0.0, reciprocal(tl.abs(x) + 1))
    return tl.where(x > 0, -2.0, 2.0) * slope * ratio, slope * ratio * ratio * 6


@device
def tanhshrink(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    second, third = tanh(x, a, b, c)
    return -second, -third


HIGHER = {
    formula.__name__: formula
    for formula in (
        sigmoid,
        tanh,
        elu,
        elu_from_output,
        gelu,
        gelu_tanh,
        swish,
        squared_relu,
        hardswish,
        softplus,
        mish,
        softsign,
        tanhshrink,
    )
}


@device
def _higher(
    tile: Tile,
    grad: Operand,
    dy: Operand,
    x: Operand,
    first: Operand,
    second: Operand,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    FORMULA: tl.constexpr,
    HIGHER_FORMULA: tl.constexpr,
    IS_FIRST: tl.constexpr,
    IS_THIRD: tl.constexpr,
) -> None:
    """`grad` times one derivative and, given `dy`, `grad * dy` times the next."""
    upstream, inputs = load(grad, tile), load(x, tile)
    own, following = HIGHER_FORMULA(inputs, a, b, c)
    if IS_FIRST:
        following = own
        _, own = FORMULA(inputs, a, b, c)
    if IS_THIRD:
        own = following
    if dy is not None:
        store(second, tile, chain(upstream * load(dy, tile), following))
    store(first, tile, chain(upstream, own))


def _launch(
    lead: Tensor, operands: tuple[Tensor | None, ...], order: int, formula: Formula
) -> None:
    launch(
        _higher,
        tiling.pointwise(lead),
        operands,
        double=is_double(lead),
        numbers=formula[1:],
        choices=(FORMULAS[formula.name], HIGHER[formula.name], order == 1, order == 3),
    )


def higher_backward(dx: Tensor, dy: Tensor, x: Tensor, order: int, formula: Formula) -> None:
    _launch(dx, (dy, None, x, dx, None), order, formula)


def double_backward(
    results: tuple[Tensor, Tensor],
    grad: Tensor,
    dy: Tensor,
    x: Tensor,
    order: int,
    formula: Formula,
) -> None:
    _launch(results[0], (grad, dy, x, *results), order, formula)
