"""binary_cross_entropy_with_logits keeps its bounds, and takes PyTorch's arguments."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness.bounds import Exact, assert_within, widen
from harness.tensors import (
    assert_near,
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
from scipy import special

import activations_cuda.functional as AF

pytestmark = pytest.mark.usefixtures("backend")
kernel = pytest.mark.kernel
ours, stock = AF.binary_cross_entropy_with_logits, F.binary_cross_entropy_with_logits


@kernel
@each_dtype
@each("target", [0.0, 1.0, 0.25])
def test_value_and_gradient_of_any_logit(target, dtype):
    x = sweep(dtype, 5000)
    upstream = factors_like(x)
    function = partial(ours, target=torch.full_like(x, target), reduction="none")
    loss, gradient = run(function, x, upstream=upstream)
    z = widen(x)
    exact = -(target * special.log_expit(z) + (1 - target) * special.log_expit(-z))
    yes, no = (1 - target) * special.expit(z), target * special.expit(-z)
    assert_within(loss, Exact(exact, 8 * (exact + abs(z) * (yes + no))), "loss", at=x)
    curvature = special.expit(z) * special.expit(-z)
    slope = Exact(yes - no, 8 * (yes + no + abs(z) * curvature))
    assert_within(gradient, slope.times(widen(upstream)), "gradient", at=x)


@kernel
@each("reduction", ["none", "mean", "sum"])
@each("weight", [None, (5,), (3, 4, 5)])
@each("pos_weight", [None, (), (5,), (4, 1), (3, 1, 5)])
def test_arguments_mean_what_they_do_in_stock(pos_weight, weight, reduction):
    x, target = randn(3, 4, 5, scale=3), rand(5, 4, 3).permute(2, 1, 0)
    options = {"weight": weight, "pos_weight": pos_weight}
    options = {name: None if shape is None else rand(*shape) * 3 for name, shape in options.items()}
    functions = [partial(f, target=target, reduction=reduction, **options) for f in (ours, stock)]
    upstream = factors_like(functions[1](x))
    assert_near(*(run(function, x, upstream=upstream) for function in functions))


@kernel
@each_dtype
@each("pos_weight", [None, (), (67,), (3, 1, 1)])
def test_mean_of_many_losses_keeps_relative_accuracy(pos_weight, dtype, emulated):
    x = randn(3, 7 if emulated else 301, 67, dtype=dtype, scale=3)
    target = rand(*x.shape, dtype=dtype)
    weights = None if pos_weight is None else rand(*pos_weight) * 3
    loss, gradient = run(partial(ours, target=target, pos_weight=weights), x)
    z, y = widen(x), widen(target)
    positive = y if weights is None else y * widen(weights)
    exact = -(positive * special.log_expit(z) + (1 - y) * special.log_expit(-z))
    yes, no = (1 - y) * special.expit(z), positive * special.expit(-z)
    assert_within(loss, Exact(exact.mean(), 8 * (exact + abs(z) * (yes + no)).mean()), "loss")
    slack = 8 * (yes + no + abs(z) * (1 - y + positive) * special.expit(z) * special.expit(-z))
    assert_within(gradient, Exact((yes - no) / z.size, slack / z.size), "gradient", at=x)


@kernel
def test_a_malformed_raw_call_is_rejected(native_backend):
    x, one, operators = randn(3, 5), tensor(1.0), torch.ops.activations_cuda
    for call in (
        lambda: operators.binary_loss_sum(x, x[1:], None, 0),
        lambda: operators.binary_loss_sum(x[:0], x[:0], None, 0),
        lambda: operators.binary_loss_sum(x, x, randn(1, 4), 1),
        lambda: operators.binary_loss_sum(x.int(), x.int(), None, 0),
        lambda: operators.binary_loss_sum_backward(x[:0], x, x, True),
        lambda: operators.binary_loss_sum_backward(one.half(), x, x, True),
        lambda: operators.binary_loss_sum_backward(one, x, x[1:], True),
    ):
        with pytest.raises((RuntimeError, ValueError)):
            call()


@each("shape", [(), (0, 3), (7,)])
def test_target_that_requires_grad_gets_its_gradient(shape):
    x, target = randn(*shape), rand(*shape)
    assert_near(run(ours, x, target), run(stock, x, target))
    assert_near(*(run(partial(function, target=target), x) for function in (ours, stock)))


@each("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float64)])
def test_mixed_dtypes_give_that_of_stock(dtypes):
    for own, other in (dtypes, dtypes[::-1]):
        x, target = randn(9, dtype=own), rand(9, dtype=other)
        assert ours(x, target).dtype == stock(x, target).dtype


@kernel
def test_an_infinite_logit_gives_the_limit():
    x, target = tensor([math.inf, -math.inf] * 2), tensor([1.0, 0, 0, 1])
    loss, gradient = run(partial(ours, target=target, reduction="none"), x)
    assert_same((loss, gradient), (tensor([0, 0, math.inf, math.inf]), tensor([0.0, 0, 1, -1])))


def test_a_float16_mean_meets_its_loss_scale_before_it_is_rounded():
    x = tensor(-6.0, torch.float16).repeat(300_000)
    _, gradient = run(lambda x: ours(x, torch.zeros_like(x)) * 32768, x)
    np.testing.assert_allclose(widen(gradient), special.expit(-6) * 32768 / len(x), rtol=1e-3)


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (ValueError, r"target must have the input's shape \[2, 3\]", {"target": (3,)}),
        (RuntimeError, r"pos_weight must broadcast.*\[2\]", {"pos_weight": (2,)}),
        (RuntimeError, r"weight must broadcast.*\[4, 2, 3\]", {"weight": (4, 2, 3)}),
    ],
)
def test_a_wrong_shape_is_named(error, message, arguments):
    shapes = {"input": (2, 3), "target": (2, 3)} | arguments
    with pytest.raises(error, match=message):
        ours(**{name: rand(*shape) for name, shape in shapes.items()})
