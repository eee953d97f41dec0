"""One case for each kernel and regime, against stock PyTorch in float64.

It is what `make gpu-check` runs first, and under the sanitizers. So it needs only pytest and torch.
"""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness.cases import CASE, FUSED, LOOPS, POINTWISE, ROWS
from harness.layouts import contiguous, every_other
from harness.tensors import assert_near, each, each_dtype, randn, run

import activations_cuda.functional as AF
from activations_cuda.ops.pointwise import catalog
from activations_cuda.ops.pointwise.kernels import affine_activate_

#: The regimes of csrc/cuda/tuning.h.
ROW_SHAPES = [
    *((37, 10), (9, 1000), (5, 4098)),  # Part of a warp, a warp or a block to a row.
    *((300, 13_002), (2, 70_002)),  # A block streams through a row, or blocks share one.
    *((3, 21, 50), (2, 21, 64), (1, 1100, 40)),  # Classes in an outer dimension.
]
WIDEST_ROW_CASES = ["softmax", "log_softmax", "masked_softmax_additive", "cross_entropy"]
SMOOTHED_LOSS = replace(
    CASE["cross_entropy"],
    ours=partial(AF.cross_entropy, label_smoothing=0.1),
    stock=partial(F.cross_entropy, label_smoothing=0.1),
)


def check_case(case, shape, dtype):
    inputs = case.inputs(shape, dtype)
    # Releases of torch differ on the gradient at a clamp's limit.
    inputs[0].masked_fill_(inputs[0].abs() == 2, 1)
    upstream = case.upstream(inputs)
    actual = run(case.ours, *inputs, upstream=upstream)
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    exact = run(case.stock, *wide, upstream=upstream.double())
    assert_near(actual, [x.to(dtype) for x in exact], scale=exact[0].abs().max().item() / 2)


@each_dtype
@each("case", [*POINTWISE, *FUSED, *ROWS])
def test_each_function(case, dtype, kernel_backend):
    if case.name == "hardsigmoid" and dtype == torch.float64:
        case = replace(case, stock=lambda x: (x + 3).clamp(0, 6) / 6)  # Its 1/6 is a float32.
    check_case(case, (5, 6, 136), dtype)


@each("dtype", [torch.bfloat16, torch.float32])
@each("shape", ROW_SHAPES)
@each("case", ROWS)
def test_each_regime_of_rows(case, shape, dtype, kernel_backend):
    check_case(case, shape, dtype)


@pytest.mark.cuda
@each("case", [CASE[name] for name in WIDEST_ROW_CASES])
def test_widest_row_regime(case, kernel_backend):
    """Rows past `kWideRowBytes`, and at least `kFewRows` of them for each of an H100's 132 SMs."""
    check_case(case, (400, 70_002), torch.bfloat16)


@each("dtype", [torch.bfloat16, torch.float32])
@each("class_count", [2000, 4098, 10_000])
def test_label_smoothing_with_full_and_partial_tiles_in_one_block(
    class_count, dtype, kernel_backend
):
    check_case(SMOOTHED_LOSS, (5, class_count), dtype)


@each("shape", [(3, 1000), (3, 21, 50)])
@each("case", ROWS)
def test_rows_in_float64(case, shape, kernel_backend):
    check_case(case, shape, torch.float64)


@each("shape", [(3001, 34), (3, 5, 7, 2)])
@each("case", [case for case in LOOPS if case.elementwise])
def test_elementwise_kernels_on_odd_shapes(case, shape, kernel_backend):
    check_case(case, shape, torch.bfloat16)


def test_dropout_keeps_the_same_elements_both_ways(kernel_backend):
    x, bias = CASE["bias_activation"].inputs((64, 512))
    y, dx = run(lambda x: AF.bias_activation(x, bias, activation="sigmoid", dropout=0.25), x)
    keep, curve = (y != 0) / 0.75, (x + bias).double().sigmoid()
    assert_near([y, dx], [(curve * keep).float(), (curve * (1 - curve) * keep).float()])
    assert 0.98 < keep.mean() < 1.02


def test_a_masked_softmax_of_narrow_rows_in_float64(kernel_backend):
    check_case(CASE["masked_softmax_causal"], (9, 3), torch.float64)


def test_a_smoothed_mean_over_split_rows(kernel_backend):
    check_case(SMOOTHED_LOSS, (2, 70_002), torch.float32)


@each("layout", [contiguous, every_other])
def test_second_derivatives(layout, kernel_backend):
    def make_gradient_function(function):
        return lambda x: torch.autograd.grad(function(x), x, torch.ones_like(x), create_graph=True)[
            0
        ]

    x = layout(randn(5, 136))
    actual, exact = (
        run(make_gradient_function(AF.silu), x),
        run(make_gradient_function(F.silu), x.double()),
    )
    assert_near(actual, [part.float() for part in exact])


@each("with_residual", [False, True])
def test_a_batch_norm_with_its_activation(with_residual, kernel_backend):
    x, coefficients = randn(3, 5, 136), randn(2, 5)
    y, residual = torch.empty_like(x), randn(*x.shape) if with_residual else None
    affine_activate_(kernel_backend, y, x, coefficients, residual, *catalog.bind("relu").formula)
    scale, shift = coefficients.double()[..., None]
    assert_near(y, (x * scale + shift + (residual if with_residual else 0)).relu().float())
