"""Runs a fusion of a user's function. It saves only its inputs, and recomputes in backward."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from ...dispatch import generic
from ...dispatch.recompute import Recompute
from ..pointwise.catalog import is_hooked_layer
from .fast_tanh import FastTanhMode
from .function import CustomFunction, get_label, mark_evaluation
from .tracing import Trace, is_repeatable, trace_function
from .verification import verify_function


class Fusion(NamedTuple):
    """The arithmetic around an activation: `compute(activate, *options, *operands)`."""

    compute: Callable[..., Tensor]
    options: tuple[Any, ...] = ()
    #: How many of the first operands are divided into blocks. The others are broadcast.
    split_count: int = 1
    #: Whether a block must hold whole rows of the last dimension.
    needs_rows: bool = False
    #: Whether that dimension holds both a gate and `up`, and so is twice the result's.
    is_packed: bool = False


class _Body(NamedTuple):
    """A fusion with its activation: a pure function of the operands and the function's tensors."""

    fusion: Fusion
    custom: CustomFunction
    operand_count: int
    copies_input: bool = True

    def evaluate(self, *inputs: Any) -> Tensor:
        end = self.operand_count + len(self.custom.keyword_names) + len(self.custom.state_names)
        tensors = inputs[self.operand_count : end]

        def activate(x: Tensor) -> Tensor:
            return self.custom.evaluate(x, tensors, self.copies_input)

        return self.fusion.compute(activate, *self.fusion.options, *inputs[: self.operand_count])

    def evaluate_for_compiler(self, *inputs: Any) -> Tensor:
        if not inputs[0].is_cpu:
            return self.evaluate(*inputs)
        with FastTanhMode():
            return self.evaluate(*inputs)


class _Call(NamedTuple):
    """An eager call whose function has been verified."""

    body: _Body
    trace: Trace
    #: The dimension to divide into blocks, if any may be.
    block_dim: int | None
    #: Whether the function gives the same results on an input of any other shape.
    is_reshapable: bool

    def __call__(self, *inputs: Any) -> Tensor:
        with mark_evaluation():
            return self.body.evaluate(*inputs)

    def apply(self, *inputs: Any) -> Tensor:
        node = CompiledActivate if self.body.custom.is_compiled else CustomActivate
        with torch.autocast(inputs[0].device.type, enabled=False):
            return node.apply(self, self.block_dim, self.body.fusion.split_count, *inputs)

    def check_unchanged(self, device: torch.device) -> None:
        with torch.autocast(device.type, enabled=False):
            if is_repeatable(self.body.custom, self.trace):
                return
        raise RuntimeError(
            f"backward recomputes the activation {get_label(self.body.custom.function)}, but it "
            "has changed since forward: it must not draw random numbers, and the attributes and "
            "globals that it reads must keep their values until backward"
        )


class CustomActivate(Recompute):
    """Evaluates and differentiates the function a block at a time."""

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        ctx.function.check_unchanged(dy.device)
        return Recompute.backward(ctx, dy)


def _flatten_inputs(call: _Call, inputs: Sequence[Any], *others: Tensor) -> list[Any]:
    """`(*others, *inputs)` detached, and if possible with one rank for inputs of every shape."""
    fusion, tensors = call.body.fusion, [*others, *inputs]
    count = len(others) + fusion.split_count
    split = [tensor for tensor in tensors[:count] if tensor is not None]
    if call.is_reshapable and all(tensor.dim() and tensor.is_contiguous() for tensor in split):
        tensors[:count] = [
            None if t is None else t.view(-1, t.shape[-1]) if fusion.needs_rows else t.view(-1)
            for t in tensors[:count]
        ]
    return [None if tensor is None else tensor.detach() for tensor in tensors]


def _get_compile_key(call: _Call) -> Any:
    fusion, custom = call.body.fusion, call.body.custom
    return custom.definition, getattr(custom.function, "__name__", None), fusion


class CompiledActivate(Function):
    """Runs one generated kernel in forward, and one in a first-order backward."""

    @staticmethod
    def forward(ctx: Any, call: _Call, dim: int | None, split_count: int, *inputs: Any) -> Tensor:
        ctx.function, ctx.dim, ctx.split_count = call, dim, split_count
        ctx.save_for_backward(*inputs)
        flat = _flatten_inputs(call, inputs)
        with mark_evaluation():
            y = generic.run_generated_forward(
                _get_compile_key(call), call.body.evaluate_for_compiler, *flat
            )
        # Detached, because autograd forbids changing a view that a Function returned.
        return y.view(_get_result_shape(call.body.fusion, inputs[0])).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if not generic.can_run_generated_backward(dy):
            return CustomActivate.backward(ctx, dy)
        call, inputs, needs = ctx.function, ctx.saved_tensors, ctx.needs_input_grad[3:]
        call.check_unchanged(dy.device)
        flat = _flatten_inputs(call, inputs, dy)
        with mark_evaluation(), torch.autocast(dy.device.type, enabled=False):
            gradients = generic.run_generated_backward(
                _get_compile_key(call), call.body.evaluate_for_compiler, needs, *flat
            )
        pairs = zip(gradients, inputs, strict=True)
        return None, None, None, *[None if g is None else g.view(x.shape) for g, x in pairs]


class CustomActivationLinear(Function):
    """`linear(hidden, weight, bias)`, which saves the inputs of `hidden` and recomputes it."""

    @staticmethod
    def forward(
        ctx: Any, call: _Call, hidden: Tensor, weight: Tensor, bias: Any, *inputs: Any
    ) -> Tensor:
        ctx.call, ctx.hidden_dtype = call, hidden.dtype
        ctx.save_for_backward(weight, *inputs)
        return F.linear(hidden.to(weight.dtype), weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *inputs), needs = ctx.saved_tensors, ctx.needs_input_grad
        ctx.call.check_unchanged(dy.device)
        rows = dy.reshape(math.prod(dy.shape[:-1]), dy.shape[-1])
        # The recomputed activation is freed before its gradient is allocated.
        dweight = rows.T @ ctx.call.apply(*inputs).reshape(-1, weight.shape[1]).to(weight.dtype)
        dhidden = (dy @ weight).to(ctx.hidden_dtype)
        return None, dhidden, dweight, rows.sum(0) if needs[3] else None, *[None] * len(inputs)


def _get_result_shape(fusion: Fusion, x: Tensor) -> Sequence[int]:
    return (*x.shape[:-1], x.shape[-1] // 2) if fusion.is_packed else x.shape


def _prepare_call(body: _Body, inputs: Sequence[Any]) -> _Call | None:
    """The verified call, or None if autograd must differentiate the function as it runs."""
    x, fusion = inputs[0], body.fusion
    if not generic.can_recompute(*inputs) or x.numel() == 0:
        return None
    if is_hooked_layer(body.custom.function):
        return None
    shape = _get_result_shape(fusion, x)
    with torch.autocast(x.device.type, enabled=False):
        trace = trace_function(body.custom, inputs[body.operand_count :], x, shape)
    properties = verify_function(body.custom, trace, shape)
    if trace.captures_gradient or trace.reads_values or properties.depends_on_grad_mode:
        return None
    dims = [dim for dim in range(x.dim() - fusion.needs_rows) if trace.shape[dim] == 1]
    # As in `recompute`: the outermost dimension that gives small enough blocks.
    block_dim = max(dims, key=lambda dim: min(shape[dim], 32), default=None)
    is_uniform = math.prod(trace.shape) == 1 and len(inputs) == body.operand_count
    return _Call(
        body._replace(copies_input=properties.is_in_place),
        trace,
        block_dim if properties.is_blockwise else None,
        properties.is_blockwise and is_uniform and not trace.captured,
    )


def _evaluate_inline(body: _Body, inputs: Sequence[Any]) -> Tensor:
    if inputs[0].is_meta:
        return body.evaluate(*inputs)
    with torch.autocast(inputs[0].device.type, enabled=False):
        if not generic.can_run_probe():
            return body.evaluate(*inputs)
        with mark_evaluation():
            return body.evaluate(*inputs)


def apply_fusion(
    fusion: Fusion,
    custom: CustomFunction,
    tensors: Sequence[Tensor],
    operands: Sequence[Tensor | None],
    linear: tuple[Tensor, Tensor | None] | None = None,
) -> Tensor:
    """The fusion of `operands`, followed by the `linear` layer's weight and bias if given."""
    body, inputs = _Body(fusion, custom, len(operands)), (*operands, *tensors)
    call = _prepare_call(body, inputs)
    if call is None:
        hidden = _evaluate_inline(body, inputs)
    else:
        # Saving the captured tensors makes autograd detect a write to one before backward.
        inputs = (*inputs, *[tensor.detach() for tensor in call.trace.captured])
        hidden = call.apply(*inputs)
    if linear is None:
        return hidden
    # Unless both operands of the matmul require grad, the unfused form saves no more.
    is_trained = hidden.requires_grad and linear[0].requires_grad
    if call is not None and is_trained and generic.can_recompute(hidden, *linear):
        return CustomActivationLinear.apply(call, hidden, *linear, *inputs)
    return F.linear(hidden.to(linear[0].dtype), *linear)
