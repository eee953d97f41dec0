"""Values and gradients agree with stock PyTorch, and with finite differences to second order."""

import pytest
import torch
from harness.activations import BY_NAME, IN_PLACE, VARIANTS, Variant
from harness.cases import CASES, FUSED, ROWS
from harness.tensors import (
    assert_near,
    each,
    each_dtype,
    gradients,
    leaf,
    leaves,
    randn,
    run,
)
from torch.autograd import gradcheck, gradgradcheck

import activations_cuda.functional as AF

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.kernel
@each_dtype
@each("case", CASES)
def test_matches_stock_in_float64(case, dtype):
    inputs = case.inputs((3, 4, 10), dtype)
    upstream = case.upstream(inputs)
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    expected = [x.to(dtype) for x in run(case.stock, *wide, upstream=upstream.double())]
    actual = run(case.ours, *inputs, upstream=upstream)
    if case.name == "hardsigmoid" and dtype == torch.float64:  # Stock's 1/6 is a float32.
        actual, expected = [x.float() for x in actual], [x.float() for x in expected]
    assert_near(actual, expected)


@each("variant", [v for v in (*VARIANTS, Variant("celu", (-1.5,))) if v.name != "step"])
def test_arguments_mean_what_they_do_in_stock(variant):
    x = randn(100, scale=3)
    assert_near(run(variant, x), run(variant.stock, x))


def check_to_second_order(function, inputs, forward_ad=True):
    assert gradcheck(
        function,
        inputs,
        check_forward_ad=forward_ad,
        check_batched_grad=True,
        check_batched_forward_grad=forward_ad,
    )
    assert gradgradcheck(function, inputs, check_batched_grad=True, check_fwd_over_rev=forward_ad)


@each("case", CASES)
def test_finite_differences(case):
    inputs = leaves(case.inputs((2, 2, 2), torch.float64))
    if case.name == "cross_entropy_soft":  # It detaches the others.
        inputs[1:] = [x.detach() for x in inputs[1:]]
    check_to_second_order(case.ours, inputs)


@each("view", [False, True])
@each("variant", IN_PLACE)
def test_finite_differences_in_place(variant, view):
    def function(x):
        y = x.clone()
        variant(y[:, 1:] if view else y, inplace=True)
        return y

    check_to_second_order(function, [leaf(randn(2, 3, dtype=torch.float64, scale=3))])


@each("inplace", [False, True])
@each("view", [False, True])
@each("name", ["relu", "leaky_relu", "relu6", "hardtanh"])
def test_a_second_derivative_of_zero_is_no_error(name, view, inplace):
    x = leaf(randn(9))
    y = BY_NAME[name](x.clone()[1:] if view else x.clone(), inplace=inplace)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [0] * 9


@pytest.mark.kernel
@each("create_graph", [False, True])
def test_masked_keys_stop_an_infinite_gradient(create_graph, kernel_backend):
    x, keep = leaf(randn(3, 5)), randn(3, 5) < float("inf")
    keep[0], keep[1, 2:] = False, False
    (actual,) = gradients(
        AF.masked_softmax(x, keep).sqrt().sum(), [x], None, create_graph=create_graph
    )
    assert not actual[~keep].any()
    assert_near(actual[1, :2], run(lambda x: x.softmax(0).sqrt(), x[1, :2])[1])


def test_finite_differences_through_dropout():
    def function(x, bias):
        torch.manual_seed(1)
        return AF.bias_activation(x, bias, activation="silu", dropout=0.4)

    inputs = leaves([randn(2, 4, dtype=torch.float64), randn(4, dtype=torch.float64)])
    check_to_second_order(function, inputs, forward_ad=False)  # vmap refuses randomness.


@each("case", ROWS + FUSED)
def test_a_gradient_penalty_on_inputs_that_depend_on_each_other(case):
    x, *others = case.inputs(dtype=torch.float64)

    def penalty(function):
        def value(x):
            tied = [
                other * x.mean().exp() if other.is_floating_point() else other for other in others
            ]
            (dx,) = gradients(function(x, *tied).square().sum(), [x], None, create_graph=True)
            return dx.square().sum()

        return value

    torch.testing.assert_close(run(penalty(case.ours), x), run(penalty(case.stock), x))


@each("name", ["sigmoid", "tanh", "gelu", "silu", "mish", "softplus"])
def test_higher_derivatives_at_zero(name):
    def derivatives(function):
        x = leaf(randn(dtype=torch.float64) * 0)
        actual = [function(x)]
        for _ in range(4):
            actual += gradients(actual[-1], [x], None, create_graph=True)
        return torch.stack(actual)

    torch.testing.assert_close(derivatives(BY_NAME[name]), derivatives(BY_NAME[name].stock))


@each("variant", [v for v in VARIANTS if v.name != "prelu"])
def test_derivative_is_differentiable(variant):
    x = leaf(randn(9, dtype=torch.float64, scale=3))
    assert gradcheck(lambda x: AF.derivative(x, variant.layer()), [x])
    assert AF.derivative(x, variant.layer()).requires_grad
