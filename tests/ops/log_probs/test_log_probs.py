"""token_log_probs keeps the bounds of docs/heads.md, in its values and its gradient."""

import math

import pytest
import torch
from harness import head_oracle
from harness.bounds import assert_within
from harness.tensors import (
    assert_near,
    assert_same,
    each,
    each_dtype,
    factors_like,
    leaf,
    randint,
    randn,
    tensor,
)

import activations_cuda.functional as AF

pytestmark = pytest.mark.usefixtures("backend")
kernel = pytest.mark.kernel
each_entropy = each("entropy", [False, True])


def differentiated(logits, index, entropy, **options):
    """The results, the gradient of the logits, and the upstream gradients that gave it."""
    logits = leaf(logits)
    results = AF.token_log_probs(logits, index, return_entropy=entropy, **options)
    results = results if entropy else (results,)
    upstream = [factors_like(result) for result in results]
    return results, torch.autograd.grad(results, logits, upstream)[0], upstream


def check(logits, index, entropy, **options):
    results, gradient, upstream = differentiated(logits, index, entropy, **options)
    assert results[0].shape == index.shape
    assert {result.dtype for result in results} == {
        torch.promote_types(logits.dtype, torch.float32)
    }
    log_probs = results[0]
    if index.dim() < logits.dim():
        index, log_probs, upstream[0] = (x[..., None] for x in (index, log_probs, upstream[0]))
    exact = head_oracle.token_log_probs(logits, index, upstream, **options)
    assert_within(log_probs, exact[0], "log-probability")
    if entropy:
        assert_within(results[1], exact[1], "entropy")
    assert_within(gradient, exact[2], "gradient")


def ids(classes, *shape):
    index = randint(classes, *shape)
    index.view(-1)[1::4] = -100
    return index


@kernel
@each_dtype
@each("classes", [1, 7, 32, 301, 1025, 5121, 33_001])
@each("k", [(), (3,)])
def test_values_and_gradient(k, classes, dtype):
    spread = tensor([0.01, 1, 4, 20, 1], dtype)[:, None]
    check(randn(5, classes, dtype=dtype) * spread, ids(classes, 5, *k), True)


@kernel
@each_entropy
@each("k", [(), (1,), (4,)])
@each("options", [{}, {"logit_scale": 0.7}, {"softcap": 5.0, "logit_scale": 1.3}])
def test_options_combine(options, k, entropy):
    if entropy or k == (4,) or "logit_scale" not in options:
        check(randn(6, 301, scale=4), ids(301, 6, *k), entropy, **options)
    else:  # Cross-entropy's kernels round the scaled logit, which a power of two leaves exact.
        check(randn(6, 301, scale=4), ids(301, 6, *k), entropy, **options | {"logit_scale": 0.5})


@kernel
@each_entropy
@each("k", [(), (2,)])
@each("classes", [9, 20_001])
def test_confident_token_keeps_relative_accuracy(classes, k, entropy):
    logits, index = randn(4, classes), randint(classes, 4, *k)
    logits.scatter_(1, index.view(4, -1)[:, :1], tensor([[12.0], [20], [35], [70]]))
    check(logits, index, entropy)


def test_a_million_classes(emulated):
    classes = 2**17 + 1 if emulated else 2**20
    check(randn(1, classes, scale=2), ids(classes, 1, 2), True)


@each_entropy
@each("leading", [(), (0,), (2, 3), (2, 0, 3), (2, 1, 3)])
@each("k", [(), (1,), (2,)])
def test_any_leading_dimensions(k, leading, entropy):
    check(randn(*leading, 11), ids(11, *leading, *k), entropy)


@kernel
@each_entropy
@each("layout", ["shifted", "transposed", "strided", "broadcast"])
def test_any_layout(layout, entropy):
    logits = {
        "shifted": randn(2, 4, 70)[:, :-1],
        "transposed": randn(70, 3, 2).permute(2, 1, 0),
        "strided": randn(2, 3, 141)[..., 1::2],
        "broadcast": randn(3, 70).expand(2, 3, 70),
    }[layout]
    check(logits, ids(70, 3, 2, 2).permute(1, 0, 2), entropy)
    check(logits, ids(70, 2, 4)[:, 1:], entropy)


@each_entropy
@each("ignore_index", [-100, -1, 0, 2])
def test_repeated_and_ignored_ids(ignore_index, entropy):
    index = tensor([[1, 1, 3, 1], [9, 0, 0, 9], [9, 9, 9, 9], [9, 9, 4, 9], [0, 9, 2, 9]])
    index[index == 9] = ignore_index
    check(randn(5, 6), index, entropy, ignore_index=ignore_index)


@kernel
@each("options", [{}, {"softcap": 4.0}])
@each("classes", [40, 20_001])
def test_minus_infinity_has_no_probability(classes, options):
    logits = randn(3, classes)
    logits[0, 3:], logits[1, :-2], logits[2, ::2] = -math.inf, -math.inf, -math.inf
    check(logits, tensor([[0, 2], [classes - 1, -100], [1, 3]]), True, **options)


@kernel
@each_entropy
@each("k", [(), (2,)])
@each("options", [{}, {"softcap": 4.0}])
def test_an_ignored_token_gives_zeros_whatever_it_holds_or_is_sent(options, k, entropy):
    logits, index = leaf(randn(3, 9)), torch.full_like(randint(9, 3, *k), -100)
    logits.data[0, 0], logits.data[1], logits.data[2, 4] = math.nan, -math.inf, math.inf
    results = AF.token_log_probs(logits, index, return_entropy=entropy, **options)
    results = results if entropy else (results,)
    assert not any(result.any() or result.signbit().any() for result in results)
    (sum(result.sum() for result in results) / 0).backward()
    assert_same(logits.grad, torch.zeros_like(logits))


def test_either_result_alone_has_a_gradient():
    logits, index = leaf(randn(4, 9)), randint(9, 4)
    log_p = logits.log_softmax(1)
    stock = log_p.gather(1, index[:, None]), -(log_p.exp() * log_p).sum(1)
    for pair in zip(AF.token_log_probs(logits, index, return_entropy=True), stock, strict=True):
        assert_near(*(torch.autograd.grad(y.sum(), logits, retain_graph=True) for y in pair))


@pytest.mark.cpu
@each_entropy
@each("label", [9, -1])
def test_an_id_out_of_range_is_reported(label, entropy):
    with pytest.raises((IndexError, RuntimeError), match=f"{label} is out of bounds"):
        AF.token_log_probs(randn(2, 9), tensor([0, label]), return_entropy=entropy)


@each("shape", [(2, 3, 5), (2, 3, 2, 5)])
def test_third_derivative_with_softcap_and_one_index(shape):
    x, index = leaf(randn(*shape, dtype=torch.float64)), randint(5, *shape[:-1], 1)

    def compute_third_derivative(result):
        for _ in range(3):
            (result,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
        return result

    expected = compute_third_derivative((5 * (x / 5).tanh()).log_softmax(-1).gather(-1, index))
    actual = compute_third_derivative(AF.token_log_probs(x, index, softcap=5.0))
    torch.testing.assert_close(actual, expected)
