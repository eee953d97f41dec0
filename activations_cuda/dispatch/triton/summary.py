"""A few numbers that sum up a stretch of a row of logits, and how stretches combine.

A row too long for one tile is summarised a part at a time, and the parts are merged in a tree by
the algorithm that summarised them. Nothing is a running sum, and the order never varies.

With `gap = row_max - x`, a summary is the first two or more of:

- `row_max`, the largest logit;
- `rest`, `sum(exp(-gap)) - 1`: the leader's 1 never enters the sum, so `log1p` can use it;
- `mass`, the sum of some weights, and `weighted`, `sum(weights * gap)`;
- `spread`, `sum(exp(-gap) * gap)`.
"""

import triton.language as tl
from torch import Tensor

from . import tiling
from .arithmetic import INF, device, exp, log1p, multiply_or_zero
from .launch import allocate_partials, is_double, launch
from .tiles import Operand, Tile, load, load_partials, store_partial


@device
def compute_gaps(x: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """`row_max - x`, which is infinite, not NaN, when both are -inf."""
    return tl.where(row_max == -INF, 0.0, row_max) - x


@device
def log_sum(rest: tl.tensor) -> tl.tensor:
    return tl.where((rest >= 0) & (rest <= 1), log1p(rest), tl.log(rest + 1))


@device
def _sum_rows(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)


@device
def _max_and_rest(
    row_max: tl.tensor, gap: tl.tensor, beside_leader: tl.tensor, total: tl.tensor
) -> tl.tuple:
    """Each term adds its `total`, or if it ties for the lead, 1 and what lies `beside_leader`."""
    leads = gap == 0
    ties = _sum_rows(leads.to(gap.dtype))
    return (row_max, _sum_rows(tl.where(leads, beside_leader, total)) + (ties - 1))


@device
def merge_swept(summaries: tl.tensor, tile: Tile) -> tl.tuple:
    """For a revisited tile, its row's maximum and rest."""
    maxima, rests = (
        load_partials(summaries, tile, 0, 2, -INF),
        load_partials(summaries, tile, 1, 2, 0.0),
    )
    row_max = tl.max(maxima, 1, keep_dims=True)
    gap = compute_gaps(maxima, row_max)
    return _max_and_rest(row_max, gap, rests, (rests + 1) * exp(-gap))


@device
def summarize_rows(
    tile: Tile,
    x: tl.tensor,
    mass: tl.tensor,
    SPREAD: tl.constexpr,
    rest: tl.tensor = None,
    weighted: tl.tensor = None,
    spread: tl.tensor = None,
) -> tl.tuple:
    """The summary of each row of a tile of logits or, given `rest` and the like, of summaries."""
    x = tl.where(tile.live, x, -INF)
    row_max = tl.max(x, 1, keep_dims=True)
    gap = compute_gaps(x, row_max)
    power = exp(-gap)
    if rest is None:
        total, beside_leader = power, 0.0
    else:
        total, beside_leader = tl.where(tile.live, (rest + 1) * power, 0.0), rest
    summary = _max_and_rest(row_max, gap, beside_leader, total)
    if mass is not None:
        mass = tl.where(tile.live, mass, 0.0)
        terms = multiply_or_zero(gap, mass)
        if weighted is not None:
            terms += tl.where(tile.live, weighted, 0.0)
        summary += (_sum_rows(mass), _sum_rows(terms))
    if SPREAD:
        terms = multiply_or_zero(gap, total)
        if spread is not None:
            terms += multiply_or_zero(spread, power)
        summary += (_sum_rows(terms),)
    return summary


@device
def _merge_kernel(
    tile: Tile,
    parts: Operand,
    merged: tl.tensor,
    step: tl.tensor,
    MASS: tl.constexpr,
    SPREAD: tl.constexpr,
) -> None:
    """`parts` holds the maxima. Each further number of a summary lies `step` beyond the last."""
    summary = summarize_rows(
        tile,
        load(parts, tile),
        load(parts, tile, step * 2) if MASS else None,
        SPREAD,
        load(parts, tile, step),
        load(parts, tile, step * 3) if MASS else None,
        load(parts, tile, step * (4 if MASS else 2)) if SPREAD else None,
    )
    store_partial(merged, tile, summary)


def summary_size(mass: bool, spread: bool) -> int:
    return 2 + 2 * mass + spread


def merge_summaries(summaries: Tensor, mass: bool = False, spread: bool = False) -> Tensor:
    """One summary a row, from a buffer of partial ones."""
    double = is_double(summaries)
    while len(summaries) > 1:
        row_maxes = summaries[:, 0]
        tiles = tiling.tile_partials(row_maxes)
        merged = allocate_partials(row_maxes, tiles, summary_size(mass, spread), double)
        launch(
            _merge_kernel,
            tiles,
            (row_maxes,),
            double=double,
            buffers=(merged,),
            integers=(summaries.stride(1),),
            choices=(mass, spread),
        )
        summaries = merged
    return summaries
