"""Pointwise activations and their derivatives in plain PyTorch, on tensors of any dtype."""

import torch
from torch import Tensor, where

from ...dispatch.modes import differentiate_elementwise, is_known_within, is_mutable, needs_stock
from ...dispatch.recompute import map_elementwise
from ...options import FLOATS, compute_dtype, is_symbolic, widen
from ..arithmetic import align_channels, apply_slopes, cast
from .catalog import Activation, Formula
from .eager_formulas import GRADIENTS, VALUES, compute_stock_value
from .formulas import FORMULAS, _constant
from .higher_formulas import HIGHER, PIECEWISE_LINEAR


def _widen_for(x: Tensor, formula: Formula) -> Tensor:
    """`widen`, or to float64 if the formula's constants need it."""
    return x.double() if formula.is_extreme and not x.is_mps else widen(x)


def is_stock_exact(x: Tensor, activation: Activation) -> bool:
    """Whether PyTorch's one operator already meets our bounds, as for ReLU."""
    name, a, b, _ = activation.formula
    if x.dtype not in FLOATS or activation.entry.learned or not activation.has_kernel:
        return False
    fits = max(abs(a), abs(b)) <= torch.finfo(x.dtype).max
    has_operator = name == "hardtanh" or (name == "leaky_relu" and a > 0)
    # In a half type, these would round their constants first.
    has_operator |= name in ("threshold", "shrink") and x.dtype == compute_dtype(x.dtype)
    return name == "relu" or (has_operator and fits and not is_symbolic(a, b))


def compute_activation(x: Tensor, activation: Activation) -> Tensor:
    if needs_stock(x) or is_stock_exact(x, activation):
        return activation.entry.stock(x, *activation.arguments)
    formula = activation.formula
    wide = _widen_for(x, formula)
    y = FORMULAS[formula.name].value(wide, formula)
    if activation.surrogate is not None:
        # Zero in value, and the surrogate in every derivative.
        carrier = compute_activation(wide, activation.surrogate)
        y = y + where(carrier.isfinite(), carrier - carrier.detach(), 0)
    return y.to(x.dtype)


def compute_derivative(x: Tensor, formula: Formula, order: int = 1) -> Tensor:
    """A formula's derivative of this order, unrounded. Past the closed forms, autograd finds it."""
    x = _widen_for(x, formula)
    if order <= 1:
        return FORMULAS[formula.name][order](x, formula)
    if formula.name in PIECEWISE_LINEAR:
        return _constant(x, 0)
    if order <= 3 and formula.name in HIGHER:
        return HIGHER[formula.name](x, formula)[order - 2]
    return differentiate_elementwise(lambda x: compute_derivative(x, formula, order - 1), x)


def compute_affine_activation(
    x: Tensor, coefficients: Tensor, residual: Tensor | None, formula: Formula
) -> Tensor:
    scale, shift = (align_channels(row, x.dim()) for row in coefficients)
    z = torch.addcmul(shift, x, scale)
    z = z if residual is None else z + residual
    return FORMULAS[formula.name].value(z, formula).to(x.dtype)


# The reference backend's kernels, which hold the temporaries of one block at a time.


def compute_value_in_blocks(x: Tensor, formula: Formula) -> Tensor:
    if is_mutable(x) and not formula.is_extreme:
        if (y := compute_stock_value(x, formula)) is not None:
            return y
        if value := VALUES.get(formula.name):
            return map_elementwise(lambda x: cast(value(widen(x), formula), x.dtype), x)
    return map_elementwise(lambda x: compute_derivative(x, formula, 0).to(x.dtype), x)


def compute_gradient_in_blocks(dy: Tensor, x: Tensor, order: int, formula: Formula) -> Tensor:
    gradient = GRADIENTS.get(formula.name)
    if gradient is None or order > 1 or formula.is_extreme or not all(map(is_mutable, (dy, x))):
        return map_elementwise(
            lambda x, dy: apply_slopes(dy, compute_derivative(x, formula, order)), x, dy
        )
    # The formulas may multiply `dy` by a term as large as `exp(40)` before they divide.
    is_moderate = is_known_within(dy, 1e20)

    def compute_block(x: Tensor, dy: Tensor) -> Tensor:
        x = widen(x)
        if is_moderate:
            return cast(gradient(widen(dy), x, formula), dy.dtype)
        slopes = gradient(x.new_ones(()).expand_as(x), x, formula)
        # `apply_slopes`, with a vectorized selection in place of `where`.
        return cast(torch.ops.aten.threshold_backward(slopes * dy, slopes.abs(), 0), dy.dtype)

    return map_elementwise(compute_block, x, dy)
