"""A batch norm's output, with the activation and residual that follow it, in one pass."""

from typing import Any

import torch
from torch import Tensor

from ...ops.pointwise.catalog import Formula
from ...ops.pointwise.kernels import affine_activate_
from ...ops.pointwise.reference import compute_affine_activation
from ...options import compute_dtype
from .. import torch_private
from .nodes import Operand

IDENTITY = Formula("leaky_relu", 1.0)


def compute_coefficients(y: Tensor, running: Any, options: dict[str, Any]) -> Tensor | None:
    """The scale and shift by which `F.batch_norm(x, *running, **options)` returned `y`."""
    training, weight, bias = options["training"], options["weight"], options["bias"]
    if (statistics := torch_private.get_batch_statistics(y) if training else running) is None:
        return None
    mean, scale = statistics  # The inverse standard deviation in training, else the variance.
    scale = scale.to(compute_dtype(y.dtype))
    scale = scale if training else (scale + options["eps"]).rsqrt_()
    scale = scale if weight is None else scale * weight.detach()
    shift = -mean * scale if bias is None else bias.detach().addcmul(mean, scale, value=-1)
    return torch.stack([scale, shift])


def apply_affine(
    x: Tensor, coefficients: Tensor, backend: str, residual: Tensor | None, formula: Formula
) -> Tensor:
    if backend == "reference":
        return compute_affine_activation(x, coefficients, residual, formula)
    y = torch.empty_like(x)
    affine_activate_(backend, y, x, coefficients, residual, *formula)
    return y


def match_batch_norm(operand: Operand | None) -> tuple[Any, Any]:
    """For a batch norm's output, the first three operands of `apply_affine`, and the residual."""
    operands = operand and operand.match_function(apply_affine)
    return (operands[:3], operands[3]) if operands and operands[4] is IDENTITY else (None, None)
