"""linear_cross_entropy gives what a linear layer and then cross-entropy would, in any chunks."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import row_oracle
from harness.bounds import Exact, assert_within, widen
from harness.tensors import (
    HALVES,
    assert_near,
    assert_same,
    each,
    each_dtype,
    factors_like,
    gradients,
    leaf,
    rand,
    randint,
    randn,
    run,
    tensor,
)

import activations_cuda as ac
import activations_cuda.functional as AF

pytestmark = pytest.mark.usefixtures("backend")
kernel = pytest.mark.kernel
each_reduction = each("reduction", ["none", "mean", "sum"])
needs_stock = pytest.mark.skipif(
    not hasattr(F, "linear_cross_entropy"), reason="this torch has no linear_cross_entropy"
)


def chunks(tokens):
    """Stands in for `torch.nn.LinearCrossEntropyOptions`, which older releases lack."""
    return SimpleNamespace(batch_chunk_size=tokens)


def head(tokens, classes, dtype=torch.float32):
    """An input, weight and bias whose logits every dtype holds exactly, and some ignored labels."""
    x, weight, bias = ((randint(9, *s) - 4) for s in [(tokens, 6), (classes, 6), (classes,)])
    target = randint(classes, tokens)
    target[1::3] = -100
    return (x / 2).to(dtype), (weight / 4).to(dtype), (bias / 8).to(dtype), target


def fused(target, **options):
    return lambda x, w, b=None: AF.linear_cross_entropy(x, w, target, linear_bias=b, **options)


def unfused(target, **options):
    return lambda x, w, b=None: F.cross_entropy(F.linear(x, w, b), target, **options)


def check(x, weight, bias, target, chunk, /, logit_scale=1.0, **options):
    upstream = factors_like(x[:, 0] if options.get("reduction") == "none" else x[0, 0])
    function = fused(target, options=chunks(chunk), logit_scale=logit_scale, **options)
    loss, *actual = run(function, x, weight, bias, upstream=upstream)
    logits = F.linear(x, weight, bias) * logit_scale
    exact_loss, dlogits = row_oracle.cross_entropy(logits, target, upstream, **options)
    assert_within(loss, exact_loss, "loss")

    # The matmuls read the logits' gradient rounded to their dtype, and sum in their own order.
    value, slack = dlogits.times(logit_scale)
    roundings = 8 if x.dtype not in HALVES else torch.finfo(x.dtype).eps * 2**23
    slack = slack + roundings * np.maximum(abs(value), torch.finfo(x.dtype).tiny)
    x, weight = widen(x), widen(weight)
    assert_within(actual[0], Exact(value @ weight, slack @ abs(weight)), "input's gradient")
    assert_within(actual[1], Exact(value.T @ x, slack.T @ abs(x)), "weight's gradient")
    assert_within(actual[2], Exact(value.sum(0), slack.sum(0)), "bias's gradient")


@kernel
@each_dtype
@each_reduction
@each("chunk", [None, 5])
@each("classes", [7, 2051])
def test_loss_and_gradients(classes, chunk, reduction, dtype):
    check(*head(11, classes, dtype), chunk, reduction=reduction)


@kernel
@each_reduction
@each("soft", [False, True])
@each("extras", [{}, {"logit_scale": 0.5, "softcap": 3.0, "z_loss": 0.01}])
def test_all_options_combine(extras, soft, reduction):
    *layer, target = head(11, 37)
    options = {"weight": rand(37) + 0.5, "label_smoothing": 0.2, "reduction": reduction, **extras}
    if soft:
        check(*layer, randn(11, 37).softmax(1), 4, **options)
    else:
        check(*layer, target.clamp(min=3), 4, ignore_index=3, **options)


@each_reduction
@each("leading", [(), (1,), (2, 3), (2, 1, 3)])
def test_any_leading_dimensions(leading, reduction):
    x, weight, target = randn(*leading, 6), randn(9, 6), randint(9, *leading)
    flat = unfused(target.flatten(), reduction=reduction)
    shape = leading if reduction == "none" else ()
    expected = run(lambda x, w: flat(x.reshape(-1, 6), w).reshape(shape), x, weight)
    assert_near(run(fused(target, reduction=reduction), x, weight), expected)


@needs_stock
@each_reduction
@each("soft", [False, True])
@each("extra", [(), (3,), (2, 3)])
def test_arguments_mean_what_they_do_in_stock(extra, soft, reduction):
    layer = [randn(*s, dtype=torch.float64) for s in [(5, 6), (9, *extra, 6), (9, *extra)]]
    target = rand(5, 9, *extra, dtype=torch.float64) if soft else randint(9, 5, *extra)
    options = {"weight": rand(9, dtype=torch.float64), "reduction": reduction}
    options |= {"label_smoothing": 0.1, "ignore_index": None if soft else 2}
    chunked = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2)
    assert_near(
        run(fused(target, options=chunked, **options), *layer),
        run(lambda x, w, b: F.linear_cross_entropy(x, w, target, linear_bias=b, **options), *layer),
    )


@each_reduction
@each("trainable", [(0,), (1,), (2,), (0, 2)])
def test_frozen_operands(trainable, reduction):
    *layer, target = head(7, 9)
    layer = [leaf(x) if index in trainable else x for index, x in enumerate(layer)]
    losses = [make(target, reduction=reduction)(*layer).sum() for make in (fused, unfused)]
    assert_near(*(gradients(loss, layer, None) for loss in losses))


def test_a_tied_weight_gets_both_gradients():
    tokens, target = randint(9, 7), randint(9, 7)
    results = [
        run(lambda w, m=make: m(target)(w[tokens], w), tensor(torch.eye(9)))
        for make in (fused, unfused)
    ]
    assert_near(*results)


@kernel
@each_reduction
@each("return_stats", [False, True])
def test_ignored_tokens_count_for_nothing_whatever_they_hold(return_stats, reduction):
    x, weight, bias, target = head(11, 9)
    poisoned = x.masked_fill((target == -100)[:, None], math.nan)
    function = fused(target, reduction=reduction, options=chunks(4), return_stats=return_stats)
    actual = run(
        lambda *layer: function(*layer)[0] if return_stats else function(*layer),
        poisoned,
        weight,
        bias,
    )
    assert_near(actual, run(unfused(target, reduction=reduction), x, weight, bias))


@each_dtype
def test_the_mean_of_ignored_tokens_is_nan_with_zero_gradients(dtype):
    *layer, target = head(4, 9, dtype)
    loss, *actual = run(fused(torch.full_like(target, -100)), *layer)
    assert loss.isnan()
    assert_same(actual, [torch.zeros_like(x) for x in layer])


@kernel
@each_dtype
@each("classes", [7, 301, 33_001])
def test_token_statistics(classes, dtype):
    x, weight, bias, target = head(6, classes, dtype)
    options = {"logit_scale": 2.0, "softcap": 30.0, "options": chunks(4), "return_stats": True}
    loss, stats = fused(target.view(2, 3), **options)(leaf(x).view(2, 3, 6), weight, bias)
    assert isinstance(stats, ac.TokenStats) and loss.requires_grad
    assert not any(stat.requires_grad for stat in stats)
    logits = 30 * torch.tanh(F.linear(x, weight, bias).double().view(2, 3, -1) / 15)
    wide = torch.promote_types(dtype, torch.float32)
    assert_near(stats.logsumexp, logits.logsumexp(-1).to(wide))
    # Not `softmax`, whose running sum is itself too far off at this width.
    powers = (logits - logits.amax(-1, keepdim=True)).exp()
    entropy = torch.special.entr(powers / powers.sum(-1, keepdim=True)).sum(-1)
    assert_near(stats.entropy, entropy.to(wide))
    assert_same(stats.top_class, logits.argmax(-1))


@kernel
def test_entropy_ignores_classes_at_minus_infinity():
    x, weight, bias, target = head(3, 40)
    bias[2:] = -math.inf
    _, stats = fused(target.clamp(max=1), return_stats=True)(x * 0, weight, bias.clamp(max=-1))
    assert_near(stats.entropy, tensor([math.log(2)] * 3))


def test_float16_gradients_survive_a_loss_scale():
    *layer, target = head(600, 4000, torch.float16)
    layer[2][::2] -= 6  # Unscaled, the gradients of these classes are below float16's range.

    def scaled(function):
        return lambda *layer: function(*layer) * 65536

    actual = run(scaled(fused(target, dtype=torch.float32)), *layer)
    exact = run(scaled(unfused(target)), *(x.double() for x in layer))
    assert_near(actual[1:], [gradient.half() for gradient in exact[1:]])
    rare = exact[3].abs() < 0.1
    assert rare.any()
    torch.testing.assert_close(actual[3][rare].double(), exact[3][rare], rtol=2e-3, atol=1e-4)


@each("dtype", HALVES)
def test_the_weight_gradient_accumulates_in_float32(dtype):
    x, weight = tensor(1, dtype).repeat(1200, 1), tensor([[0.0], [0.0], [0.0]], dtype)
    function = fused(tensor([0] * 1200), reduction="sum", options=chunks(2))
    *_, dweight, dbias = run(function, x, weight, weight[:, 0])
    assert_near((dweight[:, 0], dbias), (tensor([-800, 400, 400], dtype),) * 2)
