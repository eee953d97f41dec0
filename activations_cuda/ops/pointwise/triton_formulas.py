"""Each formula's value and slope at `x`, given the constants of a `catalog.Formula`.

The compiler drops whichever of the two a kernel does not use.
"""

import math

import triton.language as tl

from ...dispatch.triton.arithmetic import (
    LOG2E,
    at_least,
    at_most,
    constant,
    device,
    exp,
    expm1,
    log1p,
    multiply_or_zero,
    polynomial,
    reciprocal,
)

#: Quoted in signatures, where Triton would take the alias for a function.
Pair = tuple[tl.tensor, tl.tensor]

_GELU_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_GELU_CUBIC = tl.constexpr(0.044715 * 2 * math.sqrt(2 / math.pi))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))
#: Beyond this, both forms of GELU are ReLU even in float64.
_GELU_SATURATED = tl.constexpr(40.0)
#: Beyond this, Mish is the identity even in float64, and `exp(2 x)` still fits float32.
_MISH_SATURATED = tl.constexpr(21.5)

#: The Taylor series of `(x cosh(x) - sinh(x)) / x**3`, in `x**2`.
_TANHSHRINK = tl.constexpr(tuple(2 * n / math.factorial(2 * n + 1) for n in range(1, 10)))

# "normal_tail" of tools/fit_polynomials.py: a numerator and a denominator for each type.
_ABOVE_32 = tl.constexpr((0.500000002, 0.435152245, 0.180679144, 0.0397131544, 0.00396569397))
_BELOW_32 = tl.constexpr((1, 1.66818928, 1.19237796, 0.462686726, 0.0995520241, 0.00994042845))
_ABOVE_64 = tl.constexpr(
    (
        0.5,
        0.75930351767085502,
        0.57157056657899363,
        0.2733327172611133,
        0.090542642866388828,
        0.021444001259621159,
        0.0036285184852629243,
        0.00042409409967250888,
        3.1264358525997408e-05,
        1.1209067637210628e-06,
    )
)
_BELOW_64 = tl.constexpr(
    (
        1,
        2.3164915961445742,
        2.4914340129513759,
        1.6422578899099445,
        0.73679812107544074,
        0.23589533504409854,
        0.054809567733821125,
        0.0091737151262058694,
        0.0010658559585106386,
        7.8368125062503003e-05,
        2.8096965872058768e-06,
    )
)


@device
def _logistic(z: tl.tensor, tail: tl.tensor) -> "Pair":
    """Sigmoid and its slope from `tail = exp(-|z|)`, so neither side overflows or cancels."""
    upper = reciprocal(tail + 1)
    lower = tail * upper
    return tl.where(z > 0, upper, lower), lower * upper


@device
def step(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    return tl.where(x > 0, 1.0, tl.where(x <= 0, 0.0, x)), constant(0.0, x)


@device
def sigmoid(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    return _logistic(x, exp(-tl.abs(x)))


@device
def tanh(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    z = tl.abs(x) * -2
    tail = exp(z)
    upper = reciprocal(tail + 1)
    negative = expm1(z, tail) * upper
    return tl.where(x > 0, -negative, negative), tail * 4 * upper * upper


@device
def relu(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    return tl.where(x <= 0, 0.0, x), (x > 0).to(x.dtype)


@device
def leaky_relu(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    return tl.where(x <= 0, multiply_or_zero(x, a), x), tl.where(x > 0, 1.0, a)


@device
def elu(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    z = x * c
    power = exp(z)
    return tl.where(x > 0, x * a, expm1(z, power) * b), tl.where(x > 0, a, power * (b * c))


@device
def elu_from_output(y: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    return y, tl.where(y > 0, a, (y + b) * c)


@device
def gelu(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    """`x Phi(x)`. The smaller tail of `Phi` is the bell curve times a fitted, slow factor."""
    distance = at_most(tl.abs(x), _GELU_SATURATED)
    bell = tl.exp2(distance * distance * (LOG2E * -0.5))
    if x.dtype == tl.float32:
        ratio = polynomial(distance, _ABOVE_32, 5) * reciprocal(polynomial(distance, _BELOW_32, 6))
    else:
        ratio = polynomial(distance, _ABOVE_64, 10) / polynomial(distance, _BELOW_64, 11)
    # GELU at `-distance` is `-dip`, with slope `lower`.
    dip = distance * ratio * bell
    lower = (ratio - distance * _NORMAL_PEAK) * bell
    return at_least(x, 0.0) - dip, tl.where(x > 0, 1 - lower, lower)


@device
def gelu_tanh(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    square, linear = x * x, constant(_GELU_LINEAR, x)
    z = x * tl.fma(square, constant(_GELU_CUBIC, x), linear)
    gate, gate_slope = _logistic(z, exp(-tl.abs(z)))
    stretch = x * tl.fma(square, constant(_GELU_CUBIC * 3, x), linear)
    return multiply_or_zero(x, gate), gate + multiply_or_zero(stretch, gate_slope)


@device
def swish(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    z = x * a
    # With a small `a`, `x` is large enough to make a subnormal gate count.
    gate, gate_slope = _logistic(z, tl.exp(-tl.abs(z)))
    return multiply_or_zero(x, gate), gate + multiply_or_zero(z, gate_slope)


@device
def squared_relu(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    positive = at_least(x, 0.0)
    return positive * positive, positive * 2


@device
def hardtanh(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    return at_most(at_least(x, a), b), ((x > a) & (x < b)).to(x.dtype)


@device
def hardsigmoid(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    sixth = constant(1 / 6, x)
    return at_most(at_least(x + 3, 0.0), 6.0) * sixth, tl.where(tl.abs(x) < 3, sixth, 0.0)


@device
def hardswish(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    gate, _ = hardsigmoid(x, a, b, c)
    return multiply_or_zero(x, gate), tl.where(
        x <= -3, 0.0, tl.where(x >= 3, 1.0, (x + 1.5) * (1 / 3))
    )


@device
def softplus(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    z = x * a
    tail = tl.exp(-tl.abs(z))  # A large `c` makes a subnormal tail count.
    gate, _ = _logistic(z, tail)
    value = tl.fma(log1p(tail), c, tl.where(z > 0, x, 0.0))
    return tl.where(z > b, x, value), tl.where(z > b, 1.0, gate)


@device
def mish(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    """`tanh(softplus(x))` is `n / (n + 2)`, with `n = e (e + 2)` and `e = exp(x)`."""
    z = at_most(x, _MISH_SATURATED)
    e = exp(z)
    n = tl.fma(e, e, e + e)
    inverse = reciprocal(n + 2)
    gate = tl.where(x > 0, tl.fma(inverse, -2.0, 1.0), n * inverse)
    gate_slope = tl.fma(e, e, e) * inverse * (inverse * 4)
    return multiply_or_zero(x, gate), gate + multiply_or_zero(z, gate_slope)


@device
def threshold(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    return tl.where(x <= a, b, x), (x > a).to(x.dtype)


@device
def shrink(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    flat = tl.abs(x) <= a
    return tl.where(flat, 0.0, tl.where(x > 0, x - b, x + b)), (flat == 0).to(x.dtype)


@device
def softsign(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    near, inverse = at_most(at_least(x, -1e18), 1e18), reciprocal(tl.abs(x) + 1)
    return near * reciprocal(tl.abs(near) + 1), inverse * inverse


@device
def tanhshrink(x: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> "Pair":
    """Below 1, `(x cosh(x) - sinh(x)) / cosh(x)`, since the difference would cancel."""
    size = tl.abs(x)
    near, e = at_most(size, 1.0), exp(-size)
    square, sech = near * near, (e + e) * reciprocal(e * e + 1)
    series = polynomial(square, _TANHSHRINK, 5 if x.dtype == tl.float32 else 9)
    value = tl.where(size < 1, near * square * series * sech, tl.fma(e, sech, size - 1))
    t, _ = tanh(x, a, b, c)
    return tl.where(x < 0, -value, value), t * t


FORMULAS = {
    formula.__name__: formula
    for formula in (
        step,
        sigmoid,
        tanh,
        relu,
        leaky_relu,
        elu,
        elu_from_output,
        gelu,
        gelu_tanh,
        swish,
        squared_relu,
        hardtanh,
        hardsigmoid,
        hardswish,
        softplus,
        mish,
        threshold,
        shrink,
        softsign,
        tanhshrink,
    )
}

#: For formulas with two slopes: the one that a set bit stands for. The other is that at -inf.
MARKED_SLOPES = {
    "relu": 1.0,
    "leaky_relu": 1.0,
    "hardtanh": 1.0,
    "hardsigmoid": 1 / 6,
    "threshold": 1.0,
    "shrink": 0.0,
}
