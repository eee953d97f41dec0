"""Attention sinks: `masked_softmax` with one more logit in each row's sum."""

import math

import numpy as np
import pytest
import torch
from harness.bounds import Exact, assert_within, widen
from harness.tensors import (
    assert_near,
    assert_same,
    each,
    each_dtype,
    leaves,
    rand,
    randn,
    run,
    tensor,
)

import activations_cuda as ac
import activations_cuda.functional as AF

pytestmark = pytest.mark.usefixtures("backend")


def ours(x, sink, mask=None, **options):
    return AF.masked_softmax(x, mask, sink=sink, **options)


def stock(x, sink, mask=0, scale=1.0):
    """As gpt-oss has it."""
    column = sink[:, None, None].expand(*x.shape[:-1], 1)
    return torch.cat([x * scale + mask, column], -1).softmax(-1)[..., :-1]


@pytest.mark.kernel
@each_dtype
@each("shape", [(2, 3, 9, 5), (3, 7, 100), (3, 2, 1500), (3, 1, 40_000)])
def test_values_and_sink_gradient_keep_relative_accuracy(shape, dtype):
    x, upstream = randn(*shape, dtype=dtype, scale=3), randn(*shape, dtype=dtype)
    sink = tensor([-30, 2, 14], torch.promote_types(dtype, torch.float32))
    y, dx, dsink = run(ours, x, sink, upstream=upstream)

    logits = np.concatenate(
        [widen(x), np.broadcast_to(widen(sink)[:, None, None], (*shape[:-1], 1))], -1
    )
    gaps = logits.max(-1, keepdims=True) - logits
    p = np.exp(-gaps) / np.exp(-gaps).sum(-1, keepdims=True)
    size = (1 + gaps) * p
    assert_within(y, Exact(p[..., :-1], 16 * size[..., :-1]))

    # Backward takes the saved output as exact.
    terms = widen(y) * widen(upstream)
    total, spread = terms.sum(-1, keepdims=True), abs(terms).sum(-1, keepdims=True)
    assert_within(dx, Exact(terms - widen(y) * total, 16 * (abs(terms) + widen(y) * spread)))
    others = tuple(dim for dim in range(x.dim()) if dim != x.dim() - 3)
    exact = Exact((-p[..., -1:] * total).sum(others), 32 * (size[..., -1:] * spread).sum(others))
    assert_within(dsink, exact)


@pytest.mark.kernel
def test_with_a_scale_and_masks():
    x, sink, mask = (randn(*s, dtype=torch.float64) for s in [(2, 3, 6, 6), (3,), (2, 1, 1, 6)])
    hidden, upstream = torch.ones_like(x).tril().log(), torch.randn_like(x)
    actual = run(lambda *xs: ours(*xs, scale=0.5, causal=True), x, sink, mask, upstream=upstream)
    expected = run(lambda x, s, m: stock(x, s, m + hidden, 0.5), x, sink, mask, upstream=upstream)
    assert_near(actual, expected)
    assert_near(ac.MaskedSoftmax()(x, sink=sink[0]), stock(x, sink[:1].expand(3)))


@pytest.mark.kernel
def test_a_row_with_no_key_and_a_sink_that_takes_nothing():
    x, keeps = randn(2, 4, 8), rand(4, 8) < 0.7
    keeps[1] = False
    sink = tensor([0.5, -math.inf])
    y, dx, dsink = run(lambda x, sink: ours(x, sink, keeps), x, sink, upstream=randn(2, 4, 8))
    assert not y[:, 1].any() and not dx[:, 1].any()
    assert dsink.isfinite().all() and dsink[1] == 0
    assert_near(y[1], AF.masked_softmax(x, keeps)[1])


def test_higher_derivatives_transforms_and_compilation():
    inputs = leaves([randn(2, 3, 4, dtype=torch.float64), randn(2, dtype=torch.float64)])
    checks = {"check_batched_grad": True}
    assert torch.autograd.gradcheck(ours, inputs, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(ours, inputs, **checks)
    torch.compiler.reset()
    compiled, upstream = (
        torch.compile(ours, fullgraph=True, backend="aot_eager"),
        torch.randn_like(inputs[0]),
    )
    assert_near(run(compiled, *inputs, upstream=upstream), run(stock, *inputs, upstream=upstream))
    assert_same(ours(randn(2, 3, 0), randn(2)), randn(2, 3, 0))


def test_a_sink_of_another_shape_is_rejected():
    with pytest.raises(RuntimeError, match=r"sink must .* got shapes \[4\] and \[2, 4, 4\]"):
        ours(randn(2, 4, 4), randn(4))
