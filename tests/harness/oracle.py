"""Each activation with two derivatives, from SciPy and mpmath. Nothing here uses our formulas.

`test_oracle.py` checks these closed forms against mpmath's derivatives of the definitions.
"""

import mpmath
import numpy as np
from scipy import special

from .bounds import Exact, eps_and_floor, widen

SELU_SCALE = np.longdouble("1.0507009873554804934193349852946")
SELU_ALPHA = np.longdouble("1.6732632423543772848170429916717")


def _compose(outer, inner):
    (f, df, ddf), (_, dg, ddg) = outer(inner[0]), inner
    return f, df * dg, ddf * dg * dg + df * ddg


def _times_x(x, gate):
    g, dg, ddg = gate
    return x * g, g + x * dg, 2 * dg + x * ddg


def _where(condition, first, second):
    return tuple(np.where(condition, a, b) for a, b in zip(first, second, strict=True))


def _line(x, slope=1):
    return slope * x, slope + 0 * x, 0 * x


def _sigmoid(x):
    s, t = special.expit(x), special.expit(-x)
    return s, s * t, -s * t * np.tanh(x / 2)


def _tanh(x):
    slope = 4 * _sigmoid(2 * x)[1]
    return np.tanh(x), slope, -2 * np.tanh(x) * slope


def _softplus(x):
    return -special.log_expit(-x), *_sigmoid(x)[:2]


def _pi(x):
    return np.arccos(x.dtype.type(-1))


def _normal(x):
    density = np.exp(-x * x / 2) / np.sqrt(2 * _pi(x))
    if x.dtype == np.float64:
        return special.ndtr(x), density, -x * density
    cdf, curved = np.array(x > 0, x.dtype), (x > -40) & (x < 10)
    with mpmath.workprec(70):  # SciPy has no extended erfc.
        ratios = (point.as_integer_ratio() for point in x[curved])
        cdf[curved] = [np.longdouble(str(mpmath.ncdf(mpmath.mpf(n) / d))) for n, d in ratios]
    return cdf, density, -x * density


def _gelu_tanh(x):
    k, c = 2 * np.sqrt(2 / _pi(x)), x.dtype.type("0.044715")
    logit = k * (x + c * x * x * x), k * (1 + 3 * c * x * x), 6 * k * c * x
    return _times_x(x, _compose(_sigmoid, logit))


def _swish(x, beta):
    return _times_x(x, _compose(_sigmoid, _line(x, beta)))


def _elu(x, scale, depth, rate):
    power = depth * np.exp(rate * x)
    below = depth * np.expm1(rate * x), rate * power, rate * rate * power
    return _where(x > 0, _line(x, scale), below)


def _leaky(x, slope):
    return _where(x > 0, _line(x), _line(x, slope))


def _clamp(x, low, high):
    return np.clip(x, low, high), ((x > low) & (x < high)) + 0 * x, 0 * x


def _hardsigmoid(x):
    clamped, slope, zero = _clamp(x, -3, 3)
    return (clamped + 3) / 6, slope / 6, zero


def _thresholded_softplus(x, beta, threshold):
    rounded = np.float32 if x.dtype == np.float64 else np.float64
    curve = [part / beta for part in _compose(_softplus, _line(x, beta))]
    return _where(rounded(beta) * x.astype(rounded) > threshold, _line(x), curve)


def _shrink(x, reach, shift):
    return _where(abs(x) <= reach, _line(x, 0), (x - np.sign(x) * shift, 1 + 0 * x, 0 * x))


def _softsign(x):
    inverse = 1 / (1 + abs(x))
    return x * inverse, inverse**2, -2 * np.sign(x) * inverse**3


def _tanhshrink(x):
    """Near zero, from Lambert's continued fraction: `tanh(x) = x / (1 + x**2 / (3 + ...))`."""
    t, slope, _ = _tanh(x)
    square, fraction = np.minimum(abs(x), 2) ** 2, 0
    for odd in range(41, 1, -2):
        fraction = square / (odd + fraction)
    return np.where(abs(x) < 2, x * fraction / (1 + fraction), x - t), t * t, 2 * t * slope


CURVES = {
    "step": lambda x: ((x > 0) + 0 * x, 0 * x, 0 * x),
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "relu": lambda x: _leaky(x, 0),
    "leaky_relu": _leaky,
    "prelu": _leaky,
    "elu": lambda x, alpha: _elu(x, 1, alpha, 1),
    "gelu": lambda x: _times_x(x, _normal(x)),
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: _swish(x, 1),
    "swish": _swish,
    "quick_gelu": lambda x: _swish(x, x.dtype.type("1.702")),
    "squared_relu": lambda x: _times_x(x, _leaky(x, 0)),
    "relu6": lambda x: _clamp(x, 0, 6),
    "hardtanh": _clamp,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: _times_x(x, _hardsigmoid(x)),
    "softplus": _thresholded_softplus,
    "mish": lambda x: _times_x(x, _compose(_tanh, _softplus(x))),
    "selu": lambda x: _elu(x, SELU_SCALE, SELU_SCALE * SELU_ALPHA, 1),
    "celu": lambda x, alpha: _elu(x, 1, alpha, 1 / alpha),
    "threshold": lambda x, level, value: _where(x > level, _line(x), (value + 0 * x, 0 * x, 0 * x)),
    "hardshrink": lambda x, reach: _shrink(x, reach, 0),
    "softshrink": lambda x, reach: _shrink(x, reach, reach),
    "softsign": _softsign,
    "tanhshrink": _tanhshrink,
    "logsigmoid": lambda x: [-part for part in _compose(_softplus, _line(x, -1))],
}


@np.errstate(all="ignore")
def curves(variant, x):
    """The value and first two derivatives, at an array of finite points."""
    return CURVES[variant.name](x, *map(x.dtype.type, variant.arguments))


def pointwise(variant, x):
    """The value and the derivative at a tensor."""
    x = widen(x)
    f, df, ddf = curves(variant, x)
    return Exact(f, 4 * (abs(f) + abs(x * df))), Exact(df, 8 * (abs(df) + abs(x * ddf)))


def fused(variant, x):
    """The same, under the fusions' bound. Its constant term also scales with another factor."""
    eps, floor = eps_and_floor(x.dtype)
    return [Exact(value, 2 * slack + floor / eps) for value, slack in pointwise(variant, x)]
