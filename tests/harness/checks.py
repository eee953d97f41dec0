"""Runs one family on given inputs, and holds its value and gradients to the oracle's bounds."""

import math

import numpy as np
import torch

import activations_cuda.functional as AF

from . import oracle, row_oracle
from .bounds import Exact, assert_within, widen
from .tensors import factors_like, randn, run


def check_pointwise(variant, x, upstream=None):
    upstream = factors_like(x) if upstream is None else upstream
    y, dx = run(variant, x, upstream=upstream)
    value, slope = oracle.pointwise(variant, x)
    assert y.dtype == dx.dtype == x.dtype
    assert_within(y, value, "value", x)
    assert_within(dx, slope.times(widen(upstream)), "gradient", x)


def check_softmax(x, dim, log, dtype=None):
    function = AF.log_softmax if log else AF.softmax
    upstream = randn(*x.shape, dtype=dtype or x.dtype)
    y, dx = run(lambda x: function(x, dim, dtype=dtype), x, upstream=upstream)
    assert (y.dtype, dx.dtype) == (upstream.dtype, x.dtype)
    rows = row_oracle.Rows(widen(x.to(y.dtype)), dim)
    assert_within(y, rows.value(log), "value", x)
    assert_within(dx, rows.gradient(log, upstream, y), "gradient", x, y.dtype)


def check_masked_softmax(x, mask, scale=1.0, causal=False):
    upstream, additive = (
        randn(*x.shape, dtype=x.dtype),
        mask is not None and mask.dtype != torch.bool,
    )
    wide = torch.promote_types(x.dtype, torch.float32)
    z = x.to(wide) * scale
    if mask is not None:
        z = z + mask.to(wide) if additive else z.masked_fill(~mask, -math.inf)
    if causal:
        queries, keys = x.shape[-2:]
        visible = x.new_ones(queries, keys).tril(0 if causal is True else keys - queries)
        z = z.masked_fill(visible == 0, -math.inf)
    empty = (z == -math.inf).all(-1, keepdim=True)
    rows, live = row_oracle.Rows(widen(z.masked_fill(empty, 0)), -1), ~empty.cpu().numpy()

    y, dx = run(
        lambda x: AF.masked_softmax(x, mask, scale=scale, causal=causal), x, upstream=upstream
    )
    assert y.dtype == dx.dtype == x.dtype
    gradient = rows.gradient(False, upstream, y).times(live)
    assert_within(y, rows.value(False).times(live), "value")
    assert_within(dx, gradient.times(scale), "gradient")
    if additive:
        _, dmask = run(
            lambda mask: AF.masked_softmax(x, mask, scale=scale, causal=causal),
            mask,
            upstream=upstream,
        )
        padded = (1,) * (x.dim() - mask.dim()) + mask.shape
        total = summed(gradient, tuple(np.flatnonzero(np.array(padded) == 1)))
        exact = Exact(*(part.reshape(mask.shape) for part in total))
        assert_within(dmask, exact, "mask's gradient", computed=x.dtype)


def check_cross_entropy(x, target, dtype=None, **options):
    upstream = factors_like(x[:, 0] if options.get("reduction") == "none" else x.new_ones(()))
    loss, dx = run(
        lambda x: AF.cross_entropy(x, target, dtype=dtype, **options), x, upstream=upstream
    )
    assert (loss.dtype, dx.dtype) == (dtype or x.dtype, x.dtype)
    exact_loss, exact_gradient = row_oracle.cross_entropy(x, target, upstream, **options)
    assert_within(loss, exact_loss, "loss")
    assert_within(dx, exact_gradient, "gradient", x)


def check_gated(variant, gate, up, function=None, limit=np.inf, up_offset=0.0):
    """`function` takes the gate and `up`, and is `AF.gated` by default."""
    function = function or (lambda gate, up: AF.gated(gate, up, activation=variant.layer()))
    upstream = factors_like(gate)
    y, dgate, dup = run(function, gate, up, upstream=upstream)
    value, slope = oracle.fused(variant, gate.clamp(max=limit))
    g, factor = widen(upstream), widen(up).clip(-limit, limit) + up_offset
    assert y.dtype == dgate.dtype == dup.dtype == gate.dtype
    assert_within(y, value.times(factor), "value", gate)
    assert_within(dgate, slope.times(g * factor * (widen(gate) < limit)), "gate's gradient", gate)
    assert_within(dup, value.times(g * (abs(widen(up)) < limit)), "up's gradient", gate)


def summed(terms, axis):
    """The sum of `Exact` terms, which a tree keeps within their own bounds and a few roundings."""
    return Exact(terms.value.sum(axis), (terms.slack + 4 * abs(terms.value)).sum(axis))


def check_bias_activation(variant, x, bias):
    upstream = factors_like(x)
    y, dx, dbias = run(
        lambda x, bias: AF.bias_activation(x, bias, activation=variant.layer()),
        *(x, bias),
        upstream=upstream,
    )
    wide = torch.promote_types(x.dtype, torch.float32)
    biased = x.to(wide) + bias.to(wide)
    value, slope = oracle.fused(variant, biased)
    gradient = slope.times(widen(upstream))
    assert y.dtype == dx.dtype == dbias.dtype == x.dtype
    assert_within(y, value, "value", biased)
    assert_within(dx, gradient, "gradient", biased)
    assert_within(dbias, summed(gradient, tuple(range(x.dim() - 1))), "bias's gradient")
