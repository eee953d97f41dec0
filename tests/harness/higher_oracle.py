"""The curved activations with four derivatives, by the chain and product rules in a wider type.

`test_higher_accuracy.py` checks these against mpmath's derivatives of the definitions.
"""

import numpy as np

from . import oracle
from .bounds import Exact, eps_and_floor, widen


def _compose(outer, inner):
    (f, f1, f2, f3, f4), (_, g1, g2, g3, g4) = outer(inner[0]), inner
    fourth = f4 * g1**4 + 6 * f3 * g1**2 * g2 + f2 * (3 * g2**2 + 4 * g1 * g3) + f1 * g4
    return f, f1 * g1, f2 * g1**2 + f1 * g2, f3 * g1**3 + 3 * f2 * g1 * g2 + f1 * g3, fourth


def _times_x(x, gate):
    return [x * g + n * gate[n - 1] for n, g in enumerate(gate)]


def _scaled(curve, x, rate, factor=1):
    return [factor * rate**n * part for n, part in enumerate(curve(rate * x))]


def _sigmoid(x):
    s, first, second = oracle._sigmoid(x)
    return s, first, second, first * (1 - 6 * first), second * (1 - 12 * first)


def _tanh(x):
    return np.tanh(x), *_scaled(_sigmoid, x, 2, 2)[1:]


def _softplus(x):
    return oracle._softplus(x)[0], *_sigmoid(x)[:4]


def _normal(x):
    cdf, density, second = oracle._normal(x)
    return cdf, density, second, (x * x - 1) * density, (x * x - 3) * second


def _gelu_tanh(x):
    k, c = 2 * np.sqrt(2 / oracle._pi(x)), x.dtype.type("0.044715")
    logit = k * (x + c * x**3), k * (1 + 3 * c * x * x), 6 * k * c * x, 6 * k * c, 0
    return _times_x(x, _compose(_sigmoid, logit))


def _swish(x, beta):
    return _times_x(x, _scaled(_sigmoid, x, beta))


def _elu(x, depth, rate):
    return [np.where(x >= 0, 0, depth * rate**n * np.exp(rate * x)) for n in range(5)]


def _softplus_until(x, beta, threshold):
    is_curved = oracle._thresholded_softplus(x, beta, threshold)[2] != 0
    return [part * is_curved for part in _scaled(_softplus, x, beta, 1 / beta)]


def _softsign(x):
    ratio = np.sign(x) / (1 + abs(x))
    return [None, None, -2 * ratio**3, 6 * ratio**4, -24 * ratio**5]


def _parabolic(second):
    return [0 * second, 0 * second, second, 0 * second, 0 * second]


#: Only the second, third and fourth derivatives are used.
CURVES = {
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "elu": lambda x, alpha: _elu(x, alpha, 1),
    "selu": lambda x: _elu(x, oracle.SELU_SCALE * oracle.SELU_ALPHA, 1),
    "celu": lambda x, alpha: _elu(x, alpha, 1 / alpha),
    "gelu": lambda x: _times_x(x, _normal(x)),
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: _swish(x, 1),
    "swish": _swish,
    "quick_gelu": lambda x: _swish(x, x.dtype.type("1.702")),
    "squared_relu": lambda x: _parabolic(2 * (x > 0) + 0 * x),
    "hardswish": lambda x: _parabolic(((abs(x) < 3) + 0 * x) / 3),
    "softplus": _softplus_until,
    "mish": lambda x: _times_x(x, _compose(_tanh, _softplus(x))),
    "softsign": _softsign,
    "tanhshrink": lambda x: [-part for part in _tanh(x)],
    "logsigmoid": lambda x: _scaled(_softplus, x, -1, -1),
}


@np.errstate(all="ignore")
def curves(variant, x):
    """The second, third and fourth derivatives. Far out, a NaN is an overflow times a zero."""
    actual = CURVES[variant.name](x, *map(x.dtype.type, variant.arguments))
    return [np.where(np.isnan(part) & (abs(x) > 1e30), 0, part) for part in actual[2:]]


def second_and_third(variant, x):
    """Those derivatives at a tensor, with their bounds."""
    eps, floor = eps_and_floor(x.dtype)
    x = widen(x)
    second, third, fourth = curves(variant, x)
    return [
        Exact(own, units * (abs(own) + abs(x * following)) + 1e5 * floor / eps)
        for own, following, units in ((second, third, 16), (third, fourth, 32))
    ]
