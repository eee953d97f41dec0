"""Gates, bias and recomputation, with every activation that has no learned parameter."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness.activations import BY_NAME, FUSABLE, VARIANTS, Variant
from harness.bounds import Exact, assert_within, widen
from harness.checks import check_bias_activation, check_gated
from harness.tensors import (
    HALVES,
    assert_near,
    assert_same,
    each,
    each_dtype,
    factors_like,
    leaf,
    randn,
    run,
    sweep,
    tensor,
)

import activations_cuda as ac
import activations_cuda.functional as AF

pytestmark = pytest.mark.usefixtures("backend")
kernel = pytest.mark.kernel
each_activation = each("variant", [variant for variant in VARIANTS if not variant.entry.learned])


def points(dtype, emulated):
    x = sweep(dtype, 1000 if emulated or dtype == torch.float64 else 10_000)
    return x[:: 61 if emulated else 5].contiguous() if dtype in HALVES else x


@kernel
@each_dtype
@each_activation
def test_gated(variant, dtype, emulated):
    gate = points(dtype, emulated)
    check_gated(variant, gate, factors_like(gate))


def packed(function, order, interleaved=False):
    """`function` of one packed tensor, as a function of the gate and `up`."""

    def call(*halves):
        halves = halves if order == "gate_first" else halves[::-1]
        return function(torch.stack(halves, -1 if interleaved else -2).flatten(-2))

    return call


GATES = {
    "swiglu": (AF.swiglu, "silu"),
    "geglu": (AF.geglu, "gelu"),
    "geglu_tanh": (lambda *inputs: AF.geglu(*inputs, approximate="tanh"), "gelu_tanh"),
    "reglu": (AF.reglu, "relu"),
}


@kernel
@each("dtype", [torch.float32, torch.bfloat16])
@each("width", [1, 7, 64, 2051])
@each("name", GATES)
def test_named_gates_take_two_tensors_or_one(name, width, dtype):
    function, activation = GATES[name]
    gate, up = randn(3, width, dtype=dtype, scale=4), randn(3, width, dtype=dtype)
    check_gated(BY_NAME[activation], gate, up, function)
    check_gated(BY_NAME[activation], gate, up, packed(function, "gate_first"))


@kernel
@each_dtype
def test_glu_gates_with_its_second_half(dtype):
    gate, up = randn(3, 45, dtype=dtype, scale=10), randn(3, 45, dtype=dtype)
    check_gated(BY_NAME["sigmoid"], gate, up, packed(AF.glu, "up_first"))


@kernel
@each("dim", range(-3, 3))
def test_glu_along_any_dimension(dim):
    x = randn(4, 6, 10)
    assert_near(run(lambda x: AF.glu(x, dim), x), run(lambda x: F.glu(x, dim), x))


@kernel
@each_dtype
@each("width", [4, 33, 2051])
def test_the_clamped_swiglu_of_gpt_oss(width, dtype):
    gate, up = randn(3, width, dtype=dtype, scale=6), randn(3, width, dtype=dtype, scale=6)
    gate[0, :2], up[0, 1:4] = 7, tensor([7, -7, math.inf])
    layer = ac.SwiGLU(alpha=1.702, limit=7.0, up_offset=1.0, interleaved=True)
    function = packed(layer, "gate_first", interleaved=True)
    check_gated(Variant("swish", (1.702,)), gate, up, function, limit=7.0, up_offset=1.0)


@kernel
@each("limit", [None, 7.0])
@each("variant", FUSABLE)
def test_nan_passes_through_a_gate(variant, limit):
    gate, up = tensor([math.nan, 1, 1] * 7), tensor([1, math.nan, 1] * 7)
    y = AF.gated(gate, up, activation=variant.given, limit=limit)
    assert_same(y.isnan(), (gate + up).isnan())


@kernel
@each("variant", FUSABLE)
def test_fusions_take_the_activations_limits(variant):
    x = tensor([-math.inf, math.inf] * 9)
    expected = run(variant, x)
    gated = run(lambda x: AF.gated(x, torch.ones_like(x), activation=variant.given), x)
    biased = run(lambda x: AF.bias_activation(x, torch.ones_like(x), activation=variant.given), x)
    assert_same(gated, expected)
    assert_same(biased, expected)


@kernel
def test_a_flat_region_stops_an_infinite_gradient():
    x, infinite = -randn(40).abs(), tensor([math.inf] * 40)
    _, dgate = run(lambda x: AF.reglu(x, torch.ones_like(x)), x, upstream=infinite)
    _, dx, dbias = run(
        lambda x, bias: AF.bias_activation(x, bias, activation="relu"), x, x, upstream=infinite
    )
    assert_same((dgate, dx, dbias), (torch.zeros_like(x),) * 3)


def test_one_tensor_as_both_gate_and_up():
    x = randn(20)
    assert_near(run(lambda x: AF.swiglu(x, x), x), run(lambda x: F.silu(x) * x, x))


@kernel
@each_dtype
@each_activation
def test_bias_activation(variant, dtype, emulated):
    x = points(dtype, emulated)[None]
    check_bias_activation(variant, x, randn(x.shape[1], dtype=dtype))


@kernel
@each_dtype
@each("shape", [(5,), (300, 1), (70, 7), (3, 5, 32), (33, 65), (9, 1024), (3, 2049), (2, 8200)])
def test_bias_gradient_for_each_shape(shape, dtype):
    x, bias = randn(*shape, dtype=dtype), randn(shape[-1], dtype=dtype)
    check_bias_activation(BY_NAME["gelu"], x, bias)


@kernel
@each("dtype", [torch.float32, *HALVES])
def test_bias_gradient_is_summed_without_drift(dtype, emulated):
    x = tensor(1, dtype).repeat(2**12 if emulated else 2**18, 3)
    upstream = torch.full_like(x, 0.1)
    _, dbias = run(lambda b: AF.bias_activation(x, b, activation="relu"), x[0], upstream=upstream)
    total = widen(upstream[0]) * len(x)
    assert_within(dbias, Exact(total, 16 * total))


def test_a_bias_promotes_as_in_addition():
    x, bias = randn(4, 9, dtype=torch.bfloat16), randn(9)
    assert_near(
        run(lambda x, bias: AF.bias_activation(x, bias, activation="silu"), x, bias),
        run(lambda x, bias: F.silu(x + bias), x, bias),
    )


@kernel
@each("dtype", [torch.float32, torch.bfloat16, torch.float64])
@each("gated", [False, True])
@each("variant", FUSABLE)
def test_activation_linear_equals_the_unfused_pair(variant, gated, dtype):
    inputs = [randn(*shape, dtype=dtype) for shape in [(2, 3, 37), (5, 37), (5,), (2, 3, 37)]]

    def fused(x, weight, bias, up=None):
        return AF.activation_linear(x, weight, bias, activation=variant.layer(), up=up)

    def unfused(x, weight, bias, up=None):
        hidden = variant(x) if up is None else AF.gated(x, up, activation=variant.layer())
        return F.linear(hidden, weight, bias)

    inputs, upstream = inputs[: 3 + gated], randn(2, 3, 5, dtype=dtype)
    assert_near(run(fused, *inputs, upstream=upstream), run(unfused, *inputs, upstream=upstream))


@each("shape", [(7,), (3, 7)])
@each("trainable", [(0,), (1,), (2,), (3,), (0, 1), (1, 3), (0, 1, 3)])
def test_activation_linear_with_frozen_operands(trainable, shape):
    inputs = [randn(*shape), randn(5, 7), randn(5), randn(*shape)]
    x, weight, bias, up = inputs = [leaf(t) if i in trainable else t for i, t in enumerate(inputs)]
    fused = AF.activation_linear(x, weight, bias, activation="silu", up=up)
    unfused = F.linear(F.silu(x) * up, weight, bias)
    learning = [inputs[index] for index in trainable]
    assert_near(*(torch.autograd.grad(y.sum(), learning) for y in (fused, unfused)))


def test_fusions_honour_a_surrogate_gradient():
    x, other, spike = randn(3, 8), randn(8), ac.Step("sigmoid")
    weight = randn(2, 8)
    for fused, unfused in [
        (lambda x: AF.gated(x, x.cos(), activation=spike), lambda x: spike(x) * x.cos()),
        (lambda x: AF.bias_activation(x, other, activation=spike), lambda x: spike(x + other)),
        (
            lambda x: AF.activation_linear(x, weight, activation=spike),
            lambda x: spike(x) @ weight.T,
        ),
    ]:
        assert_near(run(fused, x), run(unfused, x))


@kernel
@each_dtype
def test_a_clamp_passes_no_gradient_at_its_limit(dtype):
    gate, up = tensor([7, 6.5, 1, 1], dtype), tensor([1, 7, -7, 6.5], dtype)
    _, dgate, dup = run(lambda gate, up: AF.swiglu(gate, up, limit=7.0), gate, up)
    assert (dgate != 0).tolist() == [False, True, True, True]
    assert (dup != 0).tolist() == [True, False, False, True]
