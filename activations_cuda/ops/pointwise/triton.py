"""Activations and their one-bit masks, in Triton."""

import torch
import triton.language as tl
from torch import Tensor

from ...dispatch.triton import tiling
from ...dispatch.triton.arithmetic import INF, constant, device, multiply_or_zero
from ...dispatch.triton.launch import is_double, launch
from ...dispatch.triton.tiles import Operand, Tile, load, store
from ..arithmetic import align_channels
from .catalog import Formula
from .triton_formulas import FORMULAS, MARKED_SLOPES
from .triton_higher import double_backward as double_backward
from .triton_higher import higher_backward as higher_backward


@device
def _mask_bytes(mask: tl.tensor, tile: Tile) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the tile's share of a mask, and which of them exist."""
    BYTES: tl.constexpr = tile.live.shape[1] // 8
    index = tile.part * BYTES + tl.arange(0, BYTES)
    return mask + index, index * 8 < tile.column_count


@device
def _activate(
    tile: Tile,
    y: Operand,
    x: Operand,
    mask: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    marked: tl.tensor,
    FORMULA: tl.constexpr,
) -> None:
    value, slope = FORMULA(load(x, tile), a, b, c)
    store(y, tile, value)
    if mask is not None:
        pointers, live = _mask_bytes(mask, tile)
        bits = tl.reshape(tile.live & (slope == marked), (live.shape[0], 8)).to(tl.int32)
        tl.store(pointers, tl.sum(bits << tl.arange(0, 8)[None, :], 1), live)


@device
def _activate_backward(
    tile: Tile,
    dx: Operand,
    dy: Operand,
    x: Operand,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    FORMULA: tl.constexpr,
) -> None:
    upstream = load(dy, tile)
    _, slope = FORMULA(load(x, tile), a, b, c)
    store(dx, tile, multiply_or_zero(upstream, slope))


@device
def _mask_backward(
    tile: Tile,
    dx: Operand,
    dy: Operand,
    mask: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    marked: tl.tensor,
    FORMULA: tl.constexpr,
) -> None:
    upstream = load(dy, tile)
    pointers, live = _mask_bytes(mask, tile)
    bits = tl.load(pointers, live).to(tl.int32)[:, None] & (1 << tl.arange(0, 8)[None, :])
    _, unmarked = FORMULA(constant(-INF, a), a, b, c)
    slope = tl.where(tl.reshape(bits, upstream.shape) != 0, marked, unmarked)
    store(dx, tile, multiply_or_zero(upstream, slope))


def _marked_slope(mask: Tensor, like: Tensor, formula: str) -> float:
    """The slope that a set bit stands for, once the mask is known to suit `like`."""
    size = (like.numel() + 7) // 8
    if mask.dtype != torch.uint8 or mask.shape != (size,) or not mask.is_contiguous():
        raise RuntimeError(
            f"mask must be {size} contiguous uint8, got {list(mask.shape)} of {mask.dtype}"
        )
    if formula not in MARKED_SLOPES:
        raise ValueError(f"a mask needs a formula with two slopes, got {formula!r}")
    return MARKED_SLOPES[formula]


def activate(y: Tensor, x: Tensor, formula: Formula, mask: Tensor | None = None) -> None:
    name, a, b, c = formula
    launch(
        _activate,
        tiling.tile_pointwise(y),
        (y, x),
        double=is_double(x),
        buffers=(mask,),
        numbers=(a, b, c, 0.0 if mask is None else _marked_slope(mask, y, name)),
        choices=(FORMULAS[name],),
    )


def activate_(_: None, x: Tensor, formula: Formula) -> None:
    activate(x, x, formula)


def activate_masked(results: tuple[Tensor, Tensor], x: Tensor, formula: Formula) -> None:
    activate(results[0], x, formula, results[1])


def activate_masked_(mask: Tensor, x: Tensor, formula: Formula) -> None:
    activate(x, x, formula, mask)


def activate_backward(dx: Tensor, dy: Tensor, x: Tensor, formula: Formula) -> None:
    launch(
        _activate_backward,
        tiling.tile_pointwise(dx),
        (dx, dy, x),
        double=is_double(x),
        numbers=formula[1:],
        choices=(FORMULAS[formula.name],),
    )


def mask_backward(dx: Tensor, dy: Tensor, mask: Tensor, _: list[int], formula: Formula) -> None:
    launch(
        _mask_backward,
        tiling.tile_pointwise(dx),
        (dx, dy),
        double=is_double(dy),
        buffers=(mask,),
        numbers=(*formula[1:], _marked_slope(mask, dx, formula.name)),
        choices=(FORMULAS[formula.name],),
    )


@device
def _affine_activate(
    tile: Tile,
    y: Operand,
    x: Operand,
    scale: Operand,
    shift: Operand,
    residual: Operand,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    FORMULA: tl.constexpr,
) -> None:
    z = tl.fma(load(x, tile), load(scale, tile), load(shift, tile))
    if residual is not None:
        z += load(residual, tile)
    value, _ = FORMULA(z, a, b, c)
    store(y, tile, value)


def affine_activate_(
    results: None,
    y: Tensor,
    x: Tensor,
    coefficients: Tensor,
    residual: Tensor | None,
    formula: Formula,
) -> None:
    scale, shift = (align_channels(row, x.dim()) for row in coefficients)
    launch(
        _affine_activate,
        tiling.tile_pointwise(y),
        (y, x, scale, shift, residual),
        double=is_double(x),
        numbers=formula[1:],
        choices=(FORMULAS[formula.name],),
    )
