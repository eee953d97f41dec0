"""Log-probabilities and entropy in plain PyTorch. Classes lie along the last dimension."""

import torch
from torch import Tensor, where

from ..pointwise.formulas import tanh

#: Log-probabilities stop here, so that those of two -inf logits have a difference.
LOWEST_LOG_PROB = -1e30


def compute_log_softmax(
    logits: Tensor,
    counted: Tensor | None,
    dtype: torch.dtype,
    scale: float | Tensor,
    softcap: float,
) -> Tensor:
    """Accurate for a class whose probability is nearly 1, in value and in gradient.

    A tensor for `scale` is `[..., 1]`.
    """
    x = (logits if counted is None else where(counted[..., None], logits, 0)).to(dtype)
    if softcap:
        x = tanh(x * (scale / softcap))
    factor = softcap or scale
    row_max, leader = x.max(-1, keepdim=True)
    is_leader = torch.arange(x.shape[-1], device=x.device) == leader
    # The gradients of a row sum to zero. Measuring from a dominant class gives it minus the sum of
    # the others, where its own two terms would cancel.
    dominates = ((x - row_max).detach() * factor).exp().sum(-1, keepdim=True) < 2
    gap = where(is_leader & dominates, 0, x - where(dominates, row_max, row_max.detach())) * factor
    return gap - where(is_leader, gap.expm1(), gap.exp()).sum(-1, keepdim=True).log1p()


def compute_log_probs(
    logits: Tensor,
    index: Tensor,
    dtype: torch.dtype,
    ignore_index: int,
    scale: float | Tensor,
    softcap: float,
    with_entropy: bool,
) -> list[Tensor]:
    """The log-probabilities of `index`, which is `[..., k]`, and perhaps each token's entropy."""
    valid = index != ignore_index
    counted = valid.any(-1)
    log_p = compute_log_softmax(logits, counted, dtype, scale, softcap)
    results = [where(valid, log_p.gather(-1, where(valid, index, 0)), 0)]
    if with_entropy:
        results.append(where(counted, -(log_p.exp() * log_p.clamp(min=LOWEST_LOG_PROB)).sum(-1), 0))
    return results
