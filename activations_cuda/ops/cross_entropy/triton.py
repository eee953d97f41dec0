"""Cross-entropy: summarise the logits, then turn each row's summary into its loss."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ...dispatch.triton import tiling
from ...dispatch.triton.arithmetic import constant, device, exp, multiply_or_zero, reciprocal
from ...dispatch.triton.launch import allocate_partials, is_double, launch
from ...dispatch.triton.summary import (
    compute_gaps,
    log_sum,
    merge_summaries,
    summarize_rows,
    summary_size,
)
from ...dispatch.triton.tiles import (
    Operand,
    Tile,
    gather,
    get_lane,
    load,
    load_row,
    load_total,
    row_sum,
    store,
    store_partial,
    store_row,
)
from ..arithmetic import align_channels
from ..pointwise.triton_formulas import tanh
from .operation import allocate_per_row
from .reference import CrossEntropyOptions


@device
def _compute_scores(
    logits: tl.tensor, scale: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Logits after scale and cap, and their slopes. `scale` is that of `_scaling`."""
    if CAPPED:
        value, slope = tanh(logits * scale, scale, scale, scale)
        return value * softcap, slope * (scale * softcap)
    else:
        return logits * scale, scale


@device
def _compute_mass(
    tile: Tile, probabilities: Operand, weight: Operand, kept: tl.tensor, floor: tl.tensor
) -> tl.tensor:
    """Each class's weight times its smoothed probability, the one-hot part aside."""
    mass = floor
    if probabilities is not None:
        mass = tl.fma(load(probabilities, tile), kept, floor)
    if weight is not None:
        mass = mass * load(weight, tile)
    return mass


@device
def _summarise_logits(
    tile: Tile,
    logits: Operand,
    probabilities: Operand,
    weight: Operand,
    summaries: tl.tensor,
    kept: tl.tensor,
    floor: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    CAPPED: tl.constexpr,
    MASS: tl.constexpr,
    DETAILED: tl.constexpr,
) -> None:
    x, _ = _compute_scores(load(logits, tile), scale, softcap, CAPPED)
    summary = summarize_rows(
        tile, x, _compute_mass(tile, probabilities, weight, kept, floor) if MASS else None, DETAILED
    )
    store_partial(summaries, tile, summary)


@device
def _compute_losses(
    tile: Tile,
    logits: Operand,
    labels: Operand,
    weight: Operand,
    results: Operand,
    saved: Operand,
    totals: tl.tensor,
    ignore_index: tl.tensor,
    results_step: tl.tensor,
    saved_step: tl.tensor,
    kept: tl.tensor,
    z_loss: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    CAPPED: tl.constexpr,
    MASS: tl.constexpr,
    DETAILED: tl.constexpr,
) -> None:
    row_max, rest = load_total(totals, tile, 0), load_total(totals, tile, 1)
    log_total, inverse = log_sum(rest), reciprocal(rest + 1)
    logsumexp = row_max + log_total
    loss = multiply_or_zero(logsumexp * logsumexp, z_loss)
    # What the loss gains when `logsumexp` gains 1, the one-hot part aside.
    dlogsumexp = multiply_or_zero(logsumexp * 2, z_loss)
    if MASS:
        mass = load_total(totals, tile, 2)
        loss += tl.fma(mass, log_total, load_total(totals, tile, 3))
        dlogsumexp += mass

    share, on_target = constant(1.0, rest), constant(0.0, rest)
    if labels is not None:
        label = load_row(labels, tile)
        counted = (label != ignore_index) & (tile.row < tile.row_count)
        valid = (label >= 0) & (label < tile.column_count)
        tl.device_assert(valid | ~counted, "target is out of bounds")
        if weight is not None:
            share = gather(weight, tile, label, counted & valid)
        x, _ = _compute_scores(gather(logits, tile, label, counted & valid), scale, softcap, CAPPED)
        gap, one_hot = compute_gaps(x, row_max), share * kept
        power = exp(-gap)
        loss += multiply_or_zero(gap + log_total, one_hot)
        # `p - 1` is minus the share of the other classes, which does not cancel.
        on_target = (dlogsumexp * power - one_hot * (rest + (1 - power))) * inverse
        dlogsumexp += one_hot
        loss, share = tl.where(counted, loss, 0.0), tl.where(counted, share, 0.0)

    store_row(results, tile, loss)
    store_row(results, tile, share, results_step)
    if DETAILED:
        entropy = tl.fma(load_total(totals, tile, 4 if MASS else 2), inverse, log_total)
        store_row(results, tile, log_total, results_step * 2)
        store_row(results, tile, entropy, results_step * 3)
    store_row(saved, tile, row_max)
    store_row(saved, tile, dlogsumexp * inverse, saved_step)
    store_row(saved, tile, on_target, saved_step * 2)


@device
def _cross_entropy_backward(
    tile: Tile,
    logits: Operand,
    dlogits: Operand,
    labels: Operand,
    probabilities: Operand,
    weight: Operand,
    dloss: Operand,
    saved: Operand,
    row_scale: tl.tensor,
    ignore_index: tl.tensor,
    saved_step: tl.tensor,
    kept: tl.tensor,
    floor: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    CAPPED: tl.constexpr,
    MASS: tl.constexpr,
) -> None:
    x, slope = _compute_scores(load(logits, tile), scale, softcap, CAPPED)
    gradient = exp(x - load_row(saved, tile)) * load_row(saved, tile, saved_step)
    if labels is not None:
        label = load_row(labels, tile)
        on_target = load_row(saved, tile, saved_step * 2)
        gradient = tl.where(tile.lane == get_lane(label, tile), on_target, gradient)
    if MASS:
        gradient -= _compute_mass(tile, probabilities, weight, kept, floor)
    upstream = load_row(dloss, tile)
    if row_scale is not None:
        upstream *= tl.load(row_scale)
    gradient *= multiply_or_zero(upstream, slope)
    if labels is not None:
        gradient = tl.where(label == ignore_index, 0.0, gradient)
    store(dlogits, tile, gradient)


@device
def _total_kernel(
    tile: Tile,
    terms: Operand,
    loss: Operand,
    row_scale: Operand,
    sums: tl.tensor,
    step: tl.tensor,
    MEAN: tl.constexpr,
) -> None:
    """Sums one row of losses, and the shares that lie `step` beyond them."""
    total, denominator = row_sum(load(terms, tile), tile), row_sum(load(terms, tile, step), tile)
    if sums is not None:
        store_partial(sums, tile, (total, denominator))
    else:
        store_row(loss, tile, total / denominator if MEAN else total)
        store_row(row_scale, tile, 1 / denominator if MEAN else constant(1.0, total))


def _split_targets(
    logits: Tensor, target: Tensor, weight: Tensor | None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The labels or the probabilities, and the class weights, as operands."""
    weight = None if weight is None else align_channels(weight, logits.dim())
    if target.is_floating_point():
        return None, target, weight
    if target.dtype != torch.int64:
        raise RuntimeError(f"target must be int64 or floating-point, got {target.dtype}")
    return target.unsqueeze(1), None, weight


def _get_smoothing_shares(label_smoothing: float, logits: Tensor) -> tuple[float, float]:
    """What is kept of a target's probability, and what every class gains."""
    if logits.shape[1] == 0:
        raise RuntimeError(f"logits must have at least one class, got {list(logits.shape)}")
    return 1 - label_smoothing, label_smoothing / logits.shape[1]


def _get_scaling(scale: float, softcap: float) -> tuple[float, float]:
    """The factors before and after the cap's tanh."""
    return scale / (softcap or 1), softcap


def _first_of_row(stack: Tensor) -> Tensor:
    """An operand for the first of the numbers that `stack` holds for each row."""
    return stack[0].unsqueeze(1)


def _check_labels(labels: Tensor, classes: int, ignore_index: int) -> None:
    bad = labels[((labels < 0) | (labels >= classes)) & (labels != ignore_index)]
    if len(bad):
        raise IndexError(f"target {int(bad[0])} is out of bounds for {classes} classes")


def cross_entropy(
    outputs: tuple[Tensor, Tensor],
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    _: torch.dtype,
    detailed: bool,
    options: CrossEntropyOptions,
) -> None:
    results, saved = outputs
    ignore_index, label_smoothing, scale, softcap, z_loss = options
    labels, probabilities, weight = _split_targets(logits, target, weight)
    kept, floor = _get_smoothing_shares(label_smoothing, logits)
    if labels is not None and labels.is_cpu:
        _check_labels(labels, logits.shape[1], ignore_index)
    double, mass = is_double(saved), labels is None or floor != 0
    choices = (softcap != 0, mass, detailed)

    tiles = tiling.tile_rows(logits, 1, double, tiling.MEDIUM)
    summaries = allocate_partials(logits, tiles, summary_size(mass, detailed), double)
    launch(
        _summarise_logits,
        tiles,
        (logits, probabilities, weight if mass else None),
        double=double,
        buffers=(summaries,),
        numbers=(kept, floor, *_get_scaling(scale, softcap)),
        choices=choices,
    )
    launch(
        _compute_losses,
        tiles.row_starts(),
        (logits, labels, weight, _first_of_row(results), _first_of_row(saved)),
        double=double,
        buffers=(merge_summaries(summaries, mass, detailed),),
        integers=(ignore_index, results.stride(0), saved.stride(0)),
        numbers=(kept, z_loss, *_get_scaling(scale, softcap)),
        choices=choices,
        asserts=True,
    )


def cross_entropy_reduced(
    outputs: tuple[Tensor, Tensor, Tensor],
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    dtype: torch.dtype,
    mean: bool,
    options: CrossEntropyOptions,
) -> None:
    loss, saved, row_scale = outputs
    results, double = allocate_per_row(logits, 2, dtype), is_double(saved)
    cross_entropy((results, saved), logits, target, weight, dtype, False, options)
    terms: Tensor | None = results.view(2, -1)
    while terms is not None:
        losses = terms[:1]
        tiles = tiling.tile_sum(losses)
        sums = allocate_partials(losses, tiles, 2, double) if tiles.parts > 1 else None
        launch(
            _total_kernel,
            tiles,
            (losses, loss, row_scale),
            double=double,
            buffers=(sums,),
            integers=(terms.stride(0),),
            choices=(mean,),
        )
        terms = None if sums is None else sums[:, :, 0].T


def cross_entropy_backward(
    dlogits: Tensor,
    dloss: Tensor,
    row_scale: Tensor | None,
    saved: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: CrossEntropyOptions,
) -> None:
    ignore_index, label_smoothing, scale, softcap, _ = options
    if len(saved) != 3:
        raise RuntimeError(f"saved must hold 3 numbers a row, got {len(saved)}")
    labels, probabilities, weight = _split_targets(logits, target, weight)
    kept, floor = _get_smoothing_shares(label_smoothing, logits)
    double, mass = is_double(saved), labels is None or floor != 0
    rows = dloss.unsqueeze(1) if dloss.dim() else dloss, _first_of_row(saved)
    launch(
        _cross_entropy_backward,
        tiling.tile_rows(logits, 1, double, tiling.SMALL),
        (logits, dlogits, labels, probabilities, weight if mass else None, *rows),
        double=double,
        buffers=(row_scale,),
        integers=(ignore_index, saved.stride(0)),
        numbers=(kept, floor, *_get_scaling(scale, softcap)),
        choices=(softcap != 0, mass),
    )


def cross_entropy_backward_(
    _: None, dloss: Tensor, saved: Tensor, logits: Tensor, *rest: Any
) -> None:
    cross_entropy_backward(logits, dloss, None, saved, logits, *rest)
