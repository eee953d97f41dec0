"""The value and slope of each formula, on float32 or float64 tensors.

Autograd differentiates the values, so each is arranged to be accurate in its derivative as well.
Both arms of a `where` are differentiated, so each arm's input is made harmless where it is unused.
`where` is also several times slower than arithmetic on a CPU, so the common formulas do without.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, where

from ...options import is_symbolic
from .catalog import Formula

#: Beyond this, `exp(-x)` is zero even in float64.
_SATURATED = 750.0
#: Beyond this, both forms of GELU are ReLU even in float64.
_GELU_SATURATED = 40.0
#: The Taylor series of `(x cosh(x) - sinh(x)) / x**3` in `x**2`, highest power first.
_TANHSHRINK = tuple(2 * n / math.factorial(2 * n + 1) for n in range(9, 0, -1))
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _distance(x: Tensor) -> Tensor:
    """`abs(x)`, whose own gradient at zero is zero. This one's is that of the negative side."""
    return F.leaky_relu(x, -1.0)


def _negative_abs(x: Tensor) -> Tensor:
    return -_distance(x)


def _mirrored(x: Tensor, lower: Tensor) -> Tensor:
    """`lower` up to zero, and `1 - lower` above."""
    return torch.addcmul(lower, x.detach().relu().sign(), torch.rsub(lower, 1, alpha=2))


def _constant(x: Tensor, value: float) -> Tensor:
    """`value` as a function of `x`, so that autograd finds a derivative of zero, not an error."""
    return where(torch.ones_like(x, dtype=torch.bool), value, x)


def _pick(condition: Tensor, on: float, off: float, x: Tensor) -> Tensor:
    return where(condition, _constant(x, on), off)


def sigmoid(x: Tensor) -> Tensor:
    """Autograd forms `s * (1 - s)`, which is accurate only for the smaller tail."""
    return _mirrored(x, torch.sigmoid(_negative_abs(x)))


def _sigmoid_slope(x: Tensor) -> Tensor:
    tail = torch.sigmoid(_negative_abs(x))
    return tail * (1 - tail)


def tanh(x: Tensor) -> Tensor:
    """Autograd forms `1 - t * t`, which is accurate only near zero."""
    far = 1 - 2 * torch.sigmoid(2 * _negative_abs(x))
    return where(x > 0.5, far, where(x < -0.5, -far, torch.tanh(x)))


def _tanh_slope(x: Tensor) -> Tensor:
    return 4 * _sigmoid_slope(2 * x)


def _softplus(x: Tensor) -> Tensor:
    return where(x > 0, x, 0) + torch.log1p(torch.exp(_negative_abs(x)))


def _near(x: Tensor, limit: float) -> Tensor:
    """The distance from zero, up to `limit`."""
    return F.hardtanh(_distance(x), -1.0, limit)


def _self_gated(x: Tensor, distance: Tensor, tail: Tensor, factor: float = 1.0) -> Tensor:
    """`x * gate(x)`, where `gate(-distance)` and `1 - gate(distance)` are `factor * tail`."""
    return torch.addcmul(torch.relu(x), distance, tail, value=-factor)


def _gelu(x: Tensor, f: Formula) -> Tensor:
    d = _near(x, _GELU_SATURATED)
    return _self_gated(x, d, torch.erfc(d * math.sqrt(0.5)), 0.5)


def _gelu_slope(x: Tensor, f: Formula) -> Tensor:
    z = F.hardtanh(x, -_GELU_SATURATED, _GELU_SATURATED) * -math.sqrt(0.5)
    return torch.addcmul(0.5 * torch.erfc(z), z, torch.exp(-z * z), value=-1 / math.sqrt(math.pi))


def _gelu_tanh_tail(d: Tensor) -> Tensor:
    return torch.sigmoid(d * (-_GELU_LINEAR - _GELU_CUBIC * d * d))


def _gelu_tanh(x: Tensor, f: Formula) -> Tensor:
    d = _near(x, _GELU_SATURATED)
    return _self_gated(x, d, _gelu_tanh_tail(d))


def _gelu_tanh_slope(x: Tensor, f: Formula) -> Tensor:
    d = _near(x, _GELU_SATURATED)
    tail, stretch = _gelu_tanh_tail(d), d * (_GELU_LINEAR + 3 * _GELU_CUBIC * d * d)
    return _mirrored(x, tail * (1 - stretch * (1 - tail)))


def _swish(x: Tensor, f: Formula) -> Tensor:
    if f.a == 0:
        return x / 2
    if f.a < 0:
        return -_swish(-x, f._replace(a=-f.a))
    d = _distance(x)
    reach, largest = _SATURATED / f.a, torch.finfo(x.dtype).max
    near = _hardtanh(d, -1.0, reach if reach < largest else largest)
    return _self_gated(x, near, torch.sigmoid(d * -f.a))


def _swish_slope(x: Tensor, f: Formula) -> Tensor:
    if f.a == 0:
        return _constant(x, 0.5)
    z = f.a * x
    d = _near(z, _SATURATED)
    tail = torch.sigmoid(-d)
    return _mirrored(z, tail * (1 - d * (1 - tail)))


def _mish(x: Tensor, f: Formula) -> Tensor:
    high = x > _SATURATED
    inner = where(high | (x < -_SATURATED), 0, x)
    return where(high, x, inner * tanh(_softplus(inner)))


def _mish_slope(x: Tensor, f: Formula) -> Tensor:
    x = x.clamp(-_SATURATED, _SATURATED)
    soft = _softplus(x)
    return tanh(soft) + x * _tanh_slope(soft) * sigmoid(x)


def _elu(x: Tensor, f: Formula) -> Tensor:
    z = f.c * where(x > 0, 0, x)
    # Autograd forms `expm1(z) + 1`, which cancels in the tail.
    below = f.b * where(z < -1, torch.exp(z) - 1, torch.expm1(z))
    if f.is_extreme:  # A tiny rate can make `z` underflow, so use the linear term there.
        below = where(z.abs() < 1e-20, f.b * f.c * x, below)
    return where(x > 0, f.a * x, below)


def _elu_slope(x: Tensor, f: Formula) -> Tensor:
    return where(x > 0, f.a, f.b * f.c * torch.exp(f.c * where(x > 0, 0, x)))


def _softplus_value(x: Tensor, f: Formula) -> Tensor:
    z = f.a * x
    return where(z > f.b, x, where(z > 0, x, 0) + f.c * torch.log1p(torch.exp(_negative_abs(z))))


def _relu(x: Tensor) -> Tensor:
    return where(x <= 0, 0, x)


def _leaky_relu(x: Tensor, f: Formula) -> Tensor:
    if f.a == 0:
        return _relu(x)
    return where(x > 0, x, x * f.a) if is_symbolic(f.a) else F.leaky_relu(x, f.a)


def _squared_relu(x: Tensor, f: Formula) -> Tensor:
    positive = _relu(x)
    return positive * positive


def _hardtanh(x: Tensor, low: float, high: float) -> Tensor:
    if is_symbolic(low, high):  # `F.hardtanh` would be compiled again for each new limit.
        lowest, highest = x.new_ones(()) * low, x.new_ones(()) * high
        return where(x <= lowest, lowest, where(x >= highest, highest, x))
    largest = torch.finfo(x.dtype).max  # `F.hardtanh` raises for a finite limit beyond this.
    low, high = (b if abs(b) <= largest else math.copysign(math.inf, b) for b in (low, high))
    return F.hardtanh(x, low, high)


def _hardsigmoid(x: Tensor) -> Tensor:
    return (_hardtanh(x, -3, 3) + 3) / 6


def _hardswish(x: Tensor, f: Formula) -> Tensor:
    inner = where((x <= -3) | (x >= 3), 0, x)
    return where(x >= 3, x, inner * (inner + 3) / 6)


def _shrink(x: Tensor, f: Formula) -> Tensor:
    return where(x.abs() <= f.a, 0, where(x > 0, x - f.b, x + f.b))


def _softsign(x: Tensor, f: Formula) -> Tensor:
    """Autograd's quotient rule cancels far from zero, and `1 - 1 / (1 + x)` does near it."""
    is_near, size = x.abs() < 1, _distance(x)
    near, far = where(is_near, x, 0), 1 - 1 / (1 + size)
    return where(is_near, near / (1 + near.abs()), where(x > 0, far, -far))


def _tanhshrink(x: Tensor, f: Formula) -> Tensor:
    """Below 1, `(x cosh(x) - sinh(x)) / cosh(x)`, since the difference would cancel."""
    is_near = x.abs() < 1
    near = where(is_near, x, 0)
    square, series = near * near, torch.zeros_like(x)
    for term in _TANHSHRINK:
        series = series * square + term
    return where(is_near, near * square * series / torch.cosh(near), x - tanh(x))


class Pair(NamedTuple):
    value: Callable[[Tensor, Formula], Tensor]
    slope: Callable[[Tensor, Formula], Tensor]


FORMULAS: dict[str, Pair] = {
    "step": Pair(lambda x, f: where(x > 0, 1, where(x <= 0, 0, x)), lambda x, f: _constant(x, 0)),
    "sigmoid": Pair(lambda x, f: sigmoid(x), lambda x, f: _sigmoid_slope(x)),
    "tanh": Pair(lambda x, f: tanh(x), lambda x, f: _tanh_slope(x)),
    "relu": Pair(lambda x, f: torch.relu(x), lambda x, f: _pick(x > 0, 1, 0, x)),
    "leaky_relu": Pair(
        _leaky_relu,
        lambda x, f: _pick(x > 0, 1, f.a, x),
    ),
    "elu": Pair(_elu, _elu_slope),
    "elu_from_output": Pair(lambda y, f: y, lambda y, f: where(y > 0, f.a, f.c * (y + f.b))),
    "gelu": Pair(_gelu, _gelu_slope),
    "gelu_tanh": Pair(_gelu_tanh, _gelu_tanh_slope),
    "swish": Pair(_swish, _swish_slope),
    "squared_relu": Pair(_squared_relu, lambda x, f: 2 * _relu(x)),
    "hardtanh": Pair(
        lambda x, f: _hardtanh(x, f.a, f.b), lambda x, f: _pick((x > f.a) & (x < f.b), 1, 0, x)
    ),
    "hardsigmoid": Pair(
        lambda x, f: _hardsigmoid(x), lambda x, f: _pick((x > -3) & (x < 3), 1 / 6, 0, x)
    ),
    "hardswish": Pair(_hardswish, lambda x, f: where(x <= -3, 0, where(x >= 3, 1, (x + 1.5) / 3))),
    "softplus": Pair(_softplus_value, lambda x, f: where(f.a * x > f.b, 1, sigmoid(f.a * x))),
    "mish": Pair(_mish, _mish_slope),
    "threshold": Pair(
        lambda x, f: where(x <= f.a, x.new_ones(()) * f.b, x), lambda x, f: _pick(x > f.a, 1, 0, x)
    ),
    "shrink": Pair(_shrink, lambda x, f: _pick(x.abs() <= f.a, 0, 1, x)),
    "softsign": Pair(_softsign, lambda x, f: (1 + x.abs()).reciprocal().square()),
    "tanhshrink": Pair(_tanhshrink, lambda x, f: tanh(x).square()),
}
