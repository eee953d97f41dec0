"""Snake, xIELU, dynamic tanh and swish with learned parameters, against extended precision."""

import math

import numpy as np
import pytest
import torch
from harness.bounds import Exact, assert_within, widen
from harness.tensors import (
    assert_same,
    each,
    each_dtype,
    factors_like,
    rand,
    randn,
    run,
    sweep,
    tensor,
)
from scipy.special import expit

import activations_cuda as ac
import activations_cuda.functional as AF
from activations_cuda.ops.parametric.catalog import MEMBERS

pytestmark = pytest.mark.usefixtures("backend")
kernel = pytest.mark.kernel


# Each oracle gives the value, the slope, and the derivative for each parameter, with the bounds
# of docs/accuracy.md.


def snake(x, alpha, beta):
    z, inverse = alpha * x, 1 / (beta + 1e-9)
    square, wave, size = np.sin(z) ** 2 * inverse, np.sin(2 * z) * inverse, abs(z * inverse)
    return (
        Exact(x + square, 8 * (abs(x) + size)),
        Exact(1 + alpha * wave, 16 * (1 + abs(alpha) * size)),
        Exact(x * wave, 16 * abs(x) * size),
        Exact(-square * inverse, 16 * abs(inverse) * size),
    )


def xielu(x, alpha_p, alpha_n, beta=0.5, eps=-1e-6):
    above, dip = np.maximum(x, 0), np.where(x > 0, 0, np.expm1(np.minimum(x, eps)) - x)
    reach = np.where(x > 0, 0, abs(x) + abs(eps))
    slope = np.where(x > 0, 2 * alpha_p * x, alpha_n * np.where(x < eps, np.expm1(x), -1))
    size = abs(alpha_p) * above * above + abs(alpha_n) * reach + abs(beta * x)
    return (
        Exact(alpha_p * above * above + alpha_n * dip + beta * x, 8 * size),
        Exact(slope + beta, 16 * (abs(slope) + abs(beta) + (x <= 0) * abs(alpha_n))),
        Exact(above * above, 16 * above * above),
        Exact(dip, 16 * reach),
    )


def dynamic_tanh(x, alpha, weight, bias):
    z = alpha * x
    t, slope = np.tanh(z), 4 * expit(2 * z) * expit(-2 * z)
    spread = 16 * slope * (1 + 2 * abs(z))
    return (
        Exact(weight * t + bias, 8 * (abs(weight * t) + abs(bias))),
        Exact(weight * alpha * slope, abs(weight * alpha) * spread),
        Exact(weight * (x * slope), abs(weight) * (abs(x) * spread)),
        Exact(t, 16 * abs(t)),
        Exact(np.ones_like(z), np.zeros_like(z)),
    )


def swish(x, beta):
    z = beta * x
    gate, slope = expit(z), expit(z) * expit(-z)
    spread = 16 * slope * (1 + abs(z))
    return (
        Exact(x * gate, 8 * (abs(x * gate) + abs(x * (z * slope)))),
        Exact(gate + z * slope, 16 * gate + abs(z) * spread),
        Exact(x * (x * slope), abs(x) * (abs(x) * spread)),
    )


ORACLES = {"snake": snake, "xielu": xielu, "dynamic_tanh": dynamic_tanh, "swish": swish}
each_member = each("name", ORACLES)


def parameters_for(name, channels, dtype):
    """Magnitudes in [1/2, 1] of either sign, so that no product overflows before its result."""
    like = randn(channels, dtype=dtype)
    return [factors_like(like) / 2 for _ in range(MEMBERS[name].learned)]


@np.errstate(all="ignore")
def check(name, x, parameters, sums=True):
    member, upstream = MEMBERS[name], factors_like(x)
    y, dx, *gradients = run(getattr(AF, name), x, *parameters, upstream=upstream)
    shaped = [
        widen(member.broadcast(p.to(torch.promote_types(p.dtype, x.dtype)), x)) for p in parameters
    ]
    value, slope, *derivatives = ORACLES[name](widen(x), *shaped)
    assert_within(y, value, "value", x)
    assert_within(dx, slope.times(widen(upstream)), "slope", x)
    for actual, exact, p in zip(gradients, derivatives, shaped, strict=True) if sums else ():
        terms = exact.times(widen(upstream))
        sizes = np.broadcast_shapes((1,) * x.dim(), p.shape)
        others = tuple(dim for dim, size in enumerate(sizes) if size == 1)
        slack = (terms.slack + 16 * abs(terms.value)).sum(others)
        total = Exact(terms.value.sum(others).reshape(-1), slack.reshape(-1))
        assert_within(
            actual, total, "a parameter's gradient", computed=x.dtype if x.itemsize > 2 else None
        )


@kernel
@each_dtype
@each_member
def test_the_whole_range(name, dtype, emulated):
    x = sweep(dtype, 1000 if emulated else 10_000)[:: 13 if emulated else 1]
    check(name, x[:, None].expand(-1, 3), parameters_for(name, 3, dtype), sums=False)


@kernel
@each_member
@each("dtype", [torch.float32, torch.bfloat16, torch.float64])
@each("shape", [(7, 5), (3, 1100), (2, 5, 7, 7), (2, 3, 1030), (300, 40), (37,), ()])
def test_parameters_for_each_channel_or_for_all(name, dtype, shape):
    x = randn(*shape, dtype=dtype, scale=3)
    dim = MEMBERS[name].channel_dim(x)
    each_channel = parameters_for(name, 1 if dim is None else shape[dim], dtype)
    check(name, x, each_channel)
    check(name, x, [p[:1] for p in each_channel])
    check(name, x, [each_channel[0][:1], *each_channel[1:]])


@kernel
@each_member
def test_float32_parameters_of_a_half_input_are_not_rounded(name):
    x = randn(64, 8, 8, dtype=torch.bfloat16, scale=3)
    check(name, x, parameters_for(name, 8, torch.float32))


@kernel
def test_infinity_gives_the_limit_and_nan_stays():
    x, one, inf = tensor([math.inf, -math.inf, math.nan]), tensor([1.0]), math.inf
    limits = {
        AF.snake(x, one): [inf, -inf],
        AF.xielu(x, one, one): [inf, inf],
        AF.dynamic_tanh(x, one, 2 * one, one): [3, -1],
        AF.swish(x, one): [inf, 0],
        AF.swish(x, 0 * one): [inf, -inf],
    }
    for actual, expected in limits.items():
        assert_same(actual, tensor([*expected, math.nan]))


@kernel
def test_a_nan_parameter_of_snake_is_not_hidden():
    x, one, nan = randn(2, 1, 40), tensor([1.0]), tensor([math.nan])
    assert AF.snake(x, nan, one).isnan().all() and AF.snake(x, one, nan).isnan().all()


def test_snake_without_beta_gives_alpha_both_gradients():
    x, alpha = randn(4, 6, 9, dtype=torch.float64), rand(1, 6, 1, dtype=torch.float64) + 0.5
    expected = run(lambda x, alpha: x + (alpha * x).sin() ** 2 / (alpha + 1e-9), x, alpha)
    torch.testing.assert_close(run(AF.snake, x, alpha), expected)


def test_xielu_takes_pytorchs_side_of_each_kink():
    x, alpha = tensor([-1e-6, -1e-7, 0.0], torch.float64), tensor([0.8], torch.float64)
    constants = tensor(0.5, torch.float64), tensor(-1e-6, torch.float64)
    expected = run(lambda *given: MEMBERS["xielu"].stock(*given, *constants), x, alpha, alpha)
    torch.testing.assert_close(run(AF.xielu, x, alpha, alpha), expected, rtol=1e-9, atol=0)


def test_xielu_loads_the_state_of_apertus():
    from transformers.activations import XIELUActivation

    theirs = XIELUActivation(0.3, 1.7, 0.4, -0.01, dtype=torch.float32).to(tensor(0).device)
    ours, x = ac.XIELU().to(tensor(0).device), randn(5, 9, scale=3)
    torch.testing.assert_close(
        ac.XIELU(0.3, 1.7, 0.4, -0.01).to(x.device).state_dict(), theirs.state_dict()
    )
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x), theirs(x))


def test_bad_parameters_are_named():
    x = randn(2, 3, 4)
    with pytest.raises(RuntimeError, match=r"alpha must hold one number, or one for each of the 3"):
        AF.snake(x, randn(4))
    with pytest.raises(RuntimeError, match=r"weight must .* dimension -1 .* got shape \[3\]"):
        AF.dynamic_tanh(x, 0.5, randn(3))
    with pytest.raises(RuntimeError, match=r"got shape \[1, 1, 3\]"):
        AF.snake(x, randn(1, 1, 3))
    with pytest.raises(TypeError, match="beta must be a constant"):
        AF.xielu(x, 1.0, 1.0, randn(1).requires_grad_())
    with pytest.raises(TypeError, match="alpha must be a number"):
        AF.snake(x, "1")
    with pytest.raises(ValueError, match="alpha_n_init above beta"):
        ac.XIELU(alpha_n_init=0.5)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("parameter_dtype", "autocast_dtype"),
    [(torch.bfloat16, torch.float16), (torch.float16, torch.bfloat16)],
)
@each("is_input_wide", [False, True])
@each("layer_class", [ac.XIELU, ac.Snake, ac.DynamicTanh])
def test_half_parameters_under_autocast_of_the_other_half_type(
    layer_class, is_input_wide, parameter_dtype, autocast_dtype
):
    layer = layer_class(*([] if layer_class is ac.XIELU else [5]), dtype=parameter_dtype)
    x = randn(2, 5, 5).to(torch.float32 if is_input_wide else parameter_dtype).requires_grad_()

    def compute_results():
        y = layer(x)
        return y, *torch.autograd.grad(y.sum(), [x, *layer.parameters()])

    expected = compute_results()
    with torch.autocast("cpu", autocast_dtype):
        assert_same(list(compute_results()), list(expected))


@each("alpha_shape", [(5, 1), (1, 5, 1)])
def test_snake_takes_alpha_that_broadcasts_along_channels(alpha_shape):
    x, alpha = randn(2, 5, 7), rand(*alpha_shape) + 0.5
    expected = run(lambda x, alpha: x + (alpha * x).sin().square() / (alpha + 1e-9), x, alpha)
    torch.testing.assert_close(run(AF.snake, x, alpha), expected, rtol=1e-4, atol=1e-4)


def test_snake_rejects_alpha_that_broadcasts_along_another_dimension():
    with pytest.raises(RuntimeError, match=r"got shape \[5, 1\]"):
        AF.snake(randn(2, 5, 5, 5), rand(5, 1))
