"""The kernels of activations, of their one-bit masks, and of their higher derivatives."""

import torch
from torch import Tensor

from ...dispatch import kernel
from .catalog import Formula
from .reference import (
    compute_affine_activation,
    compute_gradient_in_blocks,
    compute_value_in_blocks,
)


@kernel(reference=compute_value_in_blocks)
def activate(x: Tensor, formula: Formula) -> Tensor:
    """`f(x)`."""
    return torch.empty_like(x)


@kernel(overwrites=["x"], reference=lambda x, formula: x.copy_(compute_value_in_blocks(x, formula)))
def activate_(x: Tensor, formula: Formula) -> None:
    """`x = f(x)`."""


@kernel(reference=lambda dy, x, formula: compute_gradient_in_blocks(dy, x, 1, formula))
def activate_backward(dy: Tensor, x: Tensor, formula: Formula) -> Tensor:
    """`dy * f'(x)`."""
    return torch.empty_like(x)


def _allocate_mask(x: Tensor) -> Tensor:
    return x.new_empty((x.numel() + 7) // 8, dtype=torch.uint8)


@kernel()
def activate_masked(x: Tensor, formula: Formula) -> tuple[Tensor, Tensor]:
    """`f(x)` for a formula with two slopes, and a mask that says which applies to each element.

    Its bits are in the order in which the elements of `f(x)` lie in memory.
    """
    return torch.empty_like(x), _allocate_mask(x)


@kernel(overwrites=["x"])
def activate_masked_(x: Tensor, formula: Formula) -> Tensor:
    """`x = f(x)`, and the mask."""
    return _allocate_mask(x)


@kernel()
def mask_backward(dy: Tensor, mask: Tensor, strides: list[int], formula: Formula) -> Tensor:
    """`dy * f'(x)` from the mask of `x`. `strides` are dense, and ordered like those of `f(x)`."""
    return dy.new_empty_strided(dy.shape, strides)


@kernel(reference=compute_gradient_in_blocks)
def higher_backward(dy: Tensor, x: Tensor, order: int, formula: Formula) -> Tensor:
    """`dy` times the derivative of this order, 2 or 3, at `x`."""
    return torch.empty_like(x)


def _compute_double_backward(
    grad: Tensor, dy: Tensor, x: Tensor, order: int, formula: Formula
) -> tuple[Tensor, Tensor]:
    ddy = compute_gradient_in_blocks(grad, x, order, formula)
    return ddy, compute_gradient_in_blocks(grad * dy, x, order + 1, formula)


@kernel(reference=_compute_double_backward)
def double_backward(
    grad: Tensor, dy: Tensor, x: Tensor, order: int, formula: Formula
) -> tuple[Tensor, Tensor]:
    """The gradients of `dy` and `x`, given that of `dy` times the derivative of order 1 or 2."""
    return torch.empty_like(x), torch.empty_like(x)


@kernel(overwrites=["y"], reference=lambda y, *rest: y.copy_(compute_affine_activation(*rest)))
def affine_activate_(
    y: Tensor, x: Tensor, coefficients: Tensor, residual: Tensor | None, formula: Formula
) -> None:
    """`y = f(x * scale + shift + residual)`, with channels in dimension 1.

    `coefficients` is `[2, channels]`, in the dtype of `x` or its compute type: the scales, then
    the shifts. With a `residual`, the formula is ReLU or a leaky one.
    """
