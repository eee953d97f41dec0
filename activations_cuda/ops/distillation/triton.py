"""Divergences in Triton."""

from typing import Any

import triton.language as tl
from torch import Tensor

from ...dispatch.triton import tiling
from ...dispatch.triton.arithmetic import device, exp, expm1, multiply_or_zero, reciprocal
from ...dispatch.triton.launch import allocate_partials, is_double, launch
from ...dispatch.triton.summary import log_sum
from ...dispatch.triton.tiles import (
    Operand,
    Tile,
    load_row,
    load_total,
    row_sum,
    store,
    store_partial,
    store_row,
)
from ..log_probs.triton import (
    _log_probs,
    _normalize,
    _per_row,
    _rows,
    _scaling,
)
from .operation import DivergenceOptions


@device
def _compute_mixture(
    log_student: tl.tensor,
    log_teacher: tl.tensor,
    student_share: tl.tensor,
    teacher_share: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`p log(p / m)` for the student and for the teacher, and the student's `p`."""
    leads, distance = log_student > log_teacher, tl.abs(log_student - log_teacher)
    ratio = exp(-distance)
    lead_share = tl.where(leads, student_share, teacher_share)
    trail_share = tl.where(leads, teacher_share, student_share)
    mixed = tl.fma(trail_share, ratio, lead_share)
    log_lead = log_sum(-trail_share * expm1(-distance, ratio) * reciprocal(mixed))
    lead = exp(tl.where(leads, log_student, log_teacher))
    trail = lead * ratio
    lead_term, trail_term = lead * log_lead, trail * (log_lead - distance)
    student, teacher = (
        tl.where(leads, lead_term, trail_term),
        tl.where(leads, trail_term, lead_term),
    )
    return student, teacher, tl.where(leads, lead, trail)


@device
def _divergence_kernel(
    tile: Tile,
    student: Operand,
    teacher: Operand,
    student_saved: Operand,
    teacher_saved: Operand,
    dstudent: Operand,
    dloss: Operand,
    sums: tl.tensor,
    step: tl.tensor,
    student_share: tl.tensor,
    teacher_share: tl.tensor,
    scale: tl.tensor,
    factor: tl.tensor,
    inner: tl.tensor,
    teacher_factor: tl.tensor,
    teacher_inner: tl.tensor,
    CAPPED: tl.constexpr,
    TEACHER_CAPPED: tl.constexpr,
    FORWARD_KL: tl.constexpr,
    REVERSE_KL: tl.constexpr,
) -> None:
    """A pass over both sides' log-probabilities: for the mixture's sums, or for the gradient."""
    log_s, slope = _log_probs(tile, student, student_saved, step, factor, inner, CAPPED)
    log_t, _ = _log_probs(
        tile, teacher, teacher_saved, step, teacher_factor, teacher_inner, TEACHER_CAPPED
    )
    if dstudent is None:
        own, other, _p = _compute_mixture(log_s, log_t, student_share, teacher_share)
        own, other = row_sum(own, tile), row_sum(other, tile)
        store_partial(sums, tile, (tl.fma(other, teacher_share, own * student_share), own))
    else:
        gap, baseline = log_s - log_t, load_row(student_saved, tile, step * 4)
        if FORWARD_KL:
            shortfall = -exp(tl.where(gap > 0, log_s, log_t)) * expm1(
                -tl.abs(gap), exp(-tl.abs(gap))
            )
            gradient = tl.where(gap < 0, -shortfall, shortfall)
        elif REVERSE_KL:
            gradient = exp(log_s) * (gap - baseline)
        else:
            own, other, p = _compute_mixture(log_s, log_t, student_share, teacher_share)
            gradient = tl.fma(p, -baseline, own) * student_share
        store(dstudent, tile, multiply_or_zero(gradient * slope, load_row(dloss, tile) * scale))


@device
def _store_totals(tile: Tile, results: Operand, totals: tl.tensor, step: tl.tensor) -> None:
    store_row(results, tile, load_total(totals, tile, 0))
    store_row(results, tile, load_total(totals, tile, 1), step)


def kl_divergence(
    outputs: tuple[Tensor, Tensor], student: Tensor, teacher: Tensor, options: DivergenceOptions
) -> None:
    (losses, saved), order = outputs, -1 if options.beta == 0 else 1
    sides = [(student, *options[1:3]), (teacher, *options[3:])][::order]
    _normalize(sides, [saved[0], saved[2]][::order], [losses, saved[4]], saved.stride(0))


def _launch_divergence(
    tiles: tiling.Tiling,
    saved: Tensor,
    sides: tuple[Tensor, Tensor],
    options: DivergenceOptions,
    gradients: tuple[Tensor | None, Tensor | None] = (None, None),
    sums: Tensor | None = None,
) -> None:
    if len(saved) != 5:
        raise RuntimeError(f"saved must hold 5 numbers a row, got {len(saved)}")
    beta, scale, softcap, teacher_scale, teacher_softcap = options
    shares = 1 - beta, max(beta, 1e-30)  # A smaller one could overflow a quotient.
    launch(
        _divergence_kernel,
        tiles,
        (*sides, _per_row(saved[0]), _per_row(saved[2]), *gradients),
        double=is_double(saved),
        buffers=(sums,),
        integers=(saved.stride(0),),
        numbers=(
            *shares,
            scale,
            *_scaling(scale, softcap),
            *_scaling(teacher_scale, teacher_softcap),
        ),
        choices=(softcap != 0, teacher_softcap != 0, beta == 0, beta == 1),
    )


def mixture_divergence(
    results: Tensor, saved: Tensor, student: Tensor, teacher: Tensor, options: DivergenceOptions
) -> None:
    tiles, double = _rows(student, tiling.MEDIUM), is_double(student)
    sums = allocate_partials(student, tiles, 2, double)
    _launch_divergence(tiles, saved, (student, teacher), options, sums=sums)
    launch(
        _store_totals,
        tiles.row_starts(),
        (_per_row(results[0]),),
        double=double,
        buffers=(sums.sum(0),),
        integers=(results.stride(0),),
    )


def divergence_backward(
    dstudent: Tensor,
    dloss: Tensor,
    saved: Tensor,
    student: Tensor,
    teacher: Tensor,
    options: DivergenceOptions,
) -> None:
    gradients = dstudent, _per_row(dloss)
    _launch_divergence(_rows(student, tiling.SMALL), saved, (student, teacher), options, gradients)


def divergence_backward_(
    _: None, dloss: Tensor, saved: Tensor, student: Tensor, *rest: Any
) -> None:
    divergence_backward(student, dloss, saved, student, *rest)
