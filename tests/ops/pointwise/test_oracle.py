"""The oracle agrees with mpmath's numerical derivatives, and the bounds reject what they should."""

import mpmath as mp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import oracle
from harness.activations import BY_NAME, VARIANTS
from harness.bounds import Exact, assert_within
from harness.tensors import each


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def elu(x, alpha):
    return x if x > 0 else alpha * mp.expm1(x)


def clamp(x, low, high):
    return min(max(x, mp.mpf(low)), mp.mpf(high))


def softplus(x, beta, threshold):
    return x if beta * x > threshold else mp.log1p(mp.exp(beta * x)) / beta


def gelu_tanh(x):
    return x * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))) / 2


def selu(x):
    tail = mp.erfc(1 / mp.sqrt(2)) * mp.sqrt(mp.e)
    moment = 2 * mp.erfc(mp.sqrt(2)) * mp.e**2 + mp.pi * tail**2 - 2 * (2 + mp.pi) * tail
    scale = (1 - tail) * mp.sqrt(2 * mp.pi / (moment + mp.pi + 2))
    return scale * elu(x, mp.sqrt(2 / mp.pi) / (1 - tail))


DEFINITIONS = {
    "step": lambda x: mp.mpf(x > 0),
    "sigmoid": sigmoid,
    "tanh": mp.tanh,
    "relu": lambda x: clamp(x, 0, mp.inf),
    "leaky_relu": lambda x, slope: x if x > 0 else slope * x,
    "prelu": lambda x, slope: x if x > 0 else slope * x,
    "elu": elu,
    "gelu": lambda x: x * mp.erfc(-x / mp.sqrt(2)) / 2,
    "gelu_tanh": gelu_tanh,
    "silu": lambda x: x * sigmoid(x),
    "swish": lambda x, beta: x * sigmoid(beta * x),
    "quick_gelu": lambda x: x * sigmoid(mp.mpf("1.702") * x),
    "squared_relu": lambda x: clamp(x, 0, mp.inf) ** 2,
    "relu6": lambda x: clamp(x, 0, 6),
    "hardtanh": clamp,
    "hardsigmoid": lambda x: clamp(x / 6 + 0.5, 0, 1),
    "hardswish": lambda x: x * clamp(x / 6 + 0.5, 0, 1),
    "softplus": softplus,
    "mish": lambda x: x * mp.tanh(mp.log1p(mp.exp(x))),
    "selu": selu,
    "celu": lambda x, alpha: alpha * elu(x / alpha, 1) if x < 0 else x,
    "threshold": lambda x, level, value: x if x > level else mp.mpf(value),
    "hardshrink": lambda x, reach: x if abs(x) > reach else mp.mpf(0),
    "softshrink": lambda x, reach: x - clamp(x, -reach, reach),
    "softsign": lambda x: x / (1 + abs(x)),
    "tanhshrink": lambda x: x - mp.tanh(x),
    "logsigmoid": lambda x: mp.log(sigmoid(x)),
}


@each("variant", VARIANTS)
def test_closed_forms_match_the_definitions(variant):
    points = [-30.0, -9.5, -2.75, -0.375, 0.125, 1.125, 4.5, 25.0]
    actual = oracle.curves(variant, np.array(points, np.longdouble))
    tolerance = 1000 * float(np.finfo(np.longdouble).eps)
    with mp.workdps(80):
        for index, x in enumerate(points):
            exact = mp.diffs(lambda v: DEFINITIONS[variant.name](v, *variant.arguments), x, 2)
            for curve, value in zip(actual, exact, strict=True):
                assert abs(mp.mpf(str(curve[index])) - value) <= tolerance * abs(value) + 1e-60


def test_the_bound_rejects_stock_gelu():
    x = torch.linspace(-8, -5, 100)
    with pytest.raises(AssertionError, match="out of bounds"):
        assert_within(F.gelu(x), oracle.pointwise(BY_NAME["gelu"], x)[0])


@pytest.mark.parametrize(
    ("actual", "exact"),
    [(np.nan, 1), (np.inf, 6e4), (1, np.nan), (6e4, np.inf), (-np.inf, 1e6), (1.002, 1), (0, 2e-7)],
)
def test_the_bound_rejects_wrong_half_values(actual, exact):
    with pytest.raises(AssertionError, match="out of bounds"):
        assert_within(torch.tensor([actual]).half(), Exact(np.array([exact], float), 4 * exact))
