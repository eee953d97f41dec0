"""Divergences in plain PyTorch. Classes lie along the last dimension."""

import torch
from torch import Tensor, where

from ..log_probs.reference import LOWEST_LOG_PROB, compute_log_softmax


def _compute_kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    p = log_p.exp()
    return (p * where(p == 0, 0, log_p - log_q)).sum(-1)


def _compute_mixture_divergence(log_student: Tensor, log_teacher: Tensor, beta: float) -> Tensor:
    """Measured from the side with more probability, as `Mixture` in csrc/math/heads.h is."""
    log_student, log_teacher = (
        log_student.clamp(min=LOWEST_LOG_PROB),
        log_teacher.clamp(min=LOWEST_LOG_PROB),
    )
    student_leads = log_student > log_teacher
    log_lead = where(student_leads, log_student, log_teacher)
    gap = where(student_leads, log_teacher, log_student) - log_lead
    student_share, teacher_share = (gap.new_full((), s) for s in (1 - beta, max(beta, 1e-30)))
    lead_share = where(student_leads, student_share, teacher_share)
    trail_share = where(student_leads, teacher_share, student_share)
    trail = trail_share * gap.exp()
    # Autograd forms the slope of `expm1` by adding 1 back, which is accurate only near zero.
    shortfall = where(gap > -1, -gap.expm1(), 1 - gap.exp())
    log_ratio = (trail_share * shortfall / (lead_share + trail)).log1p()
    return (log_lead.exp() * (lead_share * log_ratio + trail * (log_ratio + gap))).sum(-1)


def compute_divergence(
    student: Tensor,
    teacher: Tensor,
    mask: Tensor | None,
    dtype: torch.dtype,
    beta: float,
    scale: float,
    softcap: float,
    teacher_scale: float,
    teacher_softcap: float,
) -> Tensor:
    """Each token's divergence, or zero where `mask` is false."""
    log_student = compute_log_softmax(student, mask, dtype, scale, softcap)
    log_teacher = compute_log_softmax(teacher.detach(), mask, dtype, teacher_scale, teacher_softcap)
    if beta == 0:
        losses = _compute_kl_divergence(log_teacher, log_student)
    elif beta == 1:
        losses = _compute_kl_divergence(log_student, log_teacher)
    else:
        losses = _compute_mixture_divergence(log_student, log_teacher, beta)
    # Rounding can leave a divergence below zero. Its gradient is right all the same.
    losses = losses - losses.detach().clamp(max=0)
    return losses if mask is None else where(mask, losses, 0)
