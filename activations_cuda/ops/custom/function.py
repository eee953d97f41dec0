"""A user's callable as a pure function of its input and its parameters."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...dispatch import generic
from ...options import compute_dtype
from ..parametric.functional import prelu
from ..pointwise import catalog


class _ThreadState(threading.local):
    is_evaluating = False


_state = _ThreadState()


def is_evaluating() -> bool:
    """Whether a module that is called now gets a sample or a block, and not the model's tensor."""
    return _state.is_evaluating


@contextlib.contextmanager
def mark_evaluation() -> Iterator[None]:
    previous, _state.is_evaluating = _state.is_evaluating, True
    try:
        yield
    finally:
        _state.is_evaluating = previous


def attach_to_graph(y: Tensor, x: Tensor) -> Tensor:
    """`y`, with a zero derivative in `x` if autograd would otherwise find no path to it."""
    if x.requires_grad and torch.is_grad_enabled() and not y.requires_grad:
        return torch.where(x.new_zeros((), dtype=torch.bool), x, y)
    return y


def is_custom_layer(function: Any) -> bool:
    return hasattr(function, "as_custom_function") and catalog.has_library_forward(function)


def get_label(function: Any) -> str:
    """A short name for a callable, for plots, tables and error messages."""
    if isinstance(function, functools.partial):
        return get_label(function.func)
    if is_custom_layer(function):
        return get_label(function.function)
    return getattr(function, "__name__", type(function).__name__).strip("<>")


class CustomFunction(NamedTuple):
    """A callable, and the names under which it takes each of its tensors."""

    function: Callable[..., Any]
    #: The first tensors are keyword arguments.
    keyword_names: tuple[str, ...] = ()
    #: The others replace the parameters and buffers of a module.
    state_names: tuple[str, ...] = ()
    is_compiled: bool = False

    @property
    def definition(self) -> Any:
        """What all instances of one module class, or all closures of one `def`, have in common."""
        function = self.function
        while isinstance(function, functools.partial):
            function = function.func
        return getattr(function, "__code__", type(function))

    def call(self, x: Tensor, *tensors: Tensor) -> Any:
        """The callable's own result for `x`. The caller has cast `x` to its compute type."""
        values = [t.to(x.dtype) if t.is_floating_point() else t for t in tensors]
        keywords = dict(zip(self.keyword_names, values, strict=False))
        if not self.state_names:
            return self.function(x, **keywords)
        values = values[len(self.keyword_names) :]
        state = dict(zip(self.state_names, values, strict=True))
        module: Any = self.function
        with generic.lock_module(module):
            y = torch.func.functional_call(module, state, (x,), keywords)
        # `functional_call` stores a reassigned buffer in `state`, where the update would be lost.
        for name, value in zip(self.state_names, values, strict=True):
            if state[name] is not value:
                raise ValueError(
                    f"activation must not modify its state, but {get_label(self.function)} "
                    f"assigns to {name}"
                )
        return y

    def evaluate(self, x: Tensor, tensors: Any, copies_input: bool = True) -> Tensor:
        """The result in the compute type of `x`. An in-place callable needs `copies_input`."""
        wide = x.to(compute_dtype(x.dtype))
        y = self.call(wide.clone() if copies_input else wide, *tensors)
        if x.dim() == 0:  # A parameter of shape [1] adds a dimension.
            y = y.reshape(())
        return attach_to_graph(y.to(wide.dtype), wide)


def resolve_custom(
    function: Any, keywords: dict[str, Tensor] | None = None, is_compiled: bool = False
) -> tuple[CustomFunction, list[Tensor]]:
    """`function` and its tensors, in the order in which `CustomFunction.call` takes them."""
    keywords, state = keywords or {}, {}
    is_hooked = catalog.is_hooked_layer(function)
    if not keywords and not is_hooked and is_custom_layer(function):
        custom, tensors = function.as_custom_function()
        return custom._replace(is_compiled=is_compiled or custom.is_compiled), tensors
    if isinstance(function, nn.PReLU) and not is_hooked and catalog.has_library_forward(function):
        function, keywords = prelu, {"weight": function.weight, **keywords}
    elif isinstance(function, nn.Module):
        with generic.lock_module(function):
            state = dict([*function.named_parameters(), *function.named_buffers()])
    custom = CustomFunction(function, tuple(keywords), tuple(state), is_compiled)
    return custom, [*keywords.values(), *state.values()]
