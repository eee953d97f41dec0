"""Shapes on and beside each boundary between the row kernels' regimes."""

import math

import torch

from .tensors import randint, tensor

_EDGES = (8, 16, 32, 48, 64, 128, 160, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
WIDTHS = (1, 2, 3, 10, *(edge + step for edge in _EDGES for step in (-1, 0, 1)), 50257)

#: `[rows, classes]`. Narrow rows share a vector or a warp, so there are enough to leave a tail.
LAST = [(37 if width < 70 else 5 if width < 2000 else 3, width) for width in WIDTHS]
#: `[batch, classes, positions]`.
INNER = [
    (2 if classes < 300 else 1, classes, positions)
    for classes in (2, 21, 300, 5000)
    for positions in (3, 49, 64, 100)
]
#: A few very wide rows, many wide rows, and more rows than a grid's second dimension holds.
LARGE = [(1, 2**20), (3, 2**18 + 5), (70, 2**15 + 7), (70_001, 3)]
#: One of each regime, for tests that multiply it by options.
REGIMES = [(19, 5), (7, 27), (5, 301), (6, 176), (3, 1024), (3, 2051), (3, 33_001), (2, 21, 35)]


def logits(shape, dtype, dim=1):
    """Rows that take turns: plain, rising, one confident class, widely spread, far from zero."""
    x = torch.randn(shape, dtype=torch.float64).movedim(dim, -1).contiguous()
    rows = x.view(-1, shape[dim])
    rows[1::5] += torch.linspace(-40, 0, shape[dim])
    rows[2::5, shape[dim] // 3] += 25
    rows[3::5] *= 30
    rows[4::5] -= 1000
    return tensor(x.movedim(-1, dim).contiguous(), dtype)


def labels(x):
    """Class indices for `x`. Every other row's is its leading class, where `p - 1` cancels."""
    target = randint(x.shape[1], x.shape[0], *x.shape[2:])
    target.view(-1)[::2] = x.argmax(1).view(-1)[::2]
    return target


def trimmed(shape, emulated):
    """`shape`, with fewer rows if it is too big to emulate."""
    if not emulated or math.prod(shape) < 50_000:
        return shape
    if len(shape) == 3:
        return (1, min(shape[1], 1100), shape[2])
    return (min(shape[0], 2), shape[1])
