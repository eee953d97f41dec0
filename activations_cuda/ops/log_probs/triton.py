"""Log-sum-exp and entropy of scaled and capped logits, in Triton."""

from typing import Any

import triton.language as tl
from torch import Tensor

from ...dispatch.triton import tiling
from ...dispatch.triton.arithmetic import INF, device, exp, multiply_or_zero, reciprocal
from ...dispatch.triton.launch import allocate_partials, is_double, launch
from ...dispatch.triton.summary import compute_gaps, log_sum, summarize_rows
from ...dispatch.triton.tiles import (
    Operand,
    Tile,
    load,
    load_row,
    load_total,
    row_sum,
    store,
    store_partial,
    store_row,
)
from ..pointwise.triton_formulas import tanh

#: Log-probabilities stop here, so that those of two -inf logits have a difference.
_LOWEST = tl.constexpr(-1e30)


@device
def _capped(logits: tl.tensor, inner: tl.tensor, CAPPED: tl.constexpr) -> tuple[tl.tensor, Any]:
    """Scores before their factor, and the slope of the cap."""
    if CAPPED:
        return tanh(logits * inner, inner, inner, inner)
    else:
        return logits, 1.0


@device
def _centred(tile: Tile, x: tl.tensor, factor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The maximum of each row of a tile, and scores that are measured from it."""
    row_max = tl.max(tl.where(tile.live, x, -INF), 1, keep_dims=True)
    return row_max, -compute_gaps(x, row_max) * factor


@device
def _summarise(
    tile: Tile,
    p: Operand,
    q: Operand,
    summaries: tl.tensor,
    step: tl.tensor,
    p_factor: tl.tensor,
    p_inner: tl.tensor,
    q_factor: tl.tensor,
    q_inner: tl.tensor,
    P_CAPPED: tl.constexpr,
    Q_CAPPED: tl.constexpr,
    MERGING: tl.constexpr,
) -> None:
    """Of `p`: the maximum, the rest, and the sum of `exp(score) * (q's score - score)`, with 0 for
    the score of an absent `q`. Then the maximum and the rest of `q`.

    When `MERGING`, the operands are earlier summaries' maxima, with further numbers `step` apart.
    """
    p_max, p_score = _centred(tile, _capped(load(p, tile), p_inner, P_CAPPED)[0], p_factor)
    p_rest: tl.tensor = load(p, tile, step) if MERGING else None
    summary: tl.tuple = (p_max, summarize_rows(tile, p_score, None, False, p_rest)[1])
    terms = -p_score
    if q is not None:
        q_max, q_score = _centred(tile, _capped(load(q, tile), q_inner, Q_CAPPED)[0], q_factor)
        terms += q_score
    if MERGING:
        terms = multiply_or_zero(terms, p_rest + 1) + load(p, tile, step * 2)
    summary += (row_sum(multiply_or_zero(terms, exp(p_score)), tile),)
    if q is not None:
        q_rest = load(q, tile, step) if MERGING else None
        summary += (q_max, summarize_rows(tile, q_score, None, False, q_rest)[1])
    store_partial(summaries, tile, summary)


@device
def _finish(
    tile: Tile,
    p: Operand,
    q: Operand,
    result: Operand,
    copy: Operand,
    totals: tl.tensor,
    step: tl.tensor,
) -> None:
    """Saves each side's maximum and log-sum. The result is the entropy, or `KL(p || q)`."""
    rest = load_total(totals, tile, 1)
    p_log_sum, mean = log_sum(rest), load_total(totals, tile, 2) * reciprocal(rest + 1)
    store_row(p, tile, load_total(totals, tile, 0))
    store_row(p, tile, p_log_sum, step)
    if q is None:
        store_row(result, tile, p_log_sum + mean)
    else:
        q_log_sum = log_sum(load_total(totals, tile, 4))
        store_row(q, tile, load_total(totals, tile, 3))
        store_row(q, tile, q_log_sum, step)
        divergence = (q_log_sum - p_log_sum) - mean
        divergence = tl.where(divergence < 0, 0.0, divergence)
        store_row(result, tile, divergence)
        store_row(copy, tile, divergence)


@device
def _log_probs(
    tile: Tile,
    logits: Operand,
    saved: Operand,
    step: tl.tensor,
    factor: tl.tensor,
    inner: tl.tensor,
    CAPPED: tl.constexpr,
) -> tuple[tl.tensor, Any]:
    """Log-probabilities and the cap's slope. `saved` is the maximum, `step` before the log-sum."""
    x, slope = _capped(load(logits, tile), inner, CAPPED)
    log_p = tl.fma(x - load_row(saved, tile), factor, -load_row(saved, tile, step))
    return tl.where(log_p < _LOWEST, _LOWEST, log_p), slope


@device
def _entropy_backward(
    tile: Tile,
    logits: Operand,
    dlogits: Operand,
    saved: Operand,
    upstream: Operand,
    step: tl.tensor,
    upstream_step: tl.tensor,
    scale: tl.tensor,
    factor: tl.tensor,
    inner: tl.tensor,
    CAPPED: tl.constexpr,
) -> None:
    log_p, slope = _log_probs(tile, logits, saved, step, factor, inner, CAPPED)
    dlogsumexp, dentropy = load_row(upstream, tile), load_row(upstream, tile, upstream_step)
    pull = dlogsumexp - dentropy * (log_p + load_row(saved, tile, step * 2))
    gradient = multiply_or_zero(pull, exp(log_p)) * (slope * scale)
    store(dlogits, tile, tl.where((dlogsumexp == 0) & (dentropy == 0), 0.0, gradient))


def _scaling(scale: float, softcap: float) -> tuple[float, float]:
    """The factors after and before the cap's tanh."""
    return softcap or scale, scale / (softcap or 1)


def _rows(logits: Tensor, capacity: int) -> tiling.Tiling:
    if logits.dim() == 0 or logits.shape[-1] == 0:
        raise RuntimeError(f"logits must have at least one class, got {list(logits.shape)}")
    return tiling.tile_rows(logits, -1, is_double(logits), capacity)


def _per_row(numbers: Tensor) -> Tensor:
    return numbers.unsqueeze(-1)


def _normalize(
    sides: list[tuple[Tensor, float, float]], saved: list[Tensor], results: list[Tensor], step: int
) -> None:
    """Summarises one or two sides, each logits with a scale and a cap, and finishes each row."""
    (p, *p_scaling), (q, *q_scaling) = sides[0], sides[1] if len(sides) > 1 else (None, 1.0, 0.0)
    double, size = is_double(p), 3 if q is None else 5
    numbers = (*_scaling(*p_scaling), *_scaling(*q_scaling))
    rows = tiles = _rows(p, tiling.MEDIUM)
    summaries, choices = None, (p_scaling[1] != 0, q_scaling[1] != 0, False)
    while summaries is None or len(summaries) > 1:
        if summaries is not None:
            p, q = summaries[:, 0], None if q is None else summaries[:, 3]
            tiles, choices = tiling.tile_partials(p), (False, False, True)
        summaries = allocate_partials(p, tiles, size, double)
        launch(
            _summarise,
            tiles,
            (p, q),
            double=double,
            buffers=(summaries,),
            integers=(rows.row_count,),
            numbers=numbers,
            choices=choices,
        )
    absent = [None] * (2 - len(sides))
    operands = [*map(_per_row, saved), *absent, *map(_per_row, results), *absent]
    launch(
        _finish, rows.row_starts(), operands, double=double, buffers=(summaries,), integers=(step,)
    )


def entropy(saved: Tensor, logits: Tensor, scale: float, softcap: float) -> None:
    _normalize([(logits, scale, softcap)], [saved[0]], [saved[2]], saved.stride(0))


def entropy_backward(
    dlogits: Tensor, upstream: Tensor, saved: Tensor, logits: Tensor, scale: float, softcap: float
) -> None:
    if len(upstream) != 2 or len(saved) != 3:
        raise RuntimeError("upstream must hold 2 numbers a row, and saved 3")
    launch(
        _entropy_backward,
        _rows(logits, tiling.SMALL),
        (logits, dlogits, _per_row(saved[0]), _per_row(upstream[0])),
        double=is_double(logits),
        integers=(saved.stride(0), upstream.stride(0)),
        numbers=(scale, *_scaling(scale, softcap)),
        choices=(softcap != 0,),
    )


def entropy_backward_(_: None, upstream: Tensor, saved: Tensor, logits: Tensor, *rest: Any) -> None:
    entropy_backward(logits, upstream, saved, logits, *rest)
