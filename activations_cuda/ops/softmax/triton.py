"""The softmaxes.

A row that fits a tile is read once. A longer one goes through the same body twice: first to record
each part's sums, and then with their totals. That takes two launches, unless the tiling is `swept`.
"""

import torch
import triton.language as tl
from torch import Tensor

from ...dispatch.triton import tiling
from ...dispatch.triton.arithmetic import INF, device, exp, multiply_or_zero, reciprocal
from ...dispatch.triton.launch import allocate_partials, create_index_operand, is_double, launch
from ...dispatch.triton.summary import (
    compute_gaps,
    log_sum,
    merge_summaries,
    merge_swept,
    summarize_rows,
    summary_size,
)
from ...dispatch.triton.tiles import (
    Operand,
    Tile,
    get_lane,
    load,
    load_partials,
    load_row,
    load_total,
    row_offsets,
    row_sum,
    store,
    store_partial,
    store_row,
)
from ..pointwise.triton_formulas import sigmoid
from .reference import SoftmaxOptions


@device
def _softmax(
    tile: Tile,
    x: Operand,
    y: Operand,
    mask: Operand,
    query: Operand,
    sink: Operand,
    absorbed: Operand,
    summaries: tl.tensor,
    totals: tl.tensor,
    diagonal: tl.tensor,
    scale: tl.tensor,
    LOG: tl.constexpr,
    ZERO_EMPTY: tl.constexpr,
) -> None:
    logits = load(x, tile) * scale
    if mask is not None:
        given = load(mask, tile)
        logits = logits + given if given.dtype.is_floating() else tl.where(given, logits, -INF)
    if query is not None:
        last = get_lane(row_offsets(query, tile) + diagonal, tile)
        logits = tl.where(tile.lane <= last, logits, -INF)

    if summaries is not None and not tile.revisited:
        store_partial(summaries, tile, summarize_rows(tile, logits, None, False))
    else:
        if tile.revisited:
            row_max, rest = merge_swept(summaries, tile)
        elif totals is None:
            # The same values as `summarize_rows` sees, so that each exponential is computed once.
            logits = tl.where(tile.live, logits, -INF)
            row_max, rest = summarize_rows(tile, logits, None, False)
        else:
            row_max, rest = load_total(totals, tile, 0), load_total(totals, tile, 1)
        gap = compute_gaps(logits, row_max)
        result = -gap - log_sum(rest) if LOG else exp(-gap) * reciprocal(rest + 1)
        if sink is not None:
            lead = tl.where(rest == -1, -INF, (row_max - load_row(sink, tile)) + log_sum(rest))
            result *= sigmoid(lead, lead, lead, lead)[0]
            store_row(absorbed, tile, sigmoid(-lead, lead, lead, lead)[0])
        if ZERO_EMPTY:
            result = tl.where(rest == -1, 0.0, result)
        store(y, tile, result)


@device
def _softmax_backward(
    tile: Tile,
    y: Operand,
    dy: Operand,
    dx: Operand,
    row_totals: Operand,
    sums: tl.tensor,
    totals: tl.tensor,
    scale: tl.tensor,
    LOG: tl.constexpr,
) -> None:
    result, upstream = load(y, tile), load(dy, tile)
    if tile.revisited:
        total = tl.sum(load_partials(sums, tile, 0, 1, 0.0), 1, keep_dims=True)
    elif totals is None:
        total = row_sum(upstream if LOG else multiply_or_zero(upstream, result), tile)
    else:
        total = load_total(totals, tile, 0)
    if sums is not None and not tile.revisited:
        store_partial(sums, tile, (total,))
    elif LOG:
        store(dx, tile, tl.fma(exp(result), -total, upstream) * scale)
    else:
        store(dx, tile, multiply_or_zero(upstream - total, result) * scale)
        if row_totals is not None:
            store_row(row_totals, tile, total)


def softmax(
    y: Tensor,
    x: Tensor,
    mask: Tensor | None,
    _: torch.dtype,
    options: SoftmaxOptions,
    sinks: tuple[Tensor | None, ...] = (None, None),
) -> None:
    dim, log, scale, diagonal, zero_empty = options
    double = is_double(y)
    plain = mask is None and sinks[0] is None and diagonal is None
    aligned = x.stride(dim) == 1 and x.shape[dim] % 8 == 0 and x.is_contiguous()
    tiles = tiling.tile_rows(
        x, dim, double, tiling.MAX_ROW_WIDTH if plain and aligned and not double else tiling.LARGE
    )
    if not double:
        tiles = tiling.tile_whole_rows(
            tiles, x.itemsize + (0 if mask is None else mask.itemsize), not plain
        )
    query = None
    if diagonal is not None:
        query = create_index_operand(x.shape[dim - 1], *[1] * (x.dim() - dim))

    def run(summaries: Tensor | None, totals: Tensor | None) -> None:
        launch(
            _softmax,
            tiles,
            (x, y, mask, query, *sinks),
            double=double,
            buffers=(summaries, totals),
            integers=(diagonal or 0,),
            numbers=(scale,),
            choices=(log, zero_empty),
        )

    if tiles.parts == 1:
        return run(None, None)
    summaries = allocate_partials(x, tiles, summary_size(False, False), double)
    run(summaries, None)
    if not tiles.swept:
        run(None, merge_summaries(summaries))


def softmax_with_sink(
    results: tuple[Tensor, Tensor],
    x: Tensor,
    mask: Tensor | None,
    sink: Tensor,
    dtype: torch.dtype,
    options: SoftmaxOptions,
) -> None:
    sinks = sink.unsqueeze(options.dim), results[1].unsqueeze(options.dim)
    softmax(results[0], x, mask, dtype, options, sinks)


def softmax_backward(
    dx: Tensor,
    dy: Tensor,
    y: Tensor,
    _: torch.dtype,
    dim: int,
    log: bool,
    scale: float,
    row_totals: Tensor | None = None,
) -> None:
    double = is_double(y)
    tiles = tiling.tile_rows(y, dim, double, tiling.LARGE)
    if not double:
        tiles = tiling.tile_whole_rows(tiles, 2 * y.itemsize)

    def run(sums: Tensor | None, totals: Tensor | None) -> None:
        launch(
            _softmax_backward,
            tiles,
            (y, dy, dx, row_totals),
            double=double,
            buffers=(sums, totals),
            numbers=(scale,),
            choices=(log,),
        )

    if tiles.parts == 1:
        return run(None, None)
    sums = allocate_partials(y, tiles, 1, double)
    run(sums, None)
    if not tiles.swept:
        run(None, sums.sum(0))


def softmax_backward_with_totals(
    results: tuple[Tensor, Tensor],
    dy: Tensor,
    y: Tensor,
    dtype: torch.dtype,
    dim: int,
    scale: float,
) -> None:
    softmax_backward(results[0], dy, y, dtype, dim, False, scale, results[1].unsqueeze(dim))
