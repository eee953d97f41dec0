"""The losses that fuse with the output layer."""

from collections.abc import Callable, Sized
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from ... import functional as AF
from ...ops.log_probs.scaling import multiply_scales
from ..policy import get_autocast_dtype, is_builtin_tensor, set_autocast
from .expression import Expression


def _get_head_options(expression: Expression) -> dict[str, Any]:
    scale, cap = expression.scale, expression.cap
    return {"linear_bias": expression.bias, "logit_scale": scale * (cap or 1), "softcap": cap}


def _fuse_cross_entropy(
    expression: Expression,
    is_autocast: bool,
    input: Tensor,
    target: Any,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor | None:
    x = expression.x.movedim(expression.dim, -1)
    if (size_average, reduce, softcap) != (None, None, None) or x.dim() + expression.dim != 1:
        return None
    if not (is_builtin_tensor(target) and target.shape == x.shape[:-1]):
        return None
    dtype = dtype or (torch.float32 if is_autocast else input.dtype)
    return AF.linear_cross_entropy(
        x,
        expression.weight,
        target,
        weight=weight.to(dtype) if is_autocast and weight is not None else weight,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        dtype=dtype,
        **_get_head_options(expression),
    )


def _fuse_token_log_probs(
    expression: Expression,
    is_autocast: bool,
    logits: Tensor,
    index: Tensor,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    **options: Any,
) -> Any:
    x = expression.x
    if expression.dim != -1 or softcap is not None or logits.itemsize > max(x.itemsize, 4):
        return None
    if (logits.dtype == torch.float64) != (x.dtype == torch.float64):
        return None
    if not isinstance(logit_scale, Tensor):
        options |= _get_head_options(expression.multiply(logit_scale))
    elif expression.cap is None:
        options |= _get_head_options(expression)
        options["logit_scale"] = multiply_scales(logit_scale, expression.scale)
    else:
        return None  # Each token would need a cap of its own.
    return AF.linear_token_log_probs(x, expression.weight, index, **options)


FUSED_LOSSES: dict[Any, Any] = {
    F.cross_entropy: _fuse_cross_entropy,
    AF.cross_entropy: _fuse_cross_entropy,
    AF.token_log_probs: _fuse_token_log_probs,
}


def compute_fused_loss(
    expression: Expression, func: Any, args: Any, kwargs: dict[str, Any], hooks: list[Sized]
) -> Any:
    """`func(*args, **kwargs)` for a key of `FUSED_LOSSES`, or None if it needs the logits.

    Args:
        expression: The expression of the logits, `args[0]`.
        hooks: Collections of the hooks on these logits, which may grow until backward.
    """
    (logits, *rest), (x, weight, bias) = args, expression[:3]
    if any(getattr(value, "requires_grad", False) for value in (*rest, *kwargs.values())):
        return None
    logits_dtype, autocast_dtype = kwargs.get("logits_dtype"), get_autocast_dtype(logits)
    dtype = logits_dtype or logits.dtype
    with set_autocast(x, None if weight.dtype == x.dtype else x.dtype):  # As in the layer's call.
        loss = FUSED_LOSSES[func](expression, autocast_dtype is not None, *args, **kwargs)
    if loss is None or not (logits.requires_grad and torch.is_grad_enabled()):
        return loss
    # The closure must capture no tensor, since it is not freed by backward.
    values, keywords, (dim, scale, cap) = [*rest, *kwargs.values()], [*kwargs], expression[3:]
    constants = [None if isinstance(value, Tensor) else value for value in values]
    tensors = [value if isinstance(value, Tensor) else None for value in values]

    def compute_unfused(x: Tensor, weight: Tensor, bias: Any, *tensors: Any) -> tuple[Tensor, Any]:
        if logits_dtype is not None:
            weight, x = weight.to(x.dtype), x.to(dtype)
            bias = None if bias is None else bias.to(dtype)
        logits = Expression(x, weight, bias, dim, scale, cap).evaluate(dtype).requires_grad_()
        values = [c if t is None else t for c, t in zip(constants, tensors, strict=True)]
        count = len(values) - len(keywords)
        options = dict(zip(keywords, values[count:], strict=True))
        with set_autocast(logits, autocast_dtype):
            return logits, func(logits, *values[:count], **options)

    losses = loss if isinstance(loss, tuple) else (loss,)
    losses = RouteGradient.apply(
        compute_unfused, (x, weight, bias, *tensors), hooks, logits, *losses
    )
    return losses if isinstance(loss, tuple) else losses[0]


class RouteGradient(Function):
    """Sends the gradient to the fused losses, or through the logits if those have a hook by then.

    The edge to the logits also runs the callbacks that FSDP and DeepSpeed attach to them, with an
    undefined gradient, before the weight's gradient is accumulated.
    """

    @staticmethod
    def forward(
        ctx: Any,
        compute_unfused: Callable[..., Any],
        operands: Any,
        hooks: list[Sized],
        logits: Tensor,
        *losses: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.compute_unfused, ctx.hooks = compute_unfused, hooks
        ctx.save_for_backward(*operands)
        return tuple(loss.clone() for loss in losses)

    @staticmethod
    def backward(ctx: Any, *dlosses: Tensor) -> tuple[Tensor | None, ...]:
        if not any(ctx.hooks):
            return None, None, None, None, *dlosses
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            logits, losses = ctx.compute_unfused(*ctx.saved_tensors)
        (dlogits,) = torch.autograd.grad(losses, logits, dlosses, create_graph=create_graph)
        return None, None, None, dlogits, *[None] * len(dlosses)
