"""Which of PyTorch's modes is active, and what that allows a call to do."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, strided
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.func import debug_unwrap
from torch.jit import is_tracing
from torch.nn import Parameter
from torch.utils.checkpoint import checkpoint

from ..options import FLOATS
from . import torch_private
from .torch_private import forward_ad_active, functorch_active, has_storage, is_exporting


def is_transformed() -> bool:
    """Whether a `torch.func` transform, forward AD, `torch.export` or `torch.jit.trace` is on."""
    return functorch_active() or forward_ad_active() or is_exporting() or is_tracing()


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` is strided memory, and not a subclass that intercepts operators."""
    kind = type(tensor)
    return (
        (kind is Tensor or kind is Parameter or _has_default_dispatch(kind))
        and tensor.layout is strided
        and not tensor.is_nested
    )


def _has_default_dispatch(kind: type[Tensor]) -> bool:
    return not is_dynamo_compiling() and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def is_dtensor(tensor: object) -> bool:
    """Does not import `torch.distributed.tensor`: no DTensor exists until the user has."""
    name = "torch.distributed.tensor"
    return (
        type(tensor) is not Tensor
        and name in sys.modules
        and isinstance(tensor, sys.modules[name].DTensor)
    )


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether a call on `tensors` must be recorded for backward."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def is_untransformed(tensor: Tensor) -> bool:
    """Whether `tensor` is plain memory, with no transform active."""
    # The gradients of `is_grads_batched` have no storage.
    return (
        not (functorch_active() or forward_ad_active()) and is_plain(tensor) and has_storage(tensor)
    )


def is_first_order(gradient: Tensor) -> bool:
    """Whether the backward that received `gradient` is neither differentiated nor batched."""
    if is_dynamo_compiling():
        return True
    if torch.is_grad_enabled() or functorch_active() or forward_ad_active():
        return False
    return (type(gradient) is Tensor or is_plain(gradient)) and has_storage(gradient)


def is_eager(x: Tensor) -> bool:
    """Whether an `autograd.Function` may wrap the reference for `x`."""
    return not (is_dynamo_compiling() or is_transformed() or needs_stock(x) or x.is_meta)


def can_transform(*tensors: Tensor | None) -> bool:
    """Whether a transform rule can take `tensors`: plain memory, however wrapped."""
    if is_dynamo_compiling() or not torch_private.CAN_TRANSFORM or is_exporting() or is_tracing():
        return False
    if torch.is_inference_mode_enabled() and torch_private.dispatch_modes():
        return False  # The mode would see the operator of `transforms.py`, and might record it.
    for tensor in tensors:
        if tensor is not None:
            inner = debug_unwrap(tensor)
            if not (is_plain(inner) and has_storage(inner)):
                return False
    return True


def has_tangent(x: Tensor | None) -> bool:
    return x is not None and x.is_floating_point() and forward_ad.unpack_dual(x).tangent is not None


def can_overwrite(x: Tensor) -> bool:
    """Whether a kernel may write to `x`. Autograd would raise only after the write."""
    if is_dynamo_compiling() or not is_plain(x) or x.is_neg():
        return False
    if x.is_inference() and not torch.is_inference_mode_enabled():
        return False
    if not x.is_contiguous() and any(
        stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True)
    ):
        return False
    return not needs_grad(x) or torch_private.autograd_allows_in_place(x)


def needs_pure_operators() -> bool:
    """Whether `torch.compile` would unroll a loop, or checkpointing replay part of its writes.

    Other dispatch modes may see inside the loop, which is how `FlopCounterMode` counts matmuls.
    """
    return is_dynamo_compiling() or any(
        type(mode).__module__ == "torch.utils.checkpoint"
        for mode in torch_private.dispatch_mode_stack()
    )


# Code under ops/ may use the functions below. Each is correct in every mode, or describes a tensor.


def needs_stock(x: Tensor) -> bool:
    """Whether `x` requires PyTorch's own operator: other dtypes and layouts, and ONNX export."""
    return (
        x.dtype not in FLOATS
        or x.layout != strided
        or x.is_nested
        or torch.onnx.is_in_onnx_export()
    )


def is_constant(tensor: Tensor | None) -> bool:
    """Whether `tensor` is neither batched nor differentiated, at any level."""
    return tensor is None or (
        debug_unwrap(tensor) is tensor
        and not tensor.requires_grad
        and (functorch_active() or not has_tangent(tensor))
    )


def is_readable(tensor: Tensor) -> bool:
    """Whether code may branch on its values. A GPU would synchronize, and a tracer has none."""
    return tensor.is_cpu and not is_dynamo_compiling() and not torch_private.dispatch_modes()


def is_known_within(tensor: Tensor, limit: float) -> bool:
    """Whether the values can be read, and all are within `limit` of zero, in every sample."""
    if not is_readable(tensor) or tensor.numel() == 0 or not can_transform(tensor):
        return False
    with torch_private.disable_functorch():
        least, most = debug_unwrap(tensor).detach().aminmax()
        return -limit < least.item() and most.item() < limit


def is_mutable(tensor: Tensor) -> bool:
    """Whether an in-place operator on the temporary `tensor` is valid, and saves a copy."""
    return not (is_dynamo_compiling() or is_transformed()) and is_plain(tensor)


def differentiate_elementwise(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The derivative of the elementwise `function` at `x`, which is differentiable in turn."""
    if functorch_active() or is_dynamo_compiling():
        return torch.func.grad(lambda x: function(x).sum())(x)
    # `torch.func` raises under saved-tensor hooks, such as a checkpoint's.
    create_graph = needs_grad(x)
    with torch.inference_mode(False), torch.enable_grad():
        alias = x.clone().requires_grad_()
        return torch.autograd.grad(function(alias).sum(), alias, create_graph=create_graph)[0]


def draw_seed(x: Tensor) -> Tensor:
    """One random int64 on the device of `x`, which is the same if a compiler recomputes it."""

    def draw(x: Tensor) -> Tensor:
        return torch.randint(2**62, (), device=x.device)

    if is_dynamo_compiling() and not is_transformed():
        # Under a memory budget, the compiler may draw again in backward. It restores the
        # generator's state for that only inside a checkpoint.
        return checkpoint(draw, x, use_reentrant=False)
    return draw(x)


def pin_floats(value: Any) -> Any:
    """`value`, whose floats `torch.compile(dynamic=True)` will not turn into symbols."""
    if not is_dynamo_compiling():
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # Takes a second to import.

    if isinstance(value, tuple) and type(value) is not tuple:
        return type(value)(*[pin_floats(field) for field in value])
    return guard_scalar(value) if isinstance(value, float) else value
