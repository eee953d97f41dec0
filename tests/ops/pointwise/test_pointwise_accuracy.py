"""Pointwise values and derivatives: the bounds, the quoted values, limits and kinks."""

import math

import numpy as np
import pytest
import torch
from harness import oracle
from harness.activations import BY_NAME, DEFAULTS, FUSABLE, VARIANTS, Variant
from harness.bounds import Exact, assert_within, widen
from harness.checks import check_pointwise, summed
from harness.tensors import (
    HALVES,
    assert_same,
    each,
    each_dtype,
    every_finite,
    factors_like,
    leaf,
    randn,
    run,
    sweep,
    tensor,
)

import activations_cuda.functional as AF

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("backend")]


@each_dtype
@each("variant", VARIANTS)
def test_value_and_gradient(variant, dtype, emulated):
    x = sweep(dtype, 5000 if emulated or dtype == torch.float64 else 60_000)
    if emulated and dtype in HALVES and variant not in DEFAULTS:
        x = x[::13].contiguous()
    check_pointwise(variant, x)


@each("dtype", [torch.float32, torch.bfloat16])
@each("variant", VARIANTS)
def test_derivative(variant, dtype, device):
    x = sweep(torch.float32, 1000).to(dtype).nan_to_num()
    actual = AF.derivative(x, variant.layer().to(device))
    assert actual.dtype == dtype
    assert_within(actual, oracle.pointwise(variant, x)[1], at=x)


@each("variant", VARIANTS)
def test_second_derivative(variant):
    x = leaf(randn(200, dtype=torch.float64, scale=4))
    (slope,) = torch.autograd.grad(variant(x).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad((slope + 0 * x).sum(), x)
    _, first, second = oracle.curves(variant, widen(x))
    np.testing.assert_allclose(widen(slope), first, rtol=1e-11, atol=1e-300)
    np.testing.assert_allclose(widen(curvature), second, rtol=1e-9, atol=1e-14)


@each("surrogate", [variant for variant in FUSABLE if variant.name != "step"])
def test_step_uses_the_derivative_of_its_surrogate(surrogate):
    x = randn(300, scale=5)
    y, dx = run(lambda x: AF.step(x, surrogate.given), x)
    assert_same(y, (x > 0).float())
    assert_within(dx, oracle.pointwise(surrogate, x)[1], at=x)


@each("dtype", HALVES)
def test_half_results_are_rounded_to_nearest(dtype):
    x = every_finite(dtype)[::7]
    x = x[x.abs() > 1e-30]
    assert_same(AF.leaky_relu(x, 0.3), torch.where(x > 0, x, (x.float() * 0.3).to(dtype)))


@pytest.mark.parametrize(
    ("name", "order", "x", "expected", "digits"),
    [
        ("gelu", 0, -5.25, -3.99260e-7, 6),
        ("tanh", 1, 10.0, 8.24461e-9, 6),
        ("sigmoid", 1, 20.0, 2.06115e-9, 6),
        ("gelu", 0, -2.75, -0.0081943, 5),
        ("gelu_tanh", 0, -2.75, -0.0077231, 5),
        ("silu", 2, 1.0, 0.302366, 6),
    ],
)
def test_quoted_values(name, order, x, expected, digits):
    x = leaf(tensor(x))
    y = BY_NAME[name](x)
    for remaining in reversed(range(order)):
        (y,) = torch.autograd.grad(y, x, create_graph=remaining > 0)
    assert y.item() == pytest.approx(expected, rel=2 * 10 ** (1 - digits), abs=0)


@each_dtype
@each("variant", VARIANTS)
def test_limits_at_infinity(variant, dtype):
    x = tensor([-math.inf, math.inf] * 20, dtype)
    y, dx = run(variant, x)
    far = np.sign(widen(x)).astype(float) * 1e60
    for actual, curve in zip((y, dx), oracle.curves(variant, far), strict=False):
        limit = np.where(
            abs(curve) > 1e50, np.copysign(np.inf, curve), curve * (abs(curve) > 1e-50)
        )
        assert_within(actual, Exact(limit, np.where(np.isinf(limit), 0, 4 * abs(limit))), at=x)


@each_dtype
@each("variant", VARIANTS)
def test_nan_propagates_to_its_own_element_only(variant, dtype):
    x = randn(70, dtype=dtype)
    x[::3], x[::6] = math.nan, -math.nan
    assert_same(variant(x).isnan(), x.isnan())
    assert_same(variant(leaf(x)).isnan(), x.isnan())


@each_dtype
@each("variant", [variant for variant in VARIANTS if variant.name != "step"])
def test_kinks_have_the_derivative_of_stock(variant, dtype):
    x = tensor([-3, -1, -0.0, 0, 0.25, 1, 2, 2.5, 3, 6, 20], torch.float64)
    expected = run(variant.stock, x)[1]
    actual = run(variant, x.to(dtype))[1]
    torch.testing.assert_close(actual, expected.to(dtype), rtol=1e-2, atol=1e-6)


FLAT = {
    BY_NAME["step"]: [-1, 0, 1],
    BY_NAME["relu"]: [-1, 0],
    BY_NAME["squared_relu"]: [-1, 0],
    BY_NAME["relu6"]: [-1, 0, 6, 7],
    BY_NAME["hardtanh"]: [-2, -1, 1, 2],
    BY_NAME["hardsigmoid"]: [-4, -3, 3, 4],
    BY_NAME["hardswish"]: [-4, -3],
    Variant("leaky_relu", (0.0,)): [-1, 0],
    BY_NAME["threshold"]: [-1, 1],
    BY_NAME["hardshrink"]: [-0.5, 0, 0.5],
    BY_NAME["softshrink"]: [-0.5, 0, 0.5],
}


@each_dtype
@each("variant", FLAT)
def test_a_flat_region_stops_an_infinite_gradient(variant, dtype):
    x = tensor(FLAT[variant] * 20, dtype)
    _, dx = run(variant, x, upstream=torch.full_like(x, math.inf))
    assert_same(dx, torch.zeros_like(x))


@each_dtype
@each("shape", [(300, 1), (70, 33), (3, 5, 49), (2, 3, 2100), (3, 2100, 2), (2, 4, 3, 16)])
@each("shared", [False, True])
def test_prelu_weight_gradient(shape, shared, dtype):
    x = randn(*shape, dtype=dtype)
    weight, upstream = randn(1 if shared else shape[1], dtype=dtype), factors_like(x)
    y, dx, dweight = run(AF.prelu, x, weight, upstream=upstream)
    x, g = widen(x), widen(upstream)
    slope = np.where(x > 0, 1, widen(weight).reshape(-1, *[1] * (x.ndim - 2)))
    assert_within(y, Exact(x, abs(x)).times(slope), "value")
    assert_within(dx, Exact(g, abs(g)).times(slope), "gradient")
    terms = np.moveaxis(g * np.minimum(x, 0), 1, 0).reshape(len(weight), -1)
    assert_within(dweight, summed(Exact(terms, 4 * abs(terms)), 1), "weight's gradient")


@each("dtype", [torch.float32, torch.bfloat16])
@each("shape", [(2**19, 2), (1, 2, 2**19)])
def test_prelu_sums_its_slope_gradient_without_drift(shape, dtype, emulated):
    x = tensor(-1.1, dtype).repeat([min(size, 2**14) if emulated else size for size in shape])
    _, _, dweight = run(AF.prelu, x, x.new_ones(2))
    total = widen(x[0, :2].flatten()[:2]) * (x.numel() // 2)
    assert_within(dweight, Exact(total, 16 * abs(total)))


@each("constant", [1e-38, 1e-30, 1e-15, 1e-4, 128.0, 1e3, 1e15, 1e30, 1e38])
@each("name", ["celu", "elu", "swish", "softplus", "leaky_relu"])
def test_constants_of_any_size(name, constant):
    variant = Variant(name, (constant, *BY_NAME[name].arguments[1:]))
    check_pointwise(variant, sweep(torch.float32, 1000))


def test_celu_with_a_huge_alpha_is_the_identity():
    assert AF.celu(tensor(-1.0), 1e38) == -1
    assert AF.celu(tensor(-1e-30, torch.float64), 1e300).item() == pytest.approx(-1e-30, 1e-15, 0)


@each("training", [False, True])
def test_rrelu_has_the_slopes_of_stock(training):
    x, results = randn(100), []
    for function in (AF.rrelu, torch.nn.functional.rrelu):
        torch.manual_seed(1)
        results.append(run(lambda x, f=function: f(x, 0.125, 0.375, training), x))
    assert_same(*results)
