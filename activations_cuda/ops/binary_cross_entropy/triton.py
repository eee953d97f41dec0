"""Binary cross-entropy of logits."""

import triton.language as tl
from torch import Tensor

from ...dispatch.triton import tiling
from ...dispatch.triton.arithmetic import at_least, device, exp, log1p, multiply_or_zero, reciprocal
from ...dispatch.triton.launch import is_double, launch, summed_into
from ...dispatch.triton.tiles import Operand, Tile, load, row_sum, store, store_partial


@device
def _binary_loss(
    tile: Tile,
    logits: Operand,
    target: Operand,
    pos_weight: Operand,
    losses: Operand,
    sums: tl.tensor,
) -> None:
    """Each loss or, given `sums`, their sum over each row of the tile."""
    x, y = load(logits, tile), load(target, tile)
    excess = log1p(exp(-tl.abs(x)))
    positive = y if pos_weight is None else load(pos_weight, tile) * y
    loss = multiply_or_zero(at_least(-x, 0.0) + excess, positive) + multiply_or_zero(
        at_least(x, 0.0) + excess, 1 - y
    )
    if sums is None:
        store(losses, tile, loss)
    else:
        store_partial(sums, tile, (row_sum(loss, tile),))


@device
def _binary_loss_backward(
    tile: Tile,
    dx: Operand,
    logits: Operand,
    target: Operand,
    factors: Operand,
    pos_weight: Operand,
    shared_factor: Operand,
    scale: tl.tensor,
) -> None:
    x, y = load(logits, tile), load(target, tile)
    tail, factor = exp(-tl.abs(x)), load(shared_factor, tile) * scale
    upper, positive = reciprocal(tail + 1), y if pos_weight is None else load(pos_weight, tile) * y
    yes, no = tl.where(x > 0, upper, tail * upper), tl.where(x > 0, tail * upper, upper)
    if factors is not None:
        factor *= load(factors, tile)
    store(dx, tile, tl.fma(1 - y, yes, -positive * no) * factor)


def _split_coefficients(coefficients: Tensor, x: Tensor, dim: int) -> list[Tensor]:
    shape = (-1, *[1] * (x.dim() - 1 - dim)) if x.dim() else ()
    return [row.reshape(shape) for row in coefficients]


def binary_loss(losses: Tensor, x: Tensor, target: Tensor, coefficients: Tensor, dim: int) -> None:
    operands = x, target, _split_coefficients(coefficients, x, dim)[0], losses
    launch(
        _binary_loss, tiling.tile_pointwise(losses), operands, double=is_double(x), buffers=(None,)
    )


def binary_loss_sum(
    totals: Tensor, x: Tensor, target: Tensor, coefficients: Tensor | None, dim: int
) -> None:
    pos_weight = None if coefficients is None else _split_coefficients(coefficients, x, dim)[0]
    double = is_double(x)
    tiles = tiling.tile_channels(x, None if totals.numel() == 1 else dim, double)
    with summed_into(totals.view(1, -1), tiles, double) as sums:
        launch(_binary_loss, tiles, (x, target, pos_weight, None), double=double, buffers=(sums,))


def _backward_kernel(dx: Tensor, *operands: Tensor | None, scale: float = 1.0) -> None:
    tiles, double = tiling.tile_pointwise(dx), is_double(dx)
    launch(_binary_loss_backward, tiles, (dx, *operands), double=double, numbers=(scale,))


def binary_loss_backward(
    dx: Tensor, factors: Tensor | None, x: Tensor, target: Tensor, coefficients: Tensor, dim: int
) -> None:
    _backward_kernel(dx, x, target, factors, *_split_coefficients(coefficients, x, dim))


def binary_loss_sum_backward(
    dx: Tensor, dloss: Tensor, x: Tensor, target: Tensor, mean: bool
) -> None:
    _backward_kernel(dx, x, target, None, None, dloss, scale=1 / max(x.numel(), 1) if mean else 1.0)
