"""A tensor in autograd's graph that has no memory until it is materialised.

A lazy operation runs PyTorch's own code down to the dispatcher, so the autograd nodes, views and
version counters are stock's. There its operators are logged instead of run. Materialising replays
the log on real tensors, and assigns each result to the `.data` of its `LazyLogits`.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx.node import map_aggregate

from ...dispatch.modes import is_transformed
from .. import torch_private
from ..policy import find_functions, set_autocast
from ..report import StepStatistics
from .expression import LAZY_OPERATIONS, Expression, apply_operation
from .loss import FUSED_LOSSES, compute_fused_loss
from .weight import WeightSnapshot

_METADATA_FUNCTIONS = set(
    find_functions(
        "size dim ndimension numel nelement stride storage_offset element_size get_device __len__ "
        "is_contiguous is_floating_point is_complex is_inference _is_view"
    )
)
#: The properties that read memory without calling an operator.
_MEMORY_PROPERTIES = {
    *find_functions("__get__ __set__", Tensor.data),
    *find_functions("__get__", Tensor.__cuda_array_interface__),
}
#: These reject a subclass, or would copy its attributes.
_BUILTIN_TENSOR_FUNCTIONS = set(
    find_functions(
        "tolist numpy __array__ __dlpack__ apply_ map_ map2_ __repr__ __format__ __deepcopy__ "
        "__reduce_ex__"
    )
)
_GRADIENT_FUNCTIONS = {
    *find_functions("register_hook retain_grad", Tensor),
    *find_functions("grad backward", torch.autograd),
}
_GET_GRAD_FN = Tensor.grad_fn.__get__  # type: ignore[union-attr]
_PACKAGE = __name__.partition(".")[0]
_NO_MEMORY = (
    "with fuse_loss=True, logits have no memory until they are used, and torch does not report "
    "this access to them: pass logits.detach() instead"
)


class _Step:
    """One logged operator, whose result is `function(parent.result)`."""

    result: Tensor | None = None

    def __init__(self, function: Callable[..., Tensor], parent: Any, meta: Tensor) -> None:
        self.function, self.parent, self.meta = function, parent, meta
        self.tensor: Callable[[], Tensor | None] = lambda: None

    def run(self) -> None:
        self.result = self.function(self.parent.result) if self.parent else self.function()
        self.parent = None
        if (tensor := self.tensor()) is not None:
            with torch_private.disable_subclass_functions():
                with torch_private.disable_python_dispatch():
                    tensor.data = self.result
                vars(tensor).update(step=None, expression=None, node=None)


class LazyLogitsState:
    """The state that all tensors derived from one call of an output layer share."""

    def __init__(self, weight: WeightSnapshot, statistics: StepStatistics) -> None:
        self.weight: Any = weight
        self.statistics = statistics
        self.is_inference = torch.is_inference_mode_enabled()
        self.is_lazy, self.is_logging = True, False
        #: Only the steps that a live tensor depends on are replayed.
        self.log: deque[weakref.ref[_Step]] = deque()
        self.in_place_steps: list[_Step] = []
        #: Collections of hooks. If any is not empty, the gradient must pass through the logits.
        self.hooks: list[Sized] = []

    def add_step(self, function: Callable[..., Tensor], parent: Any, meta: Tensor) -> _Step:
        self.log.append(weakref.ref(step := _Step(function, parent, meta)))
        return step

    def materialize(self, reason: str) -> None:
        if not self.is_lazy:
            return
        weight = self.weight.tensor
        with torch.inference_mode(self.is_inference), torch.no_grad(), set_autocast(weight, None):
            self.weight.check_unchanged()
            if self.weight.substitute:
                self.weight.substitute.save_cast(weight)
            while self.log:
                if step := self.log[0]():
                    step.run()
                    del step.function
                self.log.popleft()
        self.is_lazy, self.weight, self.in_place_steps = False, None, []
        self.statistics.events[f"logits computed for {reason}"] += 1


class LazyLogits(Tensor):
    state: LazyLogitsState
    step: Any
    #: Its value, after `write_count` in-place steps, and its gradient while `node` is its node.
    expression: Expression | None = None
    node: Any = None
    write_count = 0

    @staticmethod
    def __new__(cls: Any, state: LazyLogitsState, step: _Step, device: torch.device) -> Any:
        logits = torch_private.make_wrapper_tensor(cls, step.meta, device, _NO_MEMORY)
        logits.state, logits.step, step.tensor = state, step, weakref.ref(logits)
        return logits

    def set_expression(self, expression: Expression, node: Any = None) -> None:
        with torch_private.disable_subclass_functions():
            self.expression, self.node = expression, node or self.grad_fn
        self.write_count = len(self.state.in_place_steps)

    def _get_expression(self) -> Expression | None:
        """The expression that has this tensor's value and gradient here, if there is one."""
        if self.expression is None or self.write_count != len(self.state.in_place_steps):
            return None
        if not torch.is_grad_enabled():
            return self.expression
        if not self.requires_grad:
            return self.expression.detach()
        node: Any = self.grad_fn
        while _is_deepspeed_callback(node):
            node.set_materialize_grads(False)
            node = node.next_functions[0][0]
        is_current = node is not None and node is self.node and not any(self.state.hooks)
        return self.expression if is_current else None

    def _run_lazily(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`func(*args, **kwargs)`, or None if it needs the values of `self`, which is `args[0]`."""
        state = self.state
        if (expression := self._get_expression()) is None:
            return None
        if func in FUSED_LOSSES:
            factor = state.weight.get_loss_factor()
            with state.weight.save_original():
                loss = compute_fused_loss(expression, func, args, kwargs, state.hooks)
            state.statistics.events["logits fused with a loss"] += loss is not None
            if loss is None or factor is None:
                return loss
            return map_aggregate(loss, lambda x: x * factor)
        if state.is_inference != torch.is_inference_mode_enabled():
            return None
        if (expression := apply_operation(expression, func, args, kwargs)) is None:
            return None
        state.is_logging = True
        try:
            result = func(*args, **kwargs)
        finally:
            state.is_logging = False
        # A call that returns `self` and writes nothing must not replace its expression.
        if state.is_lazy and (result is not self or self._get_expression() is None):
            result.set_expression(expression, self.node if func is Tensor.detach else None)
        return result

    @classmethod
    @torch_private.skip_frame_recursively
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_property = name in ("__get__", "__set__") and func not in _MEMORY_PROPERTIES
        with torch_private.disable_subclass_functions():
            if is_property or func in _METADATA_FUNCTIONS:
                result = func(*args, **kwargs)
                if func == _GET_GRAD_FN and result is not None and not is_compiling():
                    args[0].state.hooks += torch_private.get_hook_dictionaries(result)
                return result
            if func is Tensor.register_hook and _is_sharding_hook(args[1]):
                return func(*args, **kwargs)

            tensors = [*_find_lazy_logits((args, kwargs))]
            has_other_subclass = not {*types} <= {LazyLogits, Tensor, torch.nn.Parameter}
            is_first_only = len(tensors) == 1 and args and tensors[0] is args[0]
            can_defer = func in LAZY_OPERATIONS or func in FUSED_LOSSES
            is_eager = not (is_compiling() or is_transformed())
            if can_defer and is_first_only and is_eager and not has_other_subclass:
                if (result := args[0]._run_lazily(func, args, kwargs)) is not None:
                    return result
                name += ", which cannot fuse with these arguments, hooks or earlier operations"

            for tensor in tensors:
                tensor.state.materialize(name)
                if func in _GRADIENT_FUNCTIONS:
                    tensor.state.hooks.append([func])
            if not (has_other_subclass or _needs_builtin_tensors(func)):
                return func(*args, **kwargs)
            if func in (Tensor.__deepcopy__, Tensor.__reduce_ex__) and args[0].is_leaf:
                return func(args[0].detach().requires_grad_(args[0].requires_grad), *args[1:])
            aliases, kwargs = _map_lazy_logits(torch.ops.aten.alias.default, (args, kwargs))
        result = func(*aliases, **kwargs)
        return args[0] if args and result is aliases[0] else result

    @classmethod
    @torch_private.skip_frame_recursively
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        tensors = [*_find_lazy_logits((args, kwargs))]
        if (
            len(tensors) == 1
            and args
            and tensors[0] is args[0]
            and (state := args[0].state).is_lazy
        ):
            # Autograd detaches an output to save it.
            is_lazy = state.is_logging or func is torch.ops.aten.detach.default
            if is_lazy and (result := args[0]._log_operator(func, args[1:], kwargs)) is not None:
                return result
        for tensor in tensors:
            tensor.state.materialize(func.__name__)
        if any(subclass is not LazyLogits for subclass in types):
            return NotImplemented
        with torch_private.disable_python_dispatch():
            return func(*args, **kwargs)

    def _log_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The lazy result of an operator, or None if it does not return one tensor."""
        meta_args, meta_kwargs = map_aggregate((args, kwargs), _move_to_meta)
        try:
            meta = func(self.step.meta, *meta_args, **meta_kwargs)
        except RuntimeError:  # A dispatch mode may read values during a lazy operation.
            return None
        if not isinstance(meta, Tensor):
            return None
        args = [x.detach().clone() if isinstance(x, Tensor) else x for x in args]
        step = self.state.add_step(lambda x: func(x, *args, **kwargs), self.step, meta)
        if meta is not self.step.meta:
            return LazyLogits(self.state, step, self.device)
        if torch_private.is_mutating_operator(func):
            self.state.in_place_steps.append(step)
        return self


def _needs_builtin_tensors(func: Any) -> bool:
    """Whether `func` must get a plain view of materialised logits, instead of the subclass."""
    if func in _BUILTIN_TENSOR_FUNCTIONS or str(getattr(func, "__module__", "")).startswith(
        _PACKAGE
    ):
        return True
    # In inference mode, the dispatcher records no views inside a subclass's composite operators.
    modifies_self = func in _GRADIENT_FUNCTIONS or getattr(func, "__name__", "").endswith("_")
    return torch.is_inference_mode_enabled() and not modifies_self


def _move_to_meta(x: Any) -> Any:
    if isinstance(x, torch.device):
        return torch.device("meta")
    return x.to("meta") if isinstance(x, Tensor) else x


def _find_lazy_logits(value: Any) -> Iterator[LazyLogits]:
    if isinstance(value, LazyLogits):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _find_lazy_logits(item)


def _map_lazy_logits(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Containers without lazy logits, such as the memo of `deepcopy`, remain the same objects."""
    if isinstance(value, LazyLogits):
        return function(value)
    if next(_find_lazy_logits(value), None) is None:
        return value
    if isinstance(value, dict):
        return {key: _map_lazy_logits(function, item) for key, item in value.items()}
    return type(value)(_map_lazy_logits(function, item) for item in value)


def _is_sharding_hook(hook: Any) -> bool:
    """These hooks signal the start of backward, and accept an undefined gradient."""
    module_name = str(getattr(getattr(hook, "func", hook), "__module__", ""))
    return module_name.startswith(("torch.distributed.fsdp", "deepspeed."))


def _is_deepspeed_callback(node: Any) -> bool:
    """ZeRO-3 passes each module's output through this identity, to gather weights in backward."""
    return type(node).__name__ == "PreBackwardFunctionForModuleBackward"
