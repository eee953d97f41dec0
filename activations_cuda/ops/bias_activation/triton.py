"""Bias, activation and dropout in Triton."""

import torch
import triton.language as tl
from torch import Tensor

from ...dispatch.triton import tiling
from ...dispatch.triton.arithmetic import device, multiply_or_zero
from ...dispatch.triton.launch import create_index_operand, is_double, launch, summed_into
from ...dispatch.triton.tiles import (
    Operand,
    Tile,
    load,
    load_row,
    offsets,
    row_sum,
    store,
    store_partial,
)
from ..pointwise.catalog import Formula
from ..pointwise.triton_formulas import FORMULAS


@device
def _apply_dropout(
    values: tl.tensor,
    tile: Tile,
    index: Operand,
    seed: Operand,
    threshold: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    """Draws the mask of `reference.dropout_keeps`."""
    if seed is not None:
        counter = tl.load(seed[0]) + offsets(index, tile)
        bits = counter.to(tl.uint32)
        bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
        bits = (bits ^ (bits >> 15) ^ (counter >> 32).to(tl.uint32)) * 0x735A2D97
        bits = (bits ^ (bits >> 15)) * 0x7FEB352D
        values = tl.where(bits.to(tl.int64) >= threshold, values * scale, 0.0)
    return values


@device
def _bias_activate(
    tile: Tile,
    y: Operand,
    x: Operand,
    bias: Operand,
    index: Operand,
    seed: Operand,
    threshold: tl.tensor,
    scale: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    FORMULA: tl.constexpr,
) -> None:
    value, _ = FORMULA(load(x, tile) + load(bias, tile), a, b, c)
    store(y, tile, _apply_dropout(value, tile, index, seed, threshold, scale))


@device
def _bias_activate_backward(
    tile: Tile,
    dx: Operand,
    dy: Operand,
    x: Operand,
    bias: Operand,
    index: Operand,
    seed: Operand,
    dbias: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    FORMULA: tl.constexpr,
) -> None:
    """With `dbias`, each row of the tile is one element of the bias."""
    upstream = load(dy, tile)
    shift = load(bias, tile) if dbias is None else load_row(bias, tile)
    _, slope = FORMULA(load(x, tile) + shift, a, b, c)
    gradient = _apply_dropout(
        multiply_or_zero(upstream, slope), tile, index, seed, threshold, scale
    )
    store(dx, tile, gradient)
    if dbias is not None:
        store_partial(dbias, tile, (row_sum(gradient, tile),))


def _get_dropout_arguments(
    x: Tensor, seed: Tensor | None, dropout: float
) -> tuple[tuple[Tensor | None, Tensor | None], int, float]:
    """The operands, the threshold and the scale that `_apply_dropout` takes."""
    if seed is None:
        return (None, None), 0, 1.0
    if seed.dtype != torch.int64 or seed.numel() != 1:
        raise RuntimeError(f"seed must be one int64, got {list(seed.shape)} of {seed.dtype}")
    scale = 1 / (1 - dropout) if dropout < 1 else 0.0
    return (create_index_operand(*x.shape), seed.reshape(())), int(dropout * 2**32), scale


def bias_activate(
    y: Tensor, x: Tensor, bias: Tensor, seed: Tensor | None, formula: Formula, dropout: float
) -> None:
    random, threshold, scale = _get_dropout_arguments(x, seed, dropout)
    launch(
        _bias_activate,
        tiling.tile_pointwise(y),
        (y, x, _along_last(bias, x), *random),
        double=is_double(x),
        integers=(threshold,),
        numbers=(scale, *formula[1:]),
        choices=(FORMULAS[formula.name],),
    )


def bias_activate_backward(
    grads: list[Tensor],
    dy: Tensor,
    x: Tensor,
    bias: Tensor,
    seed: Tensor | None,
    formula: Formula,
    dropout: float,
    bias_needs_grad: bool,
) -> None:
    dx, double = grads[0], is_double(x)
    random, threshold, scale = _get_dropout_arguments(x, seed, dropout)

    def run(tiles: tiling.Tiling, sums: Tensor | None) -> None:
        launch(
            _bias_activate_backward,
            tiles,
            (dx, dy, x, _along_last(bias, x), *random),
            double=double,
            buffers=(sums,),
            integers=(threshold,),
            numbers=(scale, *formula[1:]),
            choices=(FORMULAS[formula.name],),
        )

    if not bias_needs_grad:
        return run(tiling.tile_pointwise(dx), None)
    tiles = tiling.tile_channels(dx, x.dim() - 1, double)
    with summed_into(grads[1][None], tiles, double) as sums:
        run(tiles, sums)


def _along_last(bias: Tensor, x: Tensor) -> Tensor:
    shape = x.shape[-1:] or (1,)
    if bias.shape != shape:
        raise RuntimeError(f"bias must have shape {list(shape)}, got {list(bias.shape)}")
    return bias if x.dim() else bias[0]
