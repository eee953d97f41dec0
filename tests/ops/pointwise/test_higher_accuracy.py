"""Second and third derivatives: their bounds, tails included, and that kernels compute them."""

import math

import mpmath as mp
import numpy as np
import pytest
import torch
from harness import higher_oracle
from harness.activations import BY_NAME, VARIANTS
from harness.bounds import assert_within, widen
from harness.tensors import (
    HALVES,
    assert_near,
    assert_same,
    each,
    factors_like,
    leaf,
    randn,
    sweep,
    tensor,
)
from test_oracle import DEFINITIONS

import activations_cuda.functional as AF
from activations_cuda.ops.pointwise.higher_formulas import HIGHER, PIECEWISE_LINEAR

pytestmark = pytest.mark.usefixtures("backend")
kernel = pytest.mark.kernel


def formula_name(variant):
    return variant.entry.formula(*variant.arguments).name


CURVED = [variant for variant in VARIANTS if variant.name in higher_oracle.CURVES]
STRAIGHT = [v for v in VARIANTS if formula_name(v) in PIECEWISE_LINEAR and v.name != "step"]


def test_every_formula_is_smooth_or_piecewise_linear():
    assert {v.name for v in CURVED + STRAIGHT} == {v.name for v in VARIANTS} - {"step"}
    assert {formula_name(variant) for variant in CURVED} <= HIGHER.keys()


def by_autograd(function, x, order, upstream):
    """The derivative of this order, times `upstream`. The last backward makes no graph."""
    x = leaf(x)
    y = function(x)
    for _ in range(order - 1):
        (y,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
    return torch.autograd.grad(y, x, upstream)[0]


@kernel
@each("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@each("variant", CURVED)
def test_bounds(variant, dtype):
    x = sweep(dtype, 400 if dtype == torch.float64 else 4000)
    upstream = factors_like(x)
    for order, exact in enumerate(higher_oracle.second_and_third(variant, x), 2):
        assert_within(AF.derivative(x, variant.layer(), order), exact, f"order {order}", x)
        if dtype not in HALVES or order == 2:
            actual = by_autograd(variant, x, order, upstream)
            assert_within(actual, exact.times(widen(upstream)), f"autograd's order {order}", x)


@each("variant", CURVED)
def test_bounds_under_a_transform(variant):
    x = tensor([-10, -1e-8, 1e-4, 0.75, 8])
    function = variant
    for order, exact in enumerate([None, *higher_oracle.second_and_third(variant, x)], 1):
        function = torch.func.grad(lambda x, inner=function: inner(x).sum())
        if exact is not None:
            assert_within(function(x), exact, f"order {order}", x)


def test_softsign_has_no_curvature_at_zero_as_in_stock():
    for order in (2, 3):
        assert by_autograd(AF.softsign, tensor([0.0]), order, tensor([1.0])).item() == 0


@kernel
@each("variant", CURVED)
def test_the_limits_are_zero(variant):
    x = tensor([-math.inf, math.inf])
    second = [0, 2] if variant.name == "squared_relu" else [0, 0]
    assert AF.derivative(x, variant.layer(), 2).tolist() == second
    assert AF.derivative(x, variant.layer(), 3).tolist() == [0, 0]


@each("variant", STRAIGHT)
def test_a_piecewise_linear_function_has_no_curvature(variant):
    x = randn(9, scale=3)
    assert_same(by_autograd(variant, x, 2, torch.ones_like(x)), torch.zeros_like(x))
    for order in (2, 5):
        assert_same(AF.derivative(x, variant.layer(), order), torch.zeros_like(x))


@each("order", [4, 5])
@each("name", ["tanh", "sigmoid", "gelu", "softplus"])
def test_still_higher_orders(name, order):
    x, variant = randn(9, dtype=torch.float64), BY_NAME[name]
    expected = by_autograd(variant.stock, x, order, torch.ones_like(x))
    assert_near(by_autograd(variant, x, order, torch.ones_like(x)), expected, scale=10)
    assert_near(AF.derivative(x, name, order), expected, scale=10)


def test_a_bad_order():
    with pytest.raises(ValueError, match=r"order.*0"):
        AF.derivative(randn(3), "gelu", 0)
    with pytest.raises(TypeError, match=r"order.*1\.5"):
        AF.derivative(randn(3), "gelu", 1.5)


@each("variant", CURVED)
def test_the_oracle_matches_the_definitions(variant):
    points = [-9.5, -0.375, 0.125, 1.125, 4.5]
    actual = higher_oracle.curves(variant, np.array(points, np.longdouble))
    with mp.workdps(60):
        for index, x in enumerate(points):
            exact = list(mp.diffs(lambda v: DEFINITIONS[variant.name](v, *variant.arguments), x, 4))
            for curve, value in zip(actual, exact[2:], strict=True):
                assert abs(mp.mpf(str(curve[index])) - value) <= 1e-16 * abs(value) + 1e-40
