"""An activation fused with a gate, or with the next linear layer."""

import math
from typing import Any

from torch import Tensor
from torch.overrides import (
    handle_torch_function,
    has_torch_function_unary,
    has_torch_function_variadic,
)

from ...dispatch import call_cached
from ...options import check_number, memoized
from .. import checks
from ..custom import functional as custom
from ..pointwise import catalog
from ..pointwise.catalog import Activation, ActivationLike
from .operation import ActivationLinear, Gated
from .reference import GateOptions


def _check_up(up: Tensor, gate: Tensor) -> None:
    checks.check_device("up", up, gate)
    checks.check_dtype("up", up, gate.dtype)
    checks.check_shape("up", up, gate.shape)


@memoized
def _check_gate_options(limit: float | None, up_offset: float, interleaved: bool) -> GateOptions:
    limit = math.inf if limit is None else check_number("limit", limit)
    if not limit > 0:
        raise ValueError(f"limit must be positive or None, got {limit}")
    packing = "interleaved" if interleaved else "gate_first"
    return GateOptions(limit, check_number("up_offset", up_offset), packing)


@memoized
def _check_swiglu_options(alpha: float, *options: Any) -> tuple[Activation, GateOptions]:
    alpha = check_number("alpha", alpha)
    activation = catalog.default("silu") if alpha == 1 else catalog.bind("swish", alpha)
    return activation, _check_gate_options(*options)


def _check_gate(gate: Tensor, up: Tensor | None, options: GateOptions) -> None:
    checks.check_floating("gate", gate)
    if up is not None:
        if options.packing == "interleaved":
            raise ValueError("interleaved=True describes one packed tensor, but up was given too")
        _check_up(up, gate)
    elif gate.dim() == 0 or gate.shape[options.dim] % 2:
        raise RuntimeError(
            f"a packed input must have an even size in dimension {options.dim}, "
            f"got shape {list(gate.shape)}"
        )


def gated(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    activation: ActivationLike = "silu",
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    """`activation(gate) * up` in one kernel, saving only the inputs.

    Args:
        gate: The gate; or, without `up`, both packed as `[gate, up]` in the last dimension.
        up: A tensor of the gate's shape and dtype.
        activation: A name, or any elementwise function or layer.
        limit: First clamp `gate` to at most `limit`, and `up` to within `limit` of zero.
        up_offset: Added to `up` after the clamp.
        interleaved: A packed input alternates gate and up.
    """
    if has_torch_function_variadic(gate, up):
        return handle_torch_function(
            gated,
            (gate, up),
            gate,
            up,
            activation=activation,
            limit=limit,
            up_offset=up_offset,
            interleaved=interleaved,
        )
    return call_cached(_apply_gated, gate, up, activation, limit, up_offset, interleaved)


def _apply_gated(gate: Tensor, up: Tensor | None, activation: Any, *gate_options: Any) -> Tensor:
    options = _check_gate_options(*gate_options)
    resolved = catalog.resolve_fusable(activation)
    _check_gate(gate, up, options)
    if resolved is None:
        return custom.apply_gate(gate, up, activation, options)
    return Gated.apply((resolved, options), gate, up)


def swiglu(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    """`gate * sigmoid(alpha * gate) * up`. See `gated`.

    gpt-oss uses `alpha=1.702, limit=7.0, up_offset=1.0, interleaved=True`.
    """
    if has_torch_function_variadic(gate, up):
        keywords: dict[str, Any] = {
            "limit": limit,
            "up_offset": up_offset,
            "interleaved": interleaved,
        }
        return handle_torch_function(swiglu, (gate, up), gate, up, alpha=alpha, **keywords)
    return call_cached(_apply_swiglu, gate, up, alpha, limit, up_offset, interleaved)


def _apply_swiglu(gate: Tensor, up: Tensor | None, *swiglu_options: Any) -> Tensor:
    options = _check_swiglu_options(*swiglu_options)
    _check_gate(gate, up, options[1])
    return Gated.apply(options, gate, up)


def geglu(gate: Tensor, up: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    """`gelu(gate) * up`. See `gated`."""
    return gated(gate, up, activation=catalog.get_gelu_name(approximate))


def reglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`relu(gate) * up`. See `gated`."""
    return gated(gate, up, activation="relu")


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """`a * sigmoid(b)`, where `a` and `b` are the first and second halves along `dim`."""
    if has_torch_function_unary(input):
        return handle_torch_function(glu, (input,), input, dim)
    return call_cached(_apply_glu, input, dim)


def _apply_glu(input: Tensor, dim: int) -> Tensor:
    checks.check_floating("input", input)
    options = GateOptions(math.inf, 0.0, "up_first", checks.wrap_dim(dim, input))
    _check_gate(input, None, options)
    return Gated.apply((catalog.default("sigmoid"), options), input, None)


def activation_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: ActivationLike,
    up: Tensor | None = None,
) -> Tensor:
    """`linear(activation(x), weight, bias)`, or with `activation(x) * up`.

    It saves its inputs and not the activation, which its backward kernel recomputes.
    """
    if has_torch_function_variadic(x, weight, bias, up):
        tensors = (x, weight, bias, up)
        return handle_torch_function(
            activation_linear, tensors, x, weight, bias, activation=activation, up=up
        )
    checks.check_floating("x", x)
    resolved = catalog.resolve_fusable(activation)
    if up is not None:
        _check_up(up, x)
    weight, bias = checks.check_linear_operands(x, weight, bias)
    if resolved is None:
        return custom.apply_activation_linear(x, up, weight, bias, activation)
    return ActivationLinear.apply(resolved, x, up, weight, bias)
