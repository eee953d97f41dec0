"""The `TorchFunctionMode` under which a converted module runs, and the rule for each function."""

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ...dispatch.modes import is_transformed
from ...ops.parametric.functional import activate_learned, prelu
from ...ops.pointwise import catalog
from ...ops.pointwise import functional as pointwise
from .. import torch_private
from ..layers import elementwise
from ..policy import can_control_saved_tensors, find_functions, is_builtin_tensor
from ..sigmoid_tanh import apply_sigmoid_or_tanh
from . import rules
from .recorder import Recorder

Rule = Callable[..., Any]


def _expose_arguments(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    for x in flatten_tensors(*args, *kwargs.values()):
        recorder.expose_storage(x.untyped_storage())
    return func(*args, **kwargs)


def _mark_hooked(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (metadata := recorder.find_metadata(args[0])) and metadata.gate:
        metadata.gate[0].is_hooked = True
    return func(*args, **kwargs)


def flatten_tensors(*values: Any) -> list[Tensor]:
    groups = (value if isinstance(value, list | tuple) else (value,) for value in values)
    return [x for group in groups for x in group if is_builtin_tensor(x)]


#: These give write access to a tensor's memory without incrementing its version counter.
_EXPOSING_FUNCTIONS = [
    *find_functions("numpy __array__ __dlpack__ data_ptr storage untyped_storage", Tensor),
    *find_functions("apply_ map_ map2_ unsafe_chunk unsafe_split unsafe_split_with_sizes"),
    *find_functions("__get__ __set__", Tensor.data),
    *find_functions("__get__", Tensor.__cuda_array_interface__),
]
_HOOK_FUNCTIONS = [
    *find_functions("register_hook retain_grad"),
    *find_functions("__get__", Tensor.grad_fn),
]
#: Their backward is smooth in what they save, or reads only its shape.
_SMOOTH_FUNCTIONS = find_functions(
    "linear bilinear matmul __matmul__ __rmatmul__ mm bmm addmm baddbmm einsum grouped_mm "
    "_grouped_mm conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d "
    "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d "
    "adaptive_avg_pool2d adaptive_avg_pool3d interpolate pad instance_norm"
)
#: Common functions that save nothing. They are listed only to reduce host time.
_IGNORED_FUNCTIONS = find_functions(
    "size dim numel view reshape transpose permute flatten unflatten unsqueeze squeeze expand "
    "chunk split unbind cat stack neg __neg__ mean sum is_floating_point"
)
_IN_PLACE_OPERATORS = {
    "__setitem__",
    *(f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")),
}


def _create_rule_table() -> dict[Any, Rule | None]:
    replay, activation = rules.create_replay_rule, rules.create_activation_rule
    groups: list[tuple[list[Any], Rule | None]] = [
        (_IGNORED_FUNCTIONS, None),
        (_EXPOSING_FUNCTIONS, _expose_arguments),
        (_HOOK_FUNCTIONS, _mark_hooked),
        (_SMOOTH_FUNCTIONS, functools.partial(rules.run_consumer, exact=False)),
        (find_functions("softmax scaled_dot_product_attention"), rules.run_saving_output),
        ([apply_sigmoid_or_tanh], rules.run_saving_output),
        (find_functions("sigmoid tanh"), rules.run_sigmoid_or_tanh),
        (find_functions("mul __mul__ __rmul__"), rules.run_product_or_gate),
        (find_functions("mul_ __imul__"), rules.run_product),
        (find_functions("square"), replay("products")),
        (find_functions("add add_ __add__ __radd__ __iadd__"), rules.run_sum),
        ([Tensor.__getitem__], rules.run_indexing),
        (
            find_functions("to type_as float double half bfloat16 contiguous clone", Tensor),
            rules.run_copy,
        ),
        ([F.layer_norm, F.group_norm, F.rms_norm], replay("norm outputs")),
        ([F.batch_norm], rules.run_batch_norm),
        ([F.cross_entropy], rules.run_cross_entropy),
        ([F.dropout], rules.run_dropout),
        ([rules.call_consumer], rules.run_consumer_call),
        # Backward may select another backend for these.
        ([F.prelu, prelu, activate_learned], replay("activations", exact=False)),
        ([elementwise.apply_recomputed], elementwise.run_rule),
        ([pointwise.activate], rules.run_our_activation),
    ]
    for function, (name, inplace) in catalog.STOCK_FUNCTIONS.items():
        if name != "tanhshrink":  # Stock's does not save its input, and ours does.
            groups.append(([function], activation(name, inplace=inplace)))
    return {function: rule for functions, rule in groups for function in functions}


_RULES = _create_rule_table()


@functools.lru_cache(1024)
@torch_private.skip_frame_recursively
def _classify_function(func: Any) -> tuple[Rule | None, bool]:
    """The rule of `func`, and whether it modifies its first argument."""
    name = getattr(func, "__name__", "")
    is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    if func in _RULES:
        return _RULES[func], is_in_place
    # Autograd sets a view's hooks while it holds the view's lock, which reading `grad_fn` takes.
    if name in ("__get__", "__set__"):
        return None, False
    # Collectives and other libraries' operators write without incrementing a version counter.
    is_collective = str(getattr(func, "__module__", "")).startswith("torch.distributed")
    is_exposing = is_collective or torch_private.is_mutating_operator(func)
    return _expose_arguments if is_exposing else rules.run_consumer, is_in_place


def is_exposing(func: Any) -> bool:
    """Whether `func` permits a write that increments no version counter."""
    return _classify_function(func)[0] is _expose_arguments


def is_hooking(func: Any) -> bool:
    """Whether `func` lets user code observe its argument's gradient."""
    return _classify_function(func)[0] is _mark_hooked


class Scope(Recorder, TorchFunctionMode):
    """User code runs unmodified. Only the kernel of a call changes, and what autograd saves."""

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        with torch_private.disable_functions():
            self.close()

    @torch_private.skip_frame
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        rule, is_in_place = _classify_function(func)
        if (rule is None and "out" not in kwargs) or torch_private.is_compiler_active():
            return func(*args, **kwargs)
        is_in_place = (
            is_in_place or kwargs.get("inplace") or (func is pointwise.activate and args[2])
        )
        outputs = args[0] if is_in_place and args else kwargs.get("out")
        is_observer = rule is _expose_arguments or rule is _mark_hooked
        has_rule = is_observer or (
            any(map(self.is_candidate, (*args, *kwargs.values()))) and can_control_saved_tensors()
        )
        if (outputs is None and not has_rule) or is_compiling() or is_transformed():
            return func(*args, **kwargs)
        for x in () if outputs is None else flatten_tensors(outputs):
            self.prepare_write(x)
        if not (is_observer or (args and is_builtin_tensor(args[0]))):
            rule = rules.run_consumer
        try:
            return rule(self, func, args, kwargs) if rule and has_rule else func(*args, **kwargs)
        finally:
            self.end_call()
