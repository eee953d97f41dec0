"""The softmaxes in plain PyTorch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, where

from ...dispatch.modes import needs_stock
from ...dispatch.recompute import iterate_row_blocks
from ...options import compute_dtype, widen
from ..arithmetic import add_terms, apply_slopes


class SoftmaxOptions(NamedTuple):
    """Which softmax."""

    dim: int
    log: bool = False
    scale: float = 1.0
    #: Query `i` sees the keys up to `i + diagonal`. None sees them all.
    diagonal: int | None = None
    #: Whether a row of nothing but -inf gives zeros, not NaN.
    zero_empty: bool = False


def compute_log_softmax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Log-probabilities and logsumexp. The leader's 1 stays out of the sum, for `log1p`."""
    row_max, leader = x.detach().max(dim, keepdim=True)
    shifted = x - row_max
    is_leader = index_classes(x, dim) == leader
    rest = where(is_leader, torch.expm1(shifted), torch.exp(shifted)).sum(dim, keepdim=True)
    log_sum = torch.log1p(rest)
    return shifted - log_sum, (row_max + log_sum).squeeze(dim)


def index_classes(x: Tensor, dim: int) -> Tensor:
    """Each element's index along `dim`."""
    return align_vector(torch.arange(x.shape[dim], device=x.device), x, dim)


def align_vector(vector: Tensor, x: Tensor, dim: int) -> Tensor:
    return vector.reshape(-1, *[1] * (x.dim() - 1 - dim))


def apply_mask(x: Tensor, mask: Tensor | None, options: SoftmaxOptions) -> Tensor:
    if options.scale != 1:
        x = x * options.scale
    if mask is not None:
        x = where(mask, x, -math.inf) if mask.dtype == torch.bool else x + mask.to(x.dtype)
    if options.diagonal is not None:
        x = where(
            index_classes(x, options.dim) <= index_classes(x, options.dim - 1) + options.diagonal,
            x,
            -math.inf,
        )
    return x


def compute_softmax(
    x: Tensor, mask: Tensor | None, dtype: torch.dtype, options: SoftmaxOptions
) -> Tensor:
    stock = needs_stock(x) or x.shape[options.dim] == 0
    x = x.to(dtype if stock else compute_dtype(dtype))
    x = apply_mask(x, mask, options)
    if options.zero_empty:
        empty = (x == -math.inf).all(options.dim, keepdim=True)
        x = where(empty, 0, x)
    if stock:
        return _stock_softmax(x, empty if options.zero_empty else None, options)
    if options.log:
        y = compute_log_softmax(x, options.dim)[0]
    else:
        powers = torch.exp(x - x.detach().amax(options.dim, keepdim=True))
        y = powers / powers.sum(options.dim, keepdim=True)
    return (where(empty, 0, y) if options.zero_empty else y).to(dtype).contiguous()


def compute_softmax_gradient(dy: Tensor, y: Tensor, dim: int, log: bool) -> Tensor:
    """The gradient of the logits from the result `y`, unrounded."""
    dy, y = widen(dy), widen(y)
    if log:
        return dy - y.exp() * dy.sum(dim, keepdim=True)
    return apply_slopes(dy - apply_slopes(dy, y).sum(dim, keepdim=True), y)


def _stock_softmax(x: Tensor, empty: Tensor | None, options: SoftmaxOptions) -> Tensor:
    y = F.log_softmax(x, options.dim) if options.log else F.softmax(x, options.dim)
    return y if empty is None else where(empty, 0, y)


def compute_sink_softmax(
    x: Tensor, mask: Tensor | None, sink: Tensor, dtype: torch.dtype, options: SoftmaxOptions
) -> tuple[Tensor, Tensor]:
    """The probabilities of the keys, and that of the sink."""
    joined = torch.cat([apply_mask(x.to(sink.dtype), mask, options), sink[..., None]], -1)
    y = compute_softmax(joined, None, sink.dtype, SoftmaxOptions(options.dim, zero_empty=True))
    absorbed = y[..., -1].clone()
    return y[..., :-1].to(dtype, copy=True, memory_format=torch.contiguous_format), absorbed


# The reference backend's kernels, which hold the temporaries of one block of rows at a time.


def _iterate_masked_blocks(
    x: Tensor, mask: Tensor | None, options: SoftmaxOptions
) -> Iterator[tuple[tuple[slice, ...], Tensor | None, SoftmaxOptions]]:
    """Each block of whole rows, with its mask and options."""
    for block in iterate_row_blocks(x, options.dim):
        diagonal = options.diagonal
        if diagonal is not None and len(block) == x.dim() - 1:  # It starts at a later query.
            diagonal += block[-1].start
        block_mask = None if mask is None else mask.expand_as(x)[block]
        yield block, block_mask, options._replace(diagonal=diagonal)


def compute_softmax_in_blocks(
    x: Tensor, mask: Tensor | None, dtype: torch.dtype, options: SoftmaxOptions
) -> Tensor:
    if not any(iterate_row_blocks(x, options.dim)):
        return compute_softmax(x, mask, dtype, options)
    y = x.new_empty(x.shape, dtype=dtype)
    for block, block_mask, shifted in _iterate_masked_blocks(x, mask, options):
        y[block] = compute_softmax(x[block], block_mask, dtype, shifted)
    return y


def compute_sink_softmax_in_blocks(
    x: Tensor, mask: Tensor | None, sink: Tensor, dtype: torch.dtype, options: SoftmaxOptions
) -> tuple[Tensor, Tensor]:
    if not any(iterate_row_blocks(x, options.dim)):
        return compute_sink_softmax(x, mask, sink, dtype, options)
    y, absorbed = x.new_empty(x.shape, dtype=dtype), sink.new_empty(sink.shape)
    for block, block_mask, shifted in _iterate_masked_blocks(x, mask, options):
        arguments = x[block], block_mask, sink[block], dtype, shifted
        y[block], absorbed[block] = compute_sink_softmax(*arguments)
    return y, absorbed


def compute_gradient_in_blocks(
    dy: Tensor, y: Tensor, dtype: torch.dtype, dim: int, log: bool, scale: float
) -> Tensor:
    if not any(iterate_row_blocks(y, dim)):
        return compute_softmax_gradient(dy, y, dim, log).mul_(scale).to(dtype).contiguous()
    dx = y.new_empty(y.shape, dtype=dtype)
    for block in iterate_row_blocks(y, dim):
        dx[block] = compute_softmax_gradient(dy[block], y[block], dim, log).mul_(scale)
    return dx


def compute_gradient_with_totals(
    dy: Tensor, y: Tensor, dtype: torch.dtype, dim: int, scale: float
) -> tuple[Tensor, Tensor]:
    pieces = zip(dy.chunk(8, dim), y.chunk(8, dim), strict=True)
    totals = add_terms([apply_slopes(widen(g), p).sum(dim) for g, p in pieces])
    return compute_gradient_in_blocks(dy, y, dtype, dim, False, scale), totals
