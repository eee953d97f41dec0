"""Real tensors past 2**31 and 2**32 elements, with `--huge`.

Each input repeats one block of rows, so every block of a result must equal that block's own result.
The block's size is not a power of two: an index that wraps lands on another value.
"""

import pytest
import torch
from harness.tensors import assert_near, assert_same, each, randint, randn, run

import activations_cuda.functional as AF

pytestmark = [pytest.mark.huge, pytest.mark.usefixtures("kernel_backend")]

#: Two bfloat16 tensors past 2**32 elements take 16 GiB, and so do four past 2**31.
DTYPE = torch.bfloat16
BLOCK = (1021, 2054)


def repeated(block, power, elements=None):
    """`block` again and again along dimension 0, until just past `2**power` elements."""
    return block.repeat(2**power // (elements or block.numel()) + 2, *[1] * (block.dim() - 1))


def assert_repeats(actual, block, compare=assert_same):
    first, *others = actual.split(len(block))
    compare(first, block)
    assert all(torch.equal(other, first) for other in others)


ELEMENTWISE = {
    "gelu": AF.gelu,
    "leaky_relu": AF.leaky_relu,
    "prelu": lambda x: AF.prelu(x, x.new_full((x.shape[1],), 0.25)),
    "swiglu": AF.swiglu,
    "bias_activation": lambda x: AF.bias_activation(x, x[0].detach(), activation="silu"),
}
ROWS = {
    "softmax": lambda x: AF.softmax(x, 1),
    "log_softmax_inner": lambda x: AF.log_softmax(x.view(len(x), 26, 79), 1).flatten(1),
    "masked_softmax": lambda x: AF.masked_softmax(x, x[0] > 0),
}
FUNCTIONS = ELEMENTWISE | ROWS


@each("name", FUNCTIONS)
def test_forward_past_2_to_the_32(name):
    function, block = FUNCTIONS[name], randn(*BLOCK, dtype=DTYPE)
    compare = assert_same if name in ELEMENTWISE else assert_near
    assert_repeats(function(repeated(block, 32)), function(block), compare)


@each("name", FUNCTIONS)
def test_backward_past_2_to_the_31(name):
    function, block = FUNCTIONS[name], randn(*BLOCK, dtype=DTYPE)
    upstream = randn(function(block).shape[1], dtype=DTYPE)

    def gradient(x):
        return run(function, x, upstream=upstream.expand(len(x), -1))[1]

    compare = assert_same if name in ELEMENTWISE else assert_near
    assert_repeats(gradient(repeated(block, 31)), gradient(block), compare)


def test_in_place_with_a_mask_past_2_to_the_32():
    block = randn(*BLOCK, dtype=DTYPE)
    anchor = block.new_zeros(()).requires_grad_()
    x = repeated(block, 32).add_(anchor)
    gradients = []
    x.register_hook(gradients.append)
    AF.leaky_relu(x, inplace=True).backward(block.new_ones(()).expand_as(x))
    y, dx = run(AF.leaky_relu, block)
    assert_repeats(x.detach(), y)
    assert_repeats(gradients[0], dx)


def test_a_transposed_input_past_2_to_the_32():
    block = randn(*BLOCK, dtype=DTYPE)
    assert_repeats(AF.gelu(repeated(block, 32).T[1:]).T, AF.gelu(block[:, 1:]))


def test_cross_entropy_past_2_to_the_32():
    block, target = randn(*BLOCK, dtype=DTYPE), randint(BLOCK[1], BLOCK[0])

    def results(x, target):
        return run(lambda x: AF.cross_entropy(x, target, reduction="none"), x)

    actual = results(repeated(block, 32), repeated(target, 32, block.numel()))
    for whole, part in zip(actual, results(block, target), strict=True):
        assert_repeats(whole, part, assert_near)


def test_dropout_does_not_repeat_after_2_to_the_32():
    x = randn(1, dtype=DTYPE).expand(2**22 + 16, 1024)
    y = AF.bias_activation(x, activation="sigmoid", dropout=0.5)
    assert 0.47 < ((y[:16] == 0) == (y[-16:] == 0)).float().mean() < 0.53
