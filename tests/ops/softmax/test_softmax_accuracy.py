"""softmax, log_softmax and masked_softmax: the bounds in each kernel regime, and special values."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness.checks import check_masked_softmax, check_softmax
from harness.layouts import off_boundary
from harness.row_shapes import INNER, LARGE, LAST, REGIMES, logits, trimmed
from harness.tensors import assert_near, assert_same, each, each_dtype, rand, randn, run, tensor

import activations_cuda.functional as AF

pytestmark = pytest.mark.usefixtures("backend")
kernel = pytest.mark.kernel
each_form = pytest.mark.parametrize("log", [False, True], ids=["softmax", "log_softmax"])


@kernel
@each_form
@each_dtype
@each("shape", LAST + INNER)
def test_value_and_gradient(shape, dtype, log, emulated):
    check_softmax(logits(trimmed(shape, emulated), dtype), 1, log)


@kernel
@each_form
@each("shape", LARGE)
def test_large_inputs(shape, log, emulated):
    check_softmax(logits(trimmed(shape, emulated), torch.float32), 1, log)


@kernel
@each_form
def test_a_maximum_that_rises_all_along_a_row(log, native_backend):
    """With rows enough to fill the host build's GPU, a thread rescales its sum 32 times."""
    width = 32 * 12288
    check_softmax(tensor(torch.linspace(0, 1, width) * torch.arange(1, 9)[:, None]), 1, log)


@kernel
@each_form
def test_a_wide_row_is_summed_without_drift(log, emulated):
    x = tensor(-0.1).repeat(1, 2**17 if emulated else 2**20)
    x[0, 0] = 0
    check_softmax(x, 1, log)


@kernel
@each_form
@each("dtype", [torch.float32, torch.bfloat16])
@each("shape", [*REGIMES, (3, 1024), (2, 16384)])
def test_a_base_off_the_16_byte_boundary(shape, dtype, log):
    check_softmax(off_boundary(logits(shape, dtype)), 1, log)


@kernel
@each_form
@each("dim", range(-4, 4))
def test_every_dimension(dim, log):
    check_softmax(logits((3, 4, 2, 5), torch.float32, dim), dim, log)


@kernel
@each_form
@each("shape", REGIMES)
@each(
    "dtypes",
    [
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.float32),
        (torch.float32, torch.float64),
        (torch.bfloat16, torch.float64),
    ],
)
def test_a_wider_result(dtypes, shape, log):
    check_softmax(logits(shape, dtypes[0]), 1, log, dtypes[1])


@each("name", ["softmax", "log_softmax"])
@each("dtypes", [(torch.float32, torch.bfloat16), (torch.int64, torch.float32)])
def test_a_narrower_result_rounds_the_input_first(dtypes, name):
    x = randn(4, 9, scale=20).to(dtypes[0])
    assert_near(getattr(AF, name)(x, 1, dtype=dtypes[1]), getattr(F, name)(x, 1, dtype=dtypes[1]))


@kernel
@each_form
@each_dtype
@each("shape", REGIMES)
def test_minus_infinity_is_an_ordinary_logit(shape, dtype, log):
    x = logits(shape, dtype)
    x[0, :-1] = x[1, : shape[1] // 2] = x[-1, 1:-1:2] = -math.inf
    check_softmax(x, 1, log)


@kernel
@each_form
@each_dtype
@each("shape", REGIMES)
def test_the_largest_finite_logits(shape, dtype, log):
    x, largest = logits(shape, dtype), torch.finfo(dtype).max
    x[0, 1], x[0, 3], x[1] = largest, -largest, -largest
    check_softmax(x, 1, log)


@kernel
@each("name", ["softmax", "log_softmax"])
@each("poison", ["empty", "nan", "inf"])
@each("shape", REGIMES)
def test_nan_row_does_not_affect_other_rows(shape, poison, name):
    x = randn(*shape)
    if poison == "empty":
        x[1] = -math.inf
    else:
        x[1, -2] = float(poison)
    y = getattr(AF, name)(x, 1)
    assert y[1].isnan().all()
    assert y[0].isfinite().all() and y[2:].isfinite().all()


@kernel
@each("shift", [0, 1000])
def test_quoted_values(shift):
    y = AF.softmax(tensor([2, 1, 0.1]) + shift, 0)
    assert y.tolist() == pytest.approx([0.6590, 0.2424, 0.0986], abs=5e-5)


def random_mask(shape, dtype):
    keeps = rand(*shape) < 0.7
    return keeps if dtype == torch.bool else randn(*shape, dtype=dtype).where(keeps, -math.inf)


@kernel
@each_dtype
@each("additive", [False, True])
@each("shape", REGIMES)
def test_masked(shape, additive, dtype):
    mask = random_mask(shape, dtype if additive else torch.bool)
    mask[1] = -math.inf if additive else False
    check_masked_softmax(randn(*shape, dtype=dtype, scale=8), mask, 0.25 if additive else -0.3)


@kernel
@each("mask_dtype", [torch.bool, torch.float32, torch.float16, torch.float64])
@each("mask_shape", [(), (19,), (4, 1), (4, 19), (2, 1, 1, 19), (1, 3, 4, 19)])
def test_masks_broadcast(mask_shape, mask_dtype):
    check_masked_softmax(randn(2, 3, 4, 19), random_mask(mask_shape, mask_dtype))


@kernel
@each("causal", [True, "lower_right"])
@each("masked", [False, True])
@each("shape", [(1, 1), (2, 9, 9), (2, 3, 40), (2, 20, 7), (35, 35), (3, 1100), (2, 33_001)])
def test_causal(shape, masked, causal):
    mask = random_mask(shape[-1:], torch.bool) if masked else None
    check_masked_softmax(randn(*shape, scale=8), mask, 0.125, causal)


@kernel
@each("poison", [math.nan, math.inf])
@each("width", [5, 301, 2051])
def test_a_masked_score_is_never_used(width, poison):
    x, mask = randn(4, width), random_mask((4, width), torch.bool)
    hidden = ~mask | (torch.ones_like(x).tril() == 0)
    check_masked_softmax(x.masked_fill(hidden, poison), mask, causal=True)


@each("shape", [(5, 5), (3, 7), (7, 3)])
def test_causal_aligns_as_scaled_dot_product_attention(shape):
    q, k, v = randn(2, shape[0], 4), randn(2, shape[1], 4), randn(2, shape[1], 4)
    actual = AF.masked_softmax(q @ k.mT, scale=0.5, causal=True) @ v
    assert_near(actual, F.scaled_dot_product_attention(q, k, v, is_causal=True))


@kernel
def test_a_row_of_minus_infinity_is_zero_without_a_mask():
    x = tensor([[-math.inf] * 3, [0.0, -math.inf, -math.inf]])
    y, dx = run(AF.masked_softmax, x, upstream=randn(2, 3))
    assert_same(y, tensor([[0.0, 0, 0], [1, 0, 0]]))
    assert_same(dx, torch.zeros_like(x))
