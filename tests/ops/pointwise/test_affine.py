"""The kernel that recomputes a batch norm's output: `activation(x * scale + shift + residual)`."""

import numpy as np
import pytest
import torch
from harness.activations import FUSABLE
from harness.bounds import Exact, assert_within, widen
from harness.layouts import LAYOUTS, contiguous
from harness.tensors import assert_same, each, each_dtype, randn

from activations_cuda.conversion.recompute.batch_norm import IDENTITY, apply_affine
from activations_cuda.ops.pointwise import catalog
from activations_cuda.ops.pointwise.kernels import affine_activate_
from activations_cuda.options import compute_dtype

pytestmark = pytest.mark.kernel

RELU = catalog.bind("relu").formula


def operands(shape, dtype):
    return randn(*shape, dtype=dtype), randn(2, shape[1], dtype=compute_dtype(dtype))


def exact_input(x, coefficients):
    """`x * scale + shift`, and the size of its terms."""
    scale, shift = widen(coefficients).reshape(2, -1, *[1] * (x.dim() - 2))
    return widen(x) * scale + shift, abs(widen(x) * scale) + abs(shift)


@each_dtype
@each("shape", [(3, 1), (5, 37), (2, 1100), (2, 5, 7, 7), (2, 3, 1030), (3, 64, 4, 4), (0, 4, 3)])
@each("added", [False, True])
def test_every_element_meets_its_own_channel(shape, dtype, added, backend):
    x, coefficients = operands(shape, dtype)
    residual = randn(*shape, dtype=dtype) if added else None
    z, size = exact_input(x, coefficients)
    if added:
        z, size = z + widen(residual), size + abs(widen(residual))
    for formula, value in {IDENTITY: z, RELU: np.maximum(z, 0)}.items():
        assert_within(
            apply_affine(x, coefficients, backend, residual, formula), Exact(value, 2 * size)
        )


@each("variant", FUSABLE)
def test_every_activation(variant, backend):
    x, coefficients = operands((4, 9, 5), torch.float64)
    z = torch.addcmul(coefficients[1, :, None], x, coefficients[0, :, None])
    activation = variant.entry.bind(*variant.arguments)
    actual = apply_affine(x, coefficients, backend, None, activation.formula)
    torch.testing.assert_close(actual, variant.entry.stock(z, *variant.arguments))


@each("layout", LAYOUTS)
@each("shape", [(2, 40, 3, 3), (2, 300, 2), (3, 2, 300)])
def test_a_layout_changes_no_bit(layout, shape, kernel_backend):
    x, coefficients = operands(shape, torch.bfloat16)
    x, residual = layout(x), layout(randn(*shape, dtype=x.dtype))
    actual = apply_affine(x, coefficients, kernel_backend, residual, RELU)
    expected = apply_affine(contiguous(x), coefficients, kernel_backend, contiguous(residual), RELU)
    assert_same(actual.contiguous(), expected)


def test_it_reads_nothing_out_of_bounds(native_backend):
    x, good = operands((2, 6, 5), torch.float32)
    for bad in (good[:1], good[:, :5].clone(), good[0], good.half()):
        with pytest.raises(RuntimeError, match="coefficients must"):
            affine_activate_("native", x, x, bad, None, *RELU)
    with pytest.raises(RuntimeError, match="residual must"):
        affine_activate_("native", x, x, good, x[:1], *RELU)
