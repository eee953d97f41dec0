"""Tensor arithmetic that the families share."""

from collections.abc import Sequence

import torch
from torch import Tensor, where


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, which takes a microsecond even when it does nothing."""
    return x if x.dtype == dtype else x.to(dtype)


def apply_slopes(gradient: Tensor, slopes: Tensor) -> Tensor:
    """`gradient * slopes`, but zero where the slope is, whatever `gradient` holds."""
    return (where((slopes == 0) & ~gradient.isfinite(), 0, gradient) * slopes).to(gradient.dtype)


def add_terms(terms: Sequence[Tensor]) -> Tensor:
    """Their sum, without the pass that `sum`'s initial zero would add."""
    return sum(terms[1:], terms[0])


def align_channels(weight: Tensor, dim_count: int) -> Tensor:
    """A vector, shaped to broadcast along dimension 1 of a tensor with `dim_count` dimensions."""
    return weight.reshape(-1, *[1] * (dim_count - 2)) if dim_count > 1 else weight.reshape(())


def reduce_losses(losses: Tensor, denominator: Tensor | None, reduction: str) -> Tensor:
    """Applies `reduction` to the rows' losses. Only a mean has a `denominator`."""
    if reduction == "none":
        return losses
    return losses.sum() if denominator is None else losses.sum() / denominator
