"""The CUDA kernels' index arithmetic past 2**31 and 2**32 elements, with no GPU and little memory.

Inputs lie in sparse files and results are mostly never touched, since only the last blocks of each
grid run. The end of a result must equal the result for the end of the input.
"""

import math
import mmap
import tempfile

import pytest
import torch
from harness.tensors import assert_near, assert_same, each, randint, randn

from activations_cuda.dispatch import kernels
from activations_cuda.ops.bias_activation.reference import compute_keep_mask
from activations_cuda.ops.cross_entropy.reference import CrossEntropyOptions
from activations_cuda.ops.gated.reference import GateOptions

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("cuda_host_backend")]
each_power = each("power", [31, 32])

DTYPE = torch.bfloat16
GELU, HARDTANH = ("gelu", 0.0, 0.0, 0.0), ("hardtanh", -1.0, 1.0, 0.0)


@pytest.fixture(autouse=True)
def _last_blocks_only(monkeypatch):
    monkeypatch.setenv("CUDA_HOST_LAST_BLOCKS", "8")


def mapped(*shape, dtype=DTYPE):
    with tempfile.TemporaryFile() as file:
        file.truncate(math.prod(shape) * dtype.itemsize)
        memory = mmap.mmap(file.fileno(), 0)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def ending_with(end, shape, dim=0):
    """A tensor of zeros, but for `end` at the end of dimension `dim`."""
    whole = mapped(*shape, dtype=end.dtype)
    whole.narrow(dim, -end.shape[dim], end.shape[dim]).copy_(end)
    return whole


@each_power
@each("offset", [0, 1])
def test_pointwise_and_its_mask(power, offset):
    count, end = 2**power + 5003, randn(5003, dtype=DTYPE)
    x = ending_with(end, [count + offset])[offset:]
    y, mask = kernels.activate_masked("native", x, *HARDTANH)
    dx = kernels.mask_backward("native", x, mask, [1], *HARDTANH)
    assert_same(y[2**power :], end.clamp(-1, 1))
    assert_same(dx[2**power :], end * (end.abs() < 1))


@each_power
def test_the_halves_of_a_packed_gate(power):
    rows, end = 2**power // 1000 + 9, randn(3, 2000, dtype=DTYPE)
    y = kernels.gated("native", ending_with(end, [rows, 2000]), None, *GELU, *GateOptions())
    expected = kernels.gated("native", end, None, *GELU, *GateOptions())
    assert_same(y[-3:], expected)


@each_power
def test_bias_and_dropout(power):
    width, seed = 2 ** (power - 1) + 40, torch.tensor([12345])
    end, bias = randn(3, 40, dtype=DTYPE), randn(40, dtype=DTYPE)
    x, biases = ending_with(end, [3, width], 1), ending_with(bias, [width])
    y = kernels.bias_activate("native", x, biases, seed, "relu", 0.0, 0.0, 0.0, 0.5)
    keeps = [compute_keep_mask((40,), seed + (row + 1) * width - 40, 0.5) for row in range(3)]
    assert_same(y[:, -40:], (end + bias).relu() * torch.stack(keeps) * 2)


@each_power
@each("row", [(3,), (1001,), (20_001,), (5, 33)])
def test_rows(power, row):
    rows, end = 2**power // math.prod(row) + 9, randn(1, *row, dtype=DTYPE)
    x = ending_with(end, [rows, *row])
    y = kernels.softmax("native", x, None, DTYPE, 1, False, 1.0, None, False)
    dx = kernels.softmax_backward("native", x, y, DTYPE, 1, False, 1.0)
    p, g = y[-1:].float(), end.float()
    assert_near(y[-1:], g.softmax(1).to(DTYPE))
    assert_near(dx[-1:], (p * (g - (p * g).sum(1, keepdim=True))).to(DTYPE))


@each_power
def test_cross_entropy(power):
    rows, end, labels = 2**power // 4001 + 9, randn(2, 4001, dtype=DTYPE), randint(4001, 2)
    x, target = ending_with(end, [rows, 4001]), ending_with(labels, [rows])
    options = CrossEntropyOptions()
    results, saved = kernels.cross_entropy("native", x, target, None, DTYPE, False, *options)
    dx = kernels.cross_entropy_backward(
        "native", torch.ones(rows), None, saved, x, target, None, *options
    )
    wide = end.float().requires_grad_()
    losses = torch.nn.functional.cross_entropy(wide, labels, reduction="none")
    losses.sum().backward()
    assert_near(results[0, -2:], losses.detach())
    assert_near(dx[-2:], wide.grad.to(DTYPE))
