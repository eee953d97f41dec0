"""Second and third derivatives. csrc/math/higher.h has the same closed forms, and says why."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, where

from .catalog import Formula
from .formulas import (
    _GELU_CUBIC,
    _GELU_LINEAR,
    _GELU_SATURATED,
    _SATURATED,
    FORMULAS,
    _constant,
    _pick,
    _sigmoid_slope,
    _softplus,
    _tanh_slope,
    sigmoid,
    tanh,
)

Pair = tuple[Tensor, Tensor]


def _ratios(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The slope of sigmoid, and its second and third derivatives as multiples of that."""
    slope = _sigmoid_slope(z)
    return slope, -tanh(z / 2), 1 - 6 * slope


def _sigmoid(x: Tensor, f: Formula) -> Pair:
    slope, ratio2, ratio3 = _ratios(x)
    return slope * ratio2, slope * ratio3


def _tanh(x: Tensor, f: Formula) -> Pair:
    second, third = _sigmoid(2 * x, f)
    return 8 * second, 16 * third


def _elu(x: Tensor, f: Formula) -> Pair:
    second = where(x >= 0, 0, FORMULAS["elu"].slope(x, f) * f.c)
    return second, second * f.c


def _gelu(x: Tensor, f: Formula) -> Pair:
    z = x.clamp(-_GELU_SATURATED, _GELU_SATURATED)
    density = torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
    return density * (2 - z * z), density * z * (z * z - 4)


def _gelu_tanh(x: Tensor, f: Formula) -> Pair:
    z = x.clamp(-_GELU_SATURATED, _GELU_SATURATED)
    slope, ratio2, ratio3 = _ratios(z * (_GELU_LINEAR + _GELU_CUBIC * z * z))
    u1, u2 = _GELU_LINEAR + 3 * _GELU_CUBIC * z * z, 6 * _GELU_CUBIC * z
    g2 = ratio2 * u1 * u1 + u2
    g3 = u1 * (ratio3 * u1 * u1 + 3 * ratio2 * u2) + 6 * _GELU_CUBIC
    return slope * (z * g2 + 2 * u1), slope * (z * g3 + 3 * g2)


def _swish(x: Tensor, f: Formula) -> Pair:
    if f.a == 0:
        return _constant(x, 0), _constant(x, 0)
    z = (f.a * x).clamp(-_SATURATED, _SATURATED)
    slope, ratio2, ratio3 = _ratios(z)
    return f.a * slope * (z * ratio2 + 2), f.a * slope * (z * ratio3 + 3 * ratio2) * f.a


def _softplus_pair(x: Tensor, f: Formula) -> Pair:
    slope, ratio2, _ = _ratios(f.a * x)
    second = where(f.a * x > f.b, 0, f.a * slope)
    return second, second * ratio2 * f.a


def _mish(x: Tensor, f: Formula) -> Pair:
    z = x.clamp(-_SATURATED, _SATURATED)
    soft, s = _softplus(z), sigmoid(z)
    slope, rise = _tanh_slope(soft) * s, 2 * tanh(soft) + 1
    q, dq = 1 - rise * s, -(rise * _sigmoid_slope(z) + 2 * slope * s)
    return slope * (z * q + 2), slope * (z * (q * q + dq) + 3 * q)


def _softsign(x: Tensor, f: Formula) -> Pair:
    ratio = x.sign() / (1 + x.abs())
    cube = ratio * ratio * ratio
    return -2 * cube, 6 * cube * ratio


def _tanhshrink(x: Tensor, f: Formula) -> Pair:
    second, third = _tanh(x, f)
    return -second, -third


#: The second and third derivatives of the formulas that have kernels for them.
HIGHER: dict[str, Callable[[Tensor, Formula], Pair]] = {
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "elu": _elu,
    "elu_from_output": lambda y, f: (_pick(y >= 0, 0, f.c, y), _constant(y, 0)),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "swish": _swish,
    "squared_relu": lambda x, f: (_pick(x > 0, 2, 0, x), _constant(x, 0)),
    "hardswish": lambda x, f: (_pick(x.abs() < 3, 1 / 3, 0, x), _constant(x, 0)),
    "softplus": _softplus_pair,
    "mish": _mish,
    "softsign": _softsign,
    "tanhshrink": _tanhshrink,
}
#: The formulas whose second derivative is zero.
PIECEWISE_LINEAR = ("step", "relu", "leaky_relu", "hardtanh", "hardsigmoid", "threshold", "shrink")
