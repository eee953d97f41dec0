"""Activations with learned parameters, arranged as in pointwise/formulas.py."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, where

from ...dispatch.modes import needs_stock
from ...options import compute_dtype, widen
from ..arithmetic import align_channels
from ..pointwise.formulas import _SATURATED, sigmoid, tanh
from .catalog import Member


def _times(x: Tensor, factor: Tensor) -> Tensor:
    """`x * factor`, but zero where `factor` is, even if `x` is infinite."""
    return where((factor == 0) & x.isinf(), 0, x) * factor


def clamp_finite(x: Tensor) -> Tensor:
    """`x`, with the largest number for an infinity. `clamp`'s backward would take four passes."""
    return F.hardtanh(x, -torch.finfo(x.dtype).max, torch.finfo(x.dtype).max)


def _snake(x: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    sine = torch.sin(clamp_finite(alpha * clamp_finite(x)))
    return x + sine.square() / (beta + 1e-9)


def _xielu(x: Tensor, alpha_p: Tensor, alpha_n: Tensor, beta: Tensor, eps: Tensor) -> Tensor:
    is_above, above = x > 0, x.relu()
    below = where(is_above, 0, x)
    dip = alpha_n * torch.expm1(torch.minimum(below, eps)) + _times(below, beta - alpha_n)
    return where(is_above, _times(above, _times(above, alpha_p) + beta), dip)


def _swish(x: Tensor, beta: Tensor) -> Tensor:
    z = beta.detach() * clamp_finite(x.detach())
    saturated = x.isinf() | (z.abs() > _SATURATED)
    near = where(saturated, 0, x)
    return where(saturated, _times(x, sigmoid(z)), near * sigmoid(beta * near))


FORMULAS: dict[str, Callable[..., Tensor]] = {
    "snake": _snake,
    "xielu": _xielu,
    "dynamic_tanh": lambda x, alpha, weight, bias: weight * tanh(alpha * clamp_finite(x)) + bias,
    "swish": _swish,
}


def evaluate(
    formula: Callable[..., Tensor], member: Member, x: Tensor, parameters: Sequence[Tensor]
) -> Tensor:
    """`formula` in the compute type, with the parameters along the member's channels."""
    wide = compute_dtype(x.dtype)
    return formula(x.to(wide), *[member.broadcast(p.to(wide), x) for p in parameters]).to(x.dtype)


def compute_activation(member: Member, x: Tensor, *parameters: Tensor) -> Tensor:
    formula = member.stock if needs_stock(x) else FORMULAS[member.name]
    return evaluate(formula, member, x, parameters)


def compute_prelu(x: Tensor, weight: Tensor) -> Tensor:
    if needs_stock(x):
        return F.prelu(x, weight)
    wide, slopes = widen(x), align_channels(widen(weight), x.dim())
    return F.prelu(where((slopes == 0) & (wide == -math.inf), 0, wide), widen(weight)).to(x.dtype)
