"""Bias, activation and dropout in one pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from ...dispatch import call_cached
from ...dispatch.modes import draw_seed, is_dtensor, needs_stock
from .. import checks
from ..custom import functional as custom
from ..pointwise import catalog
from ..pointwise.catalog import ActivationLike
from ..pointwise.operation import Activate
from .operation import BiasActivate


def bias_activation(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    activation: ActivationLike,
    dropout: float = 0.0,
    training: bool = True,
) -> Tensor:
    """`dropout(activation(x + bias))` in one kernel, storing no mask.

    `bias` runs along the last dimension, and promotes with `x` as in `x + bias`. The mask follows
    `torch.manual_seed` but is not the one that `torch.nn.functional.dropout` would draw.
    """
    if has_torch_function_variadic(x, bias):
        return handle_torch_function(
            bias_activation,
            (x, bias),
            x,
            bias,
            activation=activation,
            dropout=dropout,
            training=training,
        )
    return call_cached(_apply_bias_activation, x, bias, activation, dropout, training)


def _apply_bias_activation(
    x: Tensor, bias: Tensor | None, activation: Any, dropout: float, training: bool
) -> Tensor:
    checks.check_floating("x", x)
    checks.check_probability("dropout", dropout)
    resolved, dropping = catalog.resolve_fusable(activation), training and dropout > 0
    if bias is not None:
        checks.check_device("bias", bias, x)
        checks.check_floating("bias", bias)
        checks.check_shape("bias", bias, x.shape[-1:])
        dtype = torch.promote_types(x.dtype, bias.dtype)
        x, bias = x.to(dtype), bias.to(dtype)
    if resolved is None:
        return custom.apply_bias_activation(x, bias, activation, float(dropout) if dropping else 0)
    if bias is None and not dropping:
        return Activate.apply(resolved, x)
    if is_dtensor(x) or (dropping and needs_stock(x)):
        return F.dropout(
            Activate.apply(resolved, x if bias is None else x + bias), dropout, training
        )
    seed = draw_seed(x) if dropping else None
    return BiasActivate.apply((resolved, float(dropout)), x, bias, seed)
