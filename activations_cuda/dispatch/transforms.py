"""Runs an operation's `backward`, `jvp` and `vmap` under `torch.func` and forward AD.

`torch.func` builds a new class for each call of an `autograd.Function` at each level. To avoid that
cost, one operator carries every operation through the levels, as PyTorch's own operators go: by a
kernel for the autograd key, and a batching rule.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import torch_private
from .modes import has_tangent, needs_grad
from .registry import LIBRARY
from .torch_private import forward_ad_active, functorch_active


class _Call(NamedTuple):
    """The arguments that an operator's schema cannot hold."""

    operation: Any
    backend: Any
    options: Any


#: The calls that are inside the dispatcher, by `id`.
_active_calls: dict[int, _Call] = {}


def _dispatch(operator: Callable[..., Any], call: _Call, *arguments: Any) -> Any:
    call = _Call(*call)  # A nested dispatch needs an `id` of its own.
    _active_calls[id(call)] = call
    try:
        return operator(*arguments, id(call))
    finally:
        del _active_calls[id(call)]


def apply_rule(operation: Any, backend: Any, options: Any, *inputs: Any) -> Sequence[Tensor]:
    """All outputs of `operation`. Its result can be batched, and differentiated in either mode."""
    call = _Call(operation, backend, options)
    if functorch_active():
        return _dispatch(_transformed, call, inputs)
    return _record(call, inputs)


def apply_rule_per_sample(operation: Any, backend: Any, options: Any, *inputs: Tensor) -> Tensor:
    """For `is_grads_batched`, which loops over an operator that takes and returns no list."""
    return _dispatch(_per_sample, _Call(operation, backend, options), *inputs)


def _run_forward(call: _Call, inputs: Sequence[Any]) -> Sequence[Tensor]:
    outputs = call.operation.forward(call.backend.name, call.options, *inputs)
    return [outputs] if isinstance(outputs, Tensor) else outputs


def _is_differentiated(inputs: Sequence[Tensor | None]) -> bool:
    """Whether the innermost level differentiates any of `inputs`, in either mode."""
    return needs_grad(*inputs) or (forward_ad_active() and any(map(has_tangent, inputs)))


def _record(call: _Call, inputs: Sequence[Any]) -> Sequence[Tensor]:
    """Records the call outside all levels of `torch.func`."""
    if _is_differentiated(inputs):
        return call.operation.transform_node.apply(call, _run_forward, *inputs)
    return _run_forward(call, inputs)


def _record_level(inputs: list[Any], call_id: int) -> Sequence[Tensor]:
    """Records the call at the innermost level, and passes it on to the outer ones."""
    call = _active_calls[call_id]
    if not functorch_active():
        return _record(call, inputs)
    if not _is_differentiated(inputs):
        with torch_private.below_autograd():
            return _transformed(inputs, call_id)
    grad_modes = torch.is_grad_enabled(), torch_private.is_forward_grad_enabled()

    def run_outer_levels(call: _Call, inputs: Sequence[Any]) -> Sequence[Tensor]:
        # A Function turns both modes off, which would hide the call from the outer levels. It
        # restores them when this returns.
        torch_private.set_grad_enabled(grad_modes[0])
        torch_private.set_forward_grad_enabled(grad_modes[1])
        with torch_private.below_autograd():
            return _transformed(inputs, call_id)

    was_allowed = torch_private.allows_single_level()
    try:
        torch_private.allow_single_level(True)
        return call.operation.transform_node.apply(call, run_outer_levels, *inputs)
    finally:
        torch_private.allow_single_level(was_allowed)


def _batch_level(inputs: list[Any], call_id: int) -> Sequence[Tensor]:
    """Moves the innermost `vmap`'s dimension to the front, and calls the operation's `vmap`."""
    operation, backend, options = _active_calls[call_id]
    level = torch_private.current_level()
    pairs: list[Any] = [
        (x, None) if x is None else torch_private.unwrap_batched(x, level) for x in inputs
    ]
    sizes = [x.shape[dim] for x, dim in pairs if dim is not None]
    with torch_private.below_vmap():
        if not sizes:
            return _transformed(inputs, call_id)
        batched = [
            x if index in operation.unbatched_inputs else _move_batch_first(x, dim, sizes[0])
            for index, (x, dim) in enumerate(pairs)
        ]
        run = functools.partial(apply_rule, operation, backend)
        outputs = operation.vmap(run, options, *batched)
    return [torch_private.add_batch_dim(output, 0, level) for output in outputs]


def _move_batch_first(x: Tensor | None, dim: int | None, size: int) -> Tensor | None:
    if x is None or dim == 0:
        return x
    return x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)


class TransformNode(torch_private.SingleLevelFunction):
    """The autograd node of one level. Only the first output is differentiable."""

    @staticmethod
    def forward(ctx: Any, call: _Call, run: Any, *inputs: Any) -> tuple[Tensor, ...]:
        outputs = run(call, inputs)
        saved = call.operation.get_saved(inputs, outputs, 1)
        ctx.call, ctx.intermediate_count = call, len(outputs) - 1
        ctx.save_for_backward(*saved)
        if forward_ad_active():
            ctx.save_for_forward(*saved)
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        (operation, backend, options), needs = ctx.call, ctx.needs_input_grad[2:]
        gradients = ()
        if gradient is not None:
            gradients = operation.backward(backend, options, needs, gradient, *ctx.saved_tensors)
        return None, None, *gradients, *[None] * (len(needs) - len(gradients))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        # With forward mode left off, as a Function has it here, an outer `jvp` would take this
        # result for a constant. This level's own tangents are stripped instead.
        operation, backend, options = ctx.call
        was_enabled = torch_private.is_forward_grad_enabled()
        try:
            torch_private.set_forward_grad_enabled(True)
            primals = [
                forward_ad.unpack_dual(t).primal if t is not None and t.is_floating_point() else t
                for t in ctx.saved_tensors
            ]
            tangent = operation.jvp(backend, options, tangents[2:], *primals)
            return tangent, *[None] * ctx.intermediate_count
        finally:
            torch_private.set_forward_grad_enabled(was_enabled)


LIBRARY.define("transformed(Tensor?[] inputs, int call_id) -> Tensor[]")
LIBRARY.impl("transformed", _record_level, "Autograd")
# `torch.library.register_vmap` walks pytrees, for as long as a kernel on 256K elements takes.
LIBRARY.impl("transformed", _batch_level, "FuncTorchBatched")
LIBRARY.impl(
    "transformed",
    lambda inputs, call_id: _run_forward(_active_calls[call_id], inputs),
    "CompositeExplicitAutograd",
)
LIBRARY.define("per_sample(Tensor dy, Tensor y, int call_id) -> Tensor")
LIBRARY.impl(
    "per_sample",
    lambda dy, y, call_id: _record(_active_calls[call_id], (dy, y))[0],
    "CompositeImplicitAutograd",
)
_transformed = torch_private.bound_call(torch.ops.activations_cuda.transformed.default)
_per_sample = torch.ops.activations_cuda.per_sample.default
