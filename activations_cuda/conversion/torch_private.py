"""Every private name of torch that conversion uses.

There are no fallbacks. If `MISSING` is not empty, `convert` converts nothing and reports the names.
"""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.modules import module as torch_module

#: The required names that this release of torch lacks.
MISSING: list[str] = []


def _require_name(path: str, root: Any = torch) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), root)
    except AttributeError:
        MISSING.append(path)
        return None


#: The method that `nn.Module.__call__` delegates to, and the one that `nn.DataParallel` copies by.
CALL, REPLICATE = "_call_impl", "_replicate_for_data_parallel"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [f"_global{name}" for name in _HOOKS]
for _name in (REPLICATE, *_HOOKS):
    _require_name(_name, nn.Module())
for _name in _GLOBAL_HOOKS:
    _require_name(_name, torch_module)
for _name in ("_version", "_base"):
    _require_name(_name, Tensor)

#: Calls a module as `nn.Module` does, hooks included.
call_module = _require_name(f"nn.Module.{CALL}")
#: `F.linear`, even if a library has replaced that attribute.
builtin_linear = _require_name("_C._nn.linear")
ConvNd = _require_name("nn.modules.conv._ConvNd")
disable_functions = _require_name("_C.DisableTorchFunction")
disable_subclass_functions = _require_name("_C.DisableTorchFunctionSubclass")
disable_python_dispatch = _require_name("_C._DisableTorchDispatch")
_is_forward_grad_enabled = _require_name("_C._is_fwd_grad_enabled")
#: Identifies the running backward pass.
get_graph_task_id = _require_name("_C._current_graph_task_id")
_get_storage_use_count = _require_name("_C._storage_Use_Count")
_get_saved_tensor_hooks = _require_name("_C._autograd._top_saved_tensors_default_hooks")
_allows_saved_tensor_hooks = _require_name("_C._autograd._saved_tensors_hooks_is_enabled")
#: Registers a callback for the end of the running backward pass.
queue_callback = _require_name("autograd.Variable._execution_engine.queue_callback")
_make_wrapper_subclass = _require_name("Tensor._make_wrapper_subclass")
_forbid_mutable_data_ptr = _require_name("_C._set_throw_on_mutable_data_ptr")
#: Only CUDA builds of torch have this one.
_forbid_data_ptr = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
_OpOverload, _OpOverloadPacket = (
    _require_name("_ops.OpOverload"),
    _require_name("_ops.OpOverloadPacket"),
)
_get_frame_callback = _require_name("_C._dynamo.eval_frame.get_eval_frame_callback")
_set_frame_strategy = _require_name("_C._dynamo.eval_frame.set_code_exec_strategy")
_FrameStrategy = _require_name("_C._dynamo.eval_frame._FrameExecStrategy")
_FrameAction = _require_name("_C._dynamo.eval_frame._FrameAction")

#: How often a tensor, or a view of it, has been modified in place.
get_version: Callable[[Tensor], int] = attrgetter("_version")
#: The tensor that this one is a view of, if any.
get_view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
_get_hooks, _get_global_hooks = attrgetter(*_HOOKS), attrgetter(*_GLOBAL_HOOKS)


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook, its own or a global one, runs when `module` is called."""
    return any(_get_hooks(module)) or any(_get_global_hooks(torch_module))


def skip_frame[Function: Callable[..., Any]](
    function: Function, recursive: bool = False
) -> Function:
    """Dynamo may inline `function`, but starts no graph at it: all callers would share a cache."""
    if not MISSING:
        callees = _FrameAction.SKIP if recursive else _FrameAction.DEFAULT
        _set_frame_strategy(function.__code__, _FrameStrategy(_FrameAction.SKIP, callees))
    return function


def skip_frame_recursively[Function: Callable[..., Any]](function: Function) -> Function:
    """Dynamo starts no graph at `function`, nor at any function that it calls."""
    return skip_frame(function, recursive=True)


@skip_frame
def is_compiler_active() -> bool:
    """Whether `torch.compile` will compile the functions that the caller calls."""
    return _get_frame_callback() is not None


def mark_constant[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@mark_constant
def allows_graph_break() -> bool:
    """While Dynamo traces, whether a graph break is permitted. `fullgraph=True` forbids one."""
    translator = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return not (translator.one_graph or torch._dynamo.utils._get_error_on_graph_break())


def can_push_saved_tensor_hooks() -> bool:
    """Whether saved-tensor hooks are allowed here, and none are active."""
    return _get_saved_tensor_hooks(True) is None and _allows_saved_tensor_hooks()


def get_saved_tensor_hooks() -> Any:
    """The innermost pack and unpack hooks, or None."""
    return _get_saved_tensor_hooks(True)


def discards_saved_tensors() -> bool:
    """Whether this is the first run of a non-reentrant checkpoint, which reads no saved value.

    If torch renames that hook, this is False, which costs only copies.
    """
    hooks = get_saved_tensor_hooks()
    name = getattr(hooks and hooks[0], "__qualname__", None)
    return name == "_checkpoint_hook.__init__.<locals>.pack_hook"


def is_in_backward() -> bool:
    return get_graph_task_id() != -1


def is_in_custom_function() -> bool:
    """A Function's `forward` disables both modes of AD, where `no_grad` disables only one."""
    return not (_is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def count_tensors(storage: UntypedStorage) -> int:
    """The number of tensors that use `storage`. Its Python object holds one more reference."""
    return _get_storage_use_count(storage._cdata) - 1


def get_batch_statistics(y: Tensor) -> tuple[Tensor, Tensor] | None:
    """The mean and inverse standard deviation of the batch norm that returned `y`."""
    node: Any = y.grad_fn
    if node.name() not in ("NativeBatchNormBackward0", "CudnnBatchNormBackward0"):
        return None
    return node._saved_result1, node._saved_result2


def get_copy_source_edge(x: Tensor) -> tuple[Any, int] | None:
    """If `x` is a cast or a clone, the graph edge of the original."""
    node: Any = x.grad_fn
    if type(node).__name__ == "UnsafeViewBackward0":  # From `reshape`.
        node = node.next_functions[0][0]
    is_copy = type(node).__name__ in ("ToCopyBackward0", "CloneBackward0")
    return node.next_functions[0] if is_copy else None


def get_hook_dictionaries(node: Any) -> list[dict[int, Any]]:
    """The live dictionaries of an autograd node's pre-hooks and post-hooks."""
    with node.register_prehook(id) as first, node.register_hook(id) as second:
        return [first.hooks_dict_ref(), second.hooks_dict_ref()]


def is_fsdp_managed(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def make_wrapper_tensor(subclass: Any, meta: Tensor, device: torch.device, error: str) -> Any:
    """A tensor with the dtype and layout of `meta`, and no memory. Its data pointer raises."""
    layout = {"strides": meta.stride(), "storage_offset": meta.storage_offset()}
    tensor = _make_wrapper_subclass(subclass, meta.shape, dtype=meta.dtype, device=device, **layout)
    _forbid_mutable_data_ptr(tensor)
    if _forbid_data_ptr is not None:
        with disable_subclass_functions():
            _forbid_data_ptr(tensor.untyped_storage()._cdata, error)
    return tensor


def is_mutating_operator(func: Any) -> bool:
    """Whether `func` is from `torch.ops`, and may write to an argument."""
    if isinstance(func, _OpOverloadPacket):
        return any(schema.is_mutable for schema in func._schemas.values())
    return isinstance(func, _OpOverload) and func._schema.is_mutable
