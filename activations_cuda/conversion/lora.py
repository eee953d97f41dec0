"""peft's LoRA layer, with no float32 round trip of its input, and its scale and sum in a matmul.

It saves the same tensors in the same order as peft's code. A checkpoint may therefore run one of
the two in forward and the other in backward, as it does when a hook is removed between them.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from ..dispatch.modes import is_first_order, is_transformed, needs_grad, needs_pure_operators
from ..linear_layers import Adapter, find_adapter, is_builtin_linear
from ..tiled_mlp import FillPlaceholder
from . import policy
from .recompute import call_consumer
from .report import StepStatistics


class AddProduct(Function):
    """`base + scale * hidden @ up`. With `overwrite`, the result takes the memory of `base`."""

    @staticmethod
    def forward(
        ctx: Any, base: Tensor, hidden: Tensor, up: Tensor, scale: float, overwrite: bool
    ) -> Tensor:
        _, hidden_needs_grad, up_needs_grad, *_ = ctx.needs_input_grad
        ctx.save_for_backward(up if hidden_needs_grad else None, hidden if up_needs_grad else None)
        ctx.scale = scale
        return _add_product(base, hidden, up, scale, overwrite)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (up, hidden), rows = ctx.saved_tensors, dy.reshape(-1, dy.shape[-1])
        dhidden = None if up is None else (rows @ up.T) * ctx.scale
        dup = None if hidden is None else (rows.T @ hidden).T * ctx.scale
        return dy, dhidden, dup, None, None


def _add_product(base: Tensor, hidden: Tensor, up: Tensor, scale: float, overwrite: bool) -> Tensor:
    # The result is detached, since autograd forbids modifying a view that a Function returned.
    rows = base.detach().view(-1, base.shape[-1])
    add = rows.addmm_ if overwrite else rows.addmm
    return add(hidden, up, alpha=scale).view(base.shape).detach()


class FrozenLayer(Function):
    """The backward of a frozen linear layer with its adapter. It returns a placeholder.

    It saves before the base layer's matmul runs, so a checkpoint's second run can stop before it.
    The matrices are transposed, and `hidden` is `rows @ down`.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, down: Tensor, up: Tensor, weight: Tensor, hidden: Tensor, *rest: Any
    ) -> Tensor:
        ctx.scale, shape = rest
        ctx.save_for_backward(weight, down, rows, up, hidden)
        return rows.new_empty(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (weight, down, rows, up, hidden), dy = ctx.saved_tensors, dy.reshape(-1, dy.shape[-1])
        dhidden, dx = (dy @ up.T) * ctx.scale, dy @ weight.T
        if is_first_order(dy) and dx.dtype == down.dtype:  # Backward may run under autocast.
            dx.addmm_(dhidden, down.T)
        else:  # For `create_graph`, `hidden` needs a graph.
            dx, hidden = dx.addmm(dhidden, down.T), rows @ down
        return dx, (dhidden.T @ rows).T, (dy.T @ hidden).T * ctx.scale, None, None, None, None


def _is_one_operation(base: Any, adapter: Adapter, x: Tensor) -> bool:
    """Whether `_run_frozen_layer` applies, and saves what peft's code saves."""
    dtypes = {x.dtype, base.weight.dtype, adapter.down.dtype, adapter.up.dtype}
    return (
        adapter.dropout is None
        and all(map(needs_grad, (x, adapter.down, adapter.up)))
        and not needs_grad(base.weight, base.bias)
        and (torch.float64 not in dtypes if policy.get_autocast_dtype(x) else len(dtypes) == 1)
        and x.dim() > 1
        and x.is_contiguous()
    )


def _run_frozen_layer(base: Any, adapter: Adapter, x: Tensor) -> Tensor:
    rows, shape = x.view(-1, x.shape[-1]), (*x.shape[:-1], len(base.weight))
    down, up, weight = (t.to(x.dtype).T for t in (adapter.down, adapter.up, base.weight))
    hidden = rows.detach() @ down.detach()
    placeholder = FrozenLayer.apply(rows, down, up, weight, hidden, adapter.scale, shape)

    def compute() -> Tensor:
        y = F.linear(rows, weight.T, base.bias).addmm_(hidden, up, alpha=adapter.scale)
        return y.view(shape).detach()

    return FillPlaceholder.apply(placeholder, compute)


def run_lora_layer(layer: Any, statistics: StepStatistics, x: Tensor) -> Tensor | None:
    """The layer's result, or None if peft's code has to run."""
    adapter = _select_adapter(layer, x)
    is_declined = isinstance(adapter, str)
    statistics.count_forward_event(
        f"LoRA layers left to peft: {adapter}" if is_declined else "fused LoRA layers"
    )
    if isinstance(adapter, str):
        return None
    # A selective checkpoint caches the base layer's result, and a hook may reference it.
    overwrite = is_builtin_linear(layer.base_layer) and not needs_pure_operators()
    dtype = policy.get_autocast_dtype(x) or x.dtype
    # peft's code saves a copy that has made the round trip, so the caller may modify `x`.
    skips_cast = x.dtype == dtype != adapter.down.dtype
    if overwrite and _is_one_operation(layer.base_layer, adapter, x):
        function = partial(_run_frozen_layer, layer.base_layer, adapter)
        return call_consumer(x if x.dtype == dtype else x.to(dtype), function, skips_cast)

    base = layer.base_layer(x)
    if adapter.dropout is not None:  # A GPU's mask depends on the dtype, so it must be peft's.
        hidden = F.linear(adapter.dropout(x.to(adapter.down.dtype)), adapter.down)
    elif skips_cast:
        function = partial(F.linear, weight=adapter.down)
        hidden = call_consumer(x, function, needs_grad(adapter.down))
    else:
        hidden = F.linear(x.to(adapter.down.dtype), adapter.down)
    is_dense = policy.is_builtin_tensor(base) and base.is_contiguous()
    if not is_dense or (base.dtype, base.shape[:-1]) != (hidden.dtype, hidden.shape[:-1]):
        return (base + F.linear(hidden, adapter.up) * adapter.scale).to(base.dtype)
    hidden, up = hidden.reshape(-1, hidden.shape[-1]), adapter.up.to(hidden.dtype).T
    add_product = AddProduct.apply if torch.is_grad_enabled() else _add_product
    return add_product(base, hidden, up, adapter.scale, overwrite)


def _select_adapter(layer: Any, x: Tensor) -> Adapter | str:
    if isinstance(adapter := find_adapter(layer), str):
        return adapter
    is_dense = policy.is_builtin_tensor(x) and x.is_floating_point() and x.numel() > 0
    if is_transformed() or not is_dense:
        return "the input is transformed, sharded or empty"
    if x.dtype != adapter.down.dtype:
        if policy.get_autocast_dtype(x) is None or adapter.down.dtype == torch.float64:
            return "the adapter has another dtype than the input, outside autocast"
        if not getattr(layer, "cast_input_dtype_enabled", True):
            return "input casting is disabled"
    return adapter
