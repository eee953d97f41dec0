"""Each use of an activation, for one that has no row in the table. Callers check the arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from ...dispatch import generic
from ...dispatch.modes import draw_seed, is_dtensor, needs_stock
from ...options import widen
from .. import checks
from ..bias_activation.reference import compute_bias_activation, compute_row_seeds
from ..gated.reference import GateOptions, compute_gate
from ..pointwise import catalog
from ..pointwise.operation import Activate
from .function import attach_to_graph, resolve_custom
from .operation import Fusion, apply_fusion
from .tracing import trace_function
from .verification import verify_function

type Function = Callable[[Tensor], Tensor]


def _compute_activation(activate: Function, x: Tensor) -> Tensor:
    return activate(x).to(x.dtype)


def _compute_step(activate: Function, x: Tensor) -> Tensor:
    carrier = activate(x)  # It adds zero to the value, and itself to every derivative.
    step = Activate.reference(catalog.default("step"), x.detach())
    return (step + torch.where(carrier.isfinite(), carrier - carrier.detach(), 0)).to(x.dtype)


def _compute_derivative(activate: Function, order: int, x: Tensor) -> Tensor:
    function = activate if order == 1 else partial(_compute_derivative, activate, order - 1)
    return attach_to_graph(generic.differentiate_function(function, widen(x)).to(x.dtype), x)


def _verify_on_sample(activation: Any, shape: tuple[int, ...]) -> None:
    """Verifies with float32 CPU tensors, which replace the function's own."""
    custom, tensors = resolve_custom(activation)
    x = torch.empty((), dtype=torch.float32, device="cpu")
    try:
        constants = [torch.ones(t.shape, dtype=t.dtype, device="cpu") for t in tensors]
        trace = trace_function(custom, constants, x, shape)
    except Exception:  # It may need another shape or device.
        return
    if not trace.captured:
        verify_function(custom, trace, shape)


def check_activation(activation: Any, argument: str = "activation") -> None:
    """Verifies a function before it has an input, if it takes a matrix of any size."""
    needs_check = catalog.resolve(activation, argument) is None
    if needs_check and not catalog.is_hooked_layer(activation) and generic.can_run_probe():
        generic.run_isolated(_verify_on_sample, activation, (4, 4))


def activate_custom(
    x: Tensor, function: Any, keywords: dict[str, Tensor] | None = None, is_compiled: bool = False
) -> Tensor:
    """`function(x, **keywords)`, saving only `x` and the parameters."""
    if has_torch_function_unary(x):
        return handle_torch_function(activate_custom, (x,), x, function, keywords, is_compiled)
    checks.check_floating("input", x)
    can_use_kernel = not keywords and not catalog.is_hooked_layer(function)
    if can_use_kernel and (resolved := catalog.resolve(function)) is not None:
        return Activate.apply(resolved, x)
    custom, tensors = resolve_custom(function, keywords, is_compiled)
    return apply_fusion(Fusion(_compute_activation), custom, tensors, (x,))


def apply_step(x: Tensor, surrogate: Any) -> Tensor:
    checks.check_floating("x", x)
    return apply_fusion(Fusion(_compute_step), *resolve_custom(surrogate), (x,))


def apply_derivative(x: Tensor, activation: Any, order: int) -> Tensor:
    custom, tensors = resolve_custom(activation)
    if not generic.can_recompute(x, *tensors):
        # The gradient of a sum is the derivative only if the function is elementwise.
        shape = generic.get_static_shape(x) if tensors else (4,) * x.dim()
        generic.run_untraced(_verify_on_sample, activation, shape)
    fusion = Fusion(_compute_derivative, (order,))
    return apply_fusion(fusion, custom._replace(is_compiled=False), tensors, (x,))


def apply_gate(gate: Tensor, up: Tensor | None, activation: Any, options: GateOptions) -> Tensor:
    fusion = Fusion(compute_gate, (options,), 2, needs_rows=up is None, is_packed=up is None)
    return apply_fusion(fusion, *resolve_custom(activation), (gate, up))


def apply_bias_activation(
    x: Tensor, bias: Tensor | None, activation: Any, dropout: float
) -> Tensor:
    if is_dtensor(x) or needs_stock(x) or (bias is None and dropout == 0):
        y = activate_custom(x if bias is None else x + bias, activation)
        return F.dropout(y, dropout) if dropout > 0 else y
    seeds = compute_row_seeds(x.shape, draw_seed(x) if dropout > 0 else None)
    fusion = Fusion(compute_bias_activation, (dropout,), 2, needs_rows=True)
    return apply_fusion(fusion, *resolve_custom(activation), (x, seeds, bias))


def apply_activation_linear(
    x: Tensor, up: Tensor | None, weight: Tensor, bias: Tensor | None, activation: Any
) -> Tensor:
    custom, tensors = resolve_custom(activation)
    if up is None:
        return apply_fusion(Fusion(_compute_activation), custom, tensors, (x,), (weight, bias))
    fusion = Fusion(compute_gate, (GateOptions(),), 2)
    return apply_fusion(fusion, custom, tensors, (x, up), (weight, bias))
