"""Routes for a function that has no kernel of ours, and whose derivative comes from autograd."""

import contextlib
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .modes import is_eager, is_first_order, is_plain
from .torch_private import assume_constant_result, functorch_active, has_storage

#: Without it, a kernel that is first compiled for a small input never uses more than one thread.
_INDUCTOR_OPTIONS: dict[str, Any] = {"cpp.dynamic_threads": True}
#: In torch 2.11, `assume_constant_result` rejects a module as an argument.
_TAKES_CONSTANT_MODULES = torch.__version__ >= "2.16"
_module_locks: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def can_recompute(x: Tensor, *others: Tensor | None) -> bool:
    """Whether an `autograd.Function` may run Python code on these tensors, and on samples."""
    return is_eager(x) and all(t is None or (is_plain(t) and has_storage(t)) for t in (x, *others))


def can_run_probe() -> bool:
    """Whether code may create real tensors and read their values."""
    return not is_dynamo_compiling()


def lock_module(module: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Excludes other threads, since `functional_call` swaps the tensors of `module` in place."""
    if is_dynamo_compiling():
        return contextlib.nullcontext()
    return _module_locks.setdefault(module, threading.RLock())


def get_static_shape(x: Tensor) -> tuple[int, ...]:
    """The shape of `x` as integers. Under `torch.compile`, the graph is specialized to them."""
    return tuple([operator.index(size) for size in x.shape])


def can_run_generated_backward(dy: Tensor) -> bool:
    """It cannot be differentiated or batched, nor traced under saved-tensor hooks."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are active"):
            pass
    except RuntimeError:
        return False
    return is_first_order(dy)


def run_isolated[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls `function` in a new thread, which has none of the caller's modes, hooks or transforms.

    A checkpoint would otherwise see its operators in one of its two runs only.
    """
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments).result()


@assume_constant_result
def _run_constant(function: Callable[..., None], *arguments: Any) -> None:
    run_isolated(function, *arguments)


def run_untraced(function: Callable[..., None], *arguments: Any) -> None:
    """`run_isolated`, which `torch.compile` calls once while it traces, or else between graphs."""
    if is_dynamo_compiling() and not _TAKES_CONSTANT_MODULES:
        torch.compiler.disable(run_isolated)(function, *arguments)
    else:
        _run_constant(function, *arguments)


def hide_saved_tensors() -> Any:
    """A context whose temporary autograd graph bypasses the caller's saved-tensor hooks."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def differentiate_function(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The derivative of the elementwise `function`, differentiable in its parameters too."""
    if functorch_active() or is_dynamo_compiling():
        return torch.func.grad(lambda x: function(x).sum())(x)
    create_graph = torch.is_grad_enabled()
    hooks = contextlib.nullcontext() if create_graph else hide_saved_tensors()
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        alias = (x if create_graph else x.detach()).clone().requires_grad_()
        total = function(alias).sum()
        if not total.requires_grad:
            return torch.zeros_like(x)
        (derivative,) = torch.autograd.grad(
            total, alias, create_graph=create_graph, materialize_grads=True
        )
    return derivative


def _compute_value(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    return function(*inputs)


def _compute_vjp(
    function: Callable[..., Tensor], indices: Sequence[int], dy: Tensor, *inputs: Any
) -> Sequence[Tensor]:
    def call_with(*variables: Tensor) -> Tensor:
        arguments = list(inputs)
        for index, variable in zip(indices, variables, strict=True):
            arguments[index] = variable
        return function(*arguments)

    return torch.func.vjp(call_with, *[inputs[index] for index in indices])[1](dy)


@functools.lru_cache(256)
def _compile_template(template: Any, key: Hashable) -> Callable[..., Any]:
    """Dynamo limits the recompilations of a code object, so each `key` gets a copy of its own."""
    function = FunctionType(template.__code__.replace(), template.__globals__)
    return torch.compile(function, dynamic=True, options=_INDUCTOR_OPTIONS)


def _describe_inputs(inputs: Sequence[Tensor | None]) -> Hashable:
    return tuple(None if x is None else (x.dtype, x.device, x.dim()) for x in inputs)


def run_generated_forward(
    key: Hashable, function: Callable[..., Tensor], *inputs: Tensor | None
) -> Tensor:
    """`function(*inputs)` as one kernel. Functions with equal `key` share compiled code."""
    return _compile_template(_compute_value, (key, _describe_inputs(inputs)))(function, *inputs)


def run_generated_backward(
    key: Hashable, function: Callable[..., Tensor], needs: Sequence[bool], dy: Tensor, *inputs: Any
) -> list[Tensor | None]:
    """The gradients of `function(*inputs)` that `needs` selects, as one kernel."""
    indices = tuple(index for index, need in enumerate(needs) if need)
    compiled = _compile_template(_compute_vjp, (key, indices, _describe_inputs(inputs)))
    gradients = iter(compiled(function, indices, dy, *inputs))
    return [next(gradients) if need else None for need in needs]
