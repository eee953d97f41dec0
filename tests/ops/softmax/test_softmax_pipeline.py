"""On a CPU, one loop works on several rows of a softmax at once. No row may affect another."""

import math

import pytest
import torch
from harness.row_shapes import logits
from harness.tensors import assert_same, each, randn, run

import activations_cuda.functional as AF

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("native_backend")]
each_type = each("dtype", [torch.float32, torch.bfloat16, torch.float16])


@each_type
@each("width", [256, 301])
@each("name", ["softmax", "log_softmax"])
def test_a_row_gives_the_bits_that_it_gives_alone(name, width, dtype):
    x, upstream = logits((9, width), dtype), randn(9, width, dtype=dtype)
    x[2], x[4, -1], upstream[6, 0] = -math.inf, math.nan, math.inf

    def of(rows):
        return run(lambda x: getattr(AF, name)(x, 1), x[rows], upstream=upstream[rows])

    alone = [of(slice(row, row + 1)) for row in range(9)]
    for count in (2, 3, 9):
        assert_same(
            of(slice(count)), [torch.cat(parts[:count]) for parts in zip(*alone, strict=True)]
        )


@each_type
@each("rows", [[0], [3], [6], [2, 3], [0, 2, 5, 6]])
def test_zero_probability_zeroes_an_infinite_gradient_in_any_row(rows, dtype):
    x, finite = randn(7, 301, dtype=dtype), randn(7, 301, dtype=dtype)
    x[:, [5, 290]] = -math.inf
    infinite = finite.clone()
    infinite[rows, 5], infinite[rows, 290] = math.inf, -math.inf
    assert_same(*(run(lambda x: AF.softmax(x, 1), x, upstream=dy) for dy in (infinite, finite)))


def test_zero_probability_with_overflowing_difference_is_not_nan():
    x, upstream = torch.full((3, 64), -math.inf), torch.full((3, 64), -3e38)
    x[:, 0], upstream[:, 0] = 0, 3e38
    assert_same(run(lambda x: AF.softmax(x, 1), x, upstream=upstream)[1], torch.zeros_like(x))
