"""Cross-entropy in plain PyTorch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, where

from ...dispatch.modes import needs_stock
from ...options import TokenStats, compute_dtype
from ..pointwise.formulas import tanh
from ..softmax.reference import align_vector, compute_log_softmax, index_classes


class CrossEntropyOptions(NamedTuple):
    """Which cross-entropy. Logits become `softcap * tanh(scale * logits / softcap)`."""

    ignore_index: int = -100
    label_smoothing: float = 0.0
    scale: float = 1.0
    #: Zero means no cap.
    softcap: float = 0.0
    z_loss: float = 0.0


def _compute_scores(logits: Tensor, dtype: torch.dtype, options: CrossEntropyOptions) -> Tensor:
    x = logits.to(compute_dtype(torch.promote_types(logits.dtype, dtype)))
    if options.scale != 1:
        x = x * options.scale
    return options.softcap * tanh(x / options.softcap) if options.softcap else x


def apply_weight(weight: Tensor, nll: Tensor) -> Tensor:
    """`weight * nll`, but zero where `weight` is, even if `nll` is infinite."""
    return weight * where((weight == 0) & nll.isinf(), 0, nll)


def _gather_target(x: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """Each row's element for its class, or zero if ignored. A bad label raises PyTorch's error."""
    # As a matrix, since the derivatives of the many-dimensional `nll_loss` reject some layouts.
    rows = x.movedim(1, -1).flatten(0, -2)
    losses = F.nll_loss(rows, target.flatten(), reduction="none", ignore_index=ignore_index)
    return -losses.reshape(target.shape)


def _compute_nll(x: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """`-log p` of each row's target, with `p - 1` accurate in the gradient."""
    chosen = _gather_target(x, target, ignore_index).unsqueeze(1)
    row_max = x.detach().amax(1, keepdim=True)
    leads = chosen >= row_max
    pivot = where(leads, chosen, row_max)
    is_target = index_classes(x, 1) == target.unsqueeze(1)
    others = where(is_target, 0, torch.exp(x - pivot)).sum(1, keepdim=True)
    gap = where(leads, 0, row_max - chosen)
    return where(leads, torch.log1p(others), torch.log(others + torch.exp(-gap)) + gap).squeeze(1)


def compute_mean_shares(
    target: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype
) -> Tensor:
    """Each row's share of a mean's denominator: its class's weight, or zero if it is ignored."""
    if target.is_floating_point():
        return target.new_ones(target.shape[:1] + target.shape[2:], dtype=dtype)
    counted = target != ignore_index
    if weight is None or weight.shape[0] == 0:
        return counted.to(dtype)
    # Clamped, so that a bad label is reported by the loss.
    return where(counted, weight.to(dtype)[target.clamp(0, weight.shape[0] - 1)], 0)


def compute_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    dtype: torch.dtype,
    options: CrossEntropyOptions,
) -> Tensor:
    """Each row's loss, with classes along dimension 1. A floating `target` holds probabilities."""
    smoothing, soft = options.label_smoothing, target.is_floating_point()
    if soft:
        counted = logits.new_ones(logits.shape[:1] + logits.shape[2:], dtype=torch.bool)
    else:
        counted = target != options.ignore_index
        logits = where(counted.unsqueeze(1), logits, 0)
    x = _compute_scores(logits, dtype, options)
    classes = x.shape[1]
    shares = compute_mean_shares(target, weight, options.ignore_index, x.dtype)
    class_weight = x.new_ones(classes) if weight is None else weight.to(x.dtype)

    # ONNX's operator has neither smoothing nor probabilities, and its exporter does not say so.
    if (needs_stock(logits) and not soft and not smoothing) or classes == 0:
        losses = F.cross_entropy(
            x,
            target.to(x.dtype) if soft else target,
            None if weight is None else class_weight,
            ignore_index=options.ignore_index,
            reduction="none",
            label_smoothing=smoothing,
        )
        if options.z_loss:
            losses = losses + options.z_loss * x.logsumexp(1).square()
    else:
        losses = _compute_row_losses(x, target, shares, align_vector(class_weight, x, 1), options)
    return where(counted, losses, 0).to(dtype)


def _compute_row_losses(
    x: Tensor, target: Tensor, shares: Tensor, class_weight: Tensor, options: CrossEntropyOptions
) -> Tensor:
    smoothing, soft = options.label_smoothing, target.is_floating_point()
    losses = torch.zeros_like(shares)
    if not soft:
        losses = apply_weight(
            (1 - smoothing) * shares, _compute_nll(x, target, options.ignore_index)
        )
    if soft or smoothing or options.z_loss:
        log_p, logsumexp = compute_log_softmax(x, 1)
    if soft or smoothing:
        mass = smoothing / x.shape[1] + ((1 - smoothing) * target.to(x.dtype) if soft else 0)
        losses = losses + apply_weight(class_weight * mass, -log_p).sum(1)
    if options.z_loss:
        losses = losses + options.z_loss * logsumexp * logsumexp
    return losses


def compute_token_stats(logits: Tensor, options: CrossEntropyOptions) -> TokenStats:
    logits = logits.detach()
    log_p, logsumexp = compute_log_softmax(_compute_scores(logits, logits.dtype, options), 1)
    return TokenStats(logsumexp, apply_weight(log_p.exp(), -log_p).sum(1), logits.argmax(1))
