"""The CUDA kernels' paths that the shared shapes reach only in part."""

import math

import pytest
import torch
from harness import checks, row_shapes
from harness.activations import BY_NAME
from harness.tensors import assert_same, each, randn, run, tensor

import activations_cuda.functional as AF
from activations_cuda.ops.bias_activation.reference import compute_keep_mask

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("native_backend")]
each_size = each("dtype", [torch.float32, torch.bfloat16])


@each_size
@each("shape", [(128, 10), (259, 3), (131, 15), (130, 1)])
def test_narrow_rows_are_staged_in_shared_memory(shape, dtype):
    x = row_shapes.logits(shape, dtype)
    target = row_shapes.labels(x)
    target[1::3] = -100
    checks.check_softmax(x, 1, log=False)
    checks.check_cross_entropy(x, target, reduction="none")
    assert_same(AF.softmax(x, 1, dtype=torch.float32), AF.softmax(x.float(), 1))


@each("width, dtype", [(32_776, torch.float32), (73_729, torch.bfloat16)])
def test_the_widest_rows_take_a_block_of_twice_the_threads(width, dtype):
    """Eight rows are enough to fill the four multiprocessors of the host build."""
    checks.check_softmax(row_shapes.logits((8, width), dtype), 1, log=False)


@each("width", [5, 600, 30_000])
def test_cross_entropy_of_rows_with_ties_and_infinities(width):
    x, target = randn(6, width), tensor([0] * 6)
    x[0], x[1, ::2], x[2, 1:], x[3] = 3.0, 9.0, -math.inf, torch.finfo(x.dtype).min
    checks.check_cross_entropy(x, target, reduction="none")
    x[0], x[1, -1], x[2, -1] = -math.inf, math.inf, math.nan
    assert AF.cross_entropy(x, target, reduction="none")[:3].isnan().all()


@each_size
@each("class_count", [2000, 4098, 10_000])
def test_label_smoothing_with_full_and_partial_tiles_in_one_block(class_count, dtype):
    x = row_shapes.logits((3, class_count), dtype)
    checks.check_cross_entropy(x, row_shapes.labels(x), label_smoothing=0.1, reduction="none")


@each("softcap", [0.5, 30.0, 1e4])
def test_a_soft_cap_is_accurate_on_both_sides_of_its_polynomial(softcap):
    inner = torch.cat([torch.linspace(-1.5, 1.5, 2001), torch.linspace(-60, 60, 241)])
    x = tensor(torch.stack([inner * softcap, inner * softcap - 1], 1))
    checks.check_cross_entropy(x, row_shapes.labels(x), softcap=softcap, reduction="none")


@each_size
@each("shape", [(1, 4099), (2, 4104), (70, 264), (3000, 8)])
def test_channel_sums_with_and_without_partial_sums(shape, dtype):
    x, bias = randn(*shape, dtype=dtype), randn(shape[-1], dtype=dtype)
    checks.check_bias_activation(BY_NAME["gelu"], x, bias)


@each("before", range(1, 9))
def test_dropouts_counter_carries_past_16_bits_inside_a_pack(before, monkeypatch):
    x, seed = randn(64, dtype=torch.bfloat16), tensor(5 * 2**16 - before)
    monkeypatch.setattr(torch, "randint", lambda *_, **__: seed)
    y, dx = run(lambda x: AF.bias_activation(x, activation="sigmoid", dropout=0.5), x)
    assert_same([y != 0, dx != 0], [compute_keep_mask(x.shape, seed, 0.5)] * 2)
