"""Ways to lay a tensor out in memory. Gaps hold poison, which shows if a kernel reads it."""

import math

import torch


def _poisoned(x, shape):
    return x.new_full(shape, math.nan if x.is_floating_point() else 2**40 if x.itemsize > 1 else 1)


def _reordered(x, order):
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def contiguous(x):
    return x.clone(memory_format=torch.contiguous_format)


def transposed(x):
    return _reordered(x, list(reversed(range(x.dim()))))


def channels_last(x):
    return _reordered(x, sorted(range(x.dim()), key=lambda dim: dim == 1))


def off_boundary(x):
    return _poisoned(x, (x.numel() + 1,))[1:].view(x.shape).copy_(x)


def every_other(x):
    return _poisoned(x, (*x.shape, 2))[..., 1].copy_(x)


def second_chunk(x):
    return torch.cat([_poisoned(x, x.shape), x], -1)[..., x.shape[-1] :] if x.dim() else x


def cropped(x):
    padded = _poisoned(x, [size + 3 for size in x.shape])
    return padded[tuple(slice(1, -2) for _ in x.shape)].copy_(x)


def expanded_first(x):
    return x[:1].clone().expand_as(x) if x.dim() else x


def expanded_last(x):
    return x[..., :1].clone().expand_as(x) if x.dim() else x


DENSE = [transposed, channels_last, off_boundary]
#: These keep the values, and may be written to.
WRITABLE = [*DENSE, every_other, second_chunk, cropped]
LAYOUTS = [*WRITABLE, expanded_first, expanded_last]
