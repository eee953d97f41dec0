"""Activations with learned parameters.

A parameter is a number, or a tensor of one number or one for each channel, in any floating-point
dtype. The result has the input's dtype.
"""

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function, has_torch_function_variadic

from ...dispatch import call_cached
from ...options import check_number, compute_dtype
from .. import checks
from .catalog import MEMBERS, Member
from .operation import ParametricActivate, PReLU


def _check_parameter(member: Member, name: str, value: Tensor | float, x: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.full(
            (1,), check_number(name, value), dtype=compute_dtype(x.dtype), device=x.device
        )
    checks.check_floating(name, value)
    checks.check_device(name, value, x)
    dim = member.channel_dim(x)
    channels = 1 if dim is None else x.shape[dim]
    # Such as [channels], or [1, channels, 1] as audio codecs store it, or [channels, 1], which
    # broadcasts from the last dimension.
    broadcast_dim = (dim or 0) - x.dim()
    if value.numel() != 1 and not (
        value.numel() == channels
        and (
            value.dim() == 1
            or value.shape[member.dim] == channels
            or (value.dim() >= -broadcast_dim and value.shape[broadcast_dim] == channels)
        )
    ):
        raise RuntimeError(
            f"{name} must hold one number, or one for each of the {channels} channels in dimension "
            f"{member.dim} of shape {list(x.shape)}; got shape {list(value.shape)}"
        )
    return value if value.dim() == 1 else value.reshape(-1)


def activate_learned(x: Tensor, name: str, *parameters: Tensor | float) -> Tensor:
    """Apply the named row of the table. This is the call that `torch.fx` records."""
    if has_torch_function((x, *parameters)):
        return handle_torch_function(activate_learned, (x, *parameters), x, name, *parameters)
    return call_cached(_apply_learned, x, name, *parameters)


def _apply_learned(x: Tensor, name: str, *parameters: Tensor | float) -> Tensor:
    checks.check_floating("x", x)
    member = MEMBERS[name]
    vectors = [
        _check_parameter(member, *pair, x) for pair in zip(member.defaults, parameters, strict=True)
    ]
    for key, vector in [*zip(member.defaults, vectors, strict=True)][member.learned :]:
        if vector.requires_grad:
            raise TypeError(f"{key} must be a constant, got a tensor that requires grad")
    return ParametricActivate.apply(name, x, *vectors)


def snake(x: Tensor, alpha: Tensor | float, beta: Tensor | float | None = None) -> Tensor:
    """`x + sin(alpha * x) ** 2 / (beta + 1e-9)`, with channels in dimension 1.

    `beta` is `alpha` if absent.
    """
    return activate_learned(x, "snake", alpha, alpha if beta is None else beta)


def xielu(
    x: Tensor,
    alpha_p: Tensor | float,
    alpha_n: Tensor | float,
    beta: Tensor | float = 0.5,
    eps: Tensor | float = -1e-6,
) -> Tensor:
    """`alpha_p * x**2 + beta * x` above zero, else `alpha_n * (expm1(min(x, eps)) - x) + beta * x`.

    Channels are in dimension 1. `beta` and `eps` are constants.
    """
    return activate_learned(x, "xielu", alpha_p, alpha_n, beta, eps)


def dynamic_tanh(
    x: Tensor, alpha: Tensor | float, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """`weight * tanh(alpha * x) + bias`, with channels in the last dimension."""
    affine = 1.0 if weight is None else weight, 0.0 if bias is None else bias
    return activate_learned(x, "dynamic_tanh", alpha, *affine)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`x` above zero, else `weight * x`, with one weight or one for each channel (dimension 1)."""
    if has_torch_function_variadic(input, weight):
        return handle_torch_function(prelu, (input, weight), input, weight)
    return call_cached(_apply_prelu, input, weight)


def _apply_prelu(input: Tensor, weight: Tensor) -> Tensor:
    checks.check_tensor("input", input)
    checks.check_device("weight", weight, input)
    input, weight = checks.autocast_narrow(input), checks.autocast_narrow(weight)
    checks.check_dtype("weight", weight, input.dtype)
    channels = input.shape[1] if input.dim() > 1 else 1
    if weight.dim() > 1 or (weight.numel() != 1 and weight.numel() != channels):
        raise RuntimeError(
            f"weight must hold one slope, or one for each of {channels} channels; "
            f"got shape {list(weight.shape)}"
        )
    return PReLU.apply(None, input, weight if weight.dim() else weight[None])
