"""`support_ids` and a tensor `logit_scale` keep the bounds of docs/heads.md, from logits."""

import math
import pickle

import pytest
import torch
from harness.bounds import assert_within
from harness.head_oracle import compute_sampler_log_probs
from harness.tensors import (
    assert_near,
    assert_same,
    each,
    each_dtype,
    factors_like,
    leaf,
    rand,
    randint,
    randn,
    tensor,
)

import activations_cuda as ac
import activations_cuda.functional as AF
from activations_cuda.ops.log_probs import blocks

pytestmark = pytest.mark.usefixtures("backend")


def check_bounds(logits, index, **options):
    """For `index` of `[tokens, k]`. Returns the log-probabilities, entropy and gradient."""
    logits = leaf(logits)
    results = AF.token_log_probs(logits, index, return_entropy=True, **options)
    upstream = [factors_like(result) for result in results]
    actual = [*results, *torch.autograd.grad(results, logits, upstream)]
    expected = compute_sampler_log_probs(logits, index, upstream, **options)
    for arguments in zip(actual, expected, ("log-probability", "entropy", "gradient"), strict=True):
        assert_within(*arguments)
    return actual


def draw_scales(token_count, dtype=torch.float32):
    return (rand(token_count) * 3 + 0.1).to(torch.promote_types(dtype, torch.float32))


@pytest.mark.kernel
@each_dtype
@each("softcap", [None, 5.0])
@each("id_count", [1, 7, 50, 700])
def test_support_values_and_gradient(id_count, softcap, dtype):
    support_ids = randint(400, 6, id_count) - 99
    index = torch.cat([support_ids[:, :2].clamp(min=0), randint(301, 6, 1)], 1)
    index[1], index[2, 0] = -100, -100
    scale = draw_scales(6, dtype) if id_count in (7, 700) else 1.25
    options = {"support_ids": support_ids, "logit_scale": scale, "softcap": softcap}
    check_bounds(randn(6, 301, dtype=dtype, scale=4), index, **options)


@pytest.mark.kernel
@each_dtype
@each("softcap", [None, 5.0])
@each("class_count", [1, 301, 5121])
def test_token_scale_values_and_gradient(class_count, softcap, dtype, monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_BLOCK_ELEMENTS", 2 * class_count)
    index = randint(class_count, 5, 2)
    index[1], index[2, 0] = -100, -100
    logits = randn(5, class_count, dtype=dtype, scale=4)
    check_bounds(logits, index, logit_scale=draw_scales(5, dtype), softcap=softcap)


@each("has_support", [False, True])
def test_confident_token_with_large_logits_keeps_relative_accuracy(has_support):
    logits, index = randn(4, 40) + 1000, tensor([[3]] * 4)
    logits[:, 3] += tensor([5, 12, 20, 35])
    logits[:, 9] = -math.inf
    support_ids = tensor([[9, 3, 0, 1, 2, -1]] * 4) if has_support else None
    check_bounds(logits, index, support_ids=support_ids, logit_scale=draw_scales(4))


def test_id_outside_support_gives_minus_infinity_and_no_gradient():
    logits, support_ids = leaf(torch.zeros_like(randn(3, 9))), tensor([[2, 5, -1]] * 3)
    options = {"support_ids": support_ids, "return_entropy": True}
    log_probs, entropy = AF.token_log_probs(logits, tensor([0, 3, 8]), **options)
    assert_same(log_probs, tensor([-math.inf] * 3))
    assert_near(entropy, tensor([math.log(2)] * 3))
    log_probs.backward(tensor([1, math.inf, math.nan]))
    assert not logits.grad.any()


def test_repeats_padding_and_order_do_not_change_the_support():
    logits, index = randn(1, 9), tensor([[4, 7]])
    supports = [[[0, 4, 7]], [[7, -5, 4, 4, -(2**40), 0, 7, -100]]]
    expected, actual = (
        AF.token_log_probs(logits, index, support_ids=tensor(ids), return_entropy=True)
        for ids in supports
    )
    assert_near(actual, expected)
    check_bounds(logits, index.int(), support_ids=tensor([[4, 4, 7, 4, 0]]).int())


@each("id_count", [0, 3])
@each("softcap", [None, 4.0])
def test_empty_support_gives_minus_infinity_unless_ignored(softcap, id_count):
    logits = leaf(randn(2, 9) * math.nan)
    options = {"support_ids": randint(3, 2, id_count) - 3, "softcap": softcap}
    results = AF.token_log_probs(logits, tensor([0, -100]), return_entropy=True, **options)
    assert_same(results, (tensor([-math.inf, 0]), tensor([0.0, 0])))
    (sum(results).sum() / 0).backward()
    assert not logits.grad.any()


@each("has_support", [False, True])
@each("ignore_index", [-100, 2])
def test_ignored_token_may_have_any_logits_support_and_scale(ignore_index, has_support):
    logits = leaf(randn(2, 9) * tensor([[math.nan], [1]]))
    options = {"logit_scale": tensor([math.inf, 2]), "ignore_index": ignore_index}
    options["support_ids"] = tensor([[99, 1], [2, 1]]) if has_support else None
    log_probs = AF.token_log_probs(logits, tensor([ignore_index, 1]), **options)
    log_probs.backward(tensor([math.nan, 1]))
    kept = logits[1, 1:3] if has_support else logits[1].roll(-1)
    assert_near(log_probs, torch.stack([tensor(0.0), (2 * kept).log_softmax(0)[0]]))
    assert not logits.grad[0].any() and logits.grad[1].isfinite().all()


@each("has_support", [False, True])
@pytest.mark.parametrize(
    ("token_shape", "scale_shape"),
    [((), ()), ((0,), (1,)), ((2, 0), (2, 1)), ((2, 3), (2, 1)), ((2, 3), (3,)), ((2, 3), ())],
)
def test_scale_broadcasts_over_tokens(token_shape, scale_shape, has_support, monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_BLOCK_ELEMENTS", 8)
    logits, index = leaf(randn(*token_shape, 7)), randint(4, *token_shape)
    scale = rand(*scale_shape) + 0.5
    support_ids = tensor([3, 0, 2, 1]).expand(*token_shape, 4) if has_support else None
    actual = AF.token_log_probs(logits, index, support_ids=support_ids, logit_scale=scale)
    scaled = logits[..., : 4 if has_support else 7] * scale[..., None]
    expected = scaled.log_softmax(-1).gather(-1, index[..., None])[..., 0]
    assert_near(*([y, *torch.autograd.grad(y.sum(), logits)] for y in (actual, expected)))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("error", "message", "index", "options"),
    [
        (IndexError, "support_ids value 9 is out", [0], {"support_ids": [[0, 9]]}),
        (IndexError, "support_ids value 4294967296", [0], {"support_ids": [[2**32]]}),
        (IndexError, "index 9 is out", [9], {"support_ids": [[0]]}),
        (IndexError, "index -1 is out", [-1], {"support_ids": [[-1, 0]]}),
        (ValueError, "logit_scale must be positive.*0.0", [0], {"logit_scale": [0.0]}),
        (ValueError, "logit_scale must be positive.*inf", [0], {"logit_scale": [math.inf]}),
    ],
)
def test_invalid_values_raise(error, message, index, options):
    options = {name: tensor(value) for name, value in options.items()}
    with pytest.raises(error, match=message):
        AF.token_log_probs(randn(1, 9), tensor(index), **options)


def test_logits_dtype_warns_for_rounded_logits():
    logits, index = randn(2, 9, dtype=torch.bfloat16), randint(9, 2)
    with pytest.warns(UserWarning, match="already rounded to torch.bfloat16"):
        actual = AF.token_log_probs(logits, index, logits_dtype=torch.float32)
    assert_same(actual, AF.token_log_probs(logits, index))


def test_layers_take_support_and_scale_in_each_call(device):
    layer = ac.LinearTokenLogProbs(4, 9, logit_scale=0.3, device=device)
    x, index, scale = randn(3, 4), tensor([1, 2, 1]), draw_scales(3).bfloat16()
    options = {"support_ids": tensor([[1, 2, 5]] * 3), "logit_scale": scale}
    logits = layer.linear(x)
    expected = AF.token_log_probs(logits, index, **options | {"logit_scale": scale.float() * 0.3})
    assert_near(layer(x, index, **options), expected)
    assert_same(ac.TokenLogProbs(logit_scale=0.3)(logits, index, **options), expected)
    fixed = ac.TokenLogProbs(logit_scale=scale.float() * 0.3)
    assert_same(fixed(logits, index, support_ids=options["support_ids"]), expected)
    assert "logit_scale=tensor" in repr(fixed)


@each("layer_type", [ac.LinearTokenLogProbs, ac.LinearDistillationLoss])
def test_layer_pickled_without_logits_dtype_loads(layer_type):
    layer = layer_type(4, 9, logits_dtype=torch.float32)
    assert "logits_dtype=torch.float32" in repr(layer)
    del layer.logits_dtype
    assert repr(pickle.loads(pickle.dumps(layer))) == repr(layer_type(4, 9))
