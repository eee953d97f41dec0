"""Every private name of torch that the package uses, except those of conversion/torch_private.py.

A release of torch may drop any of them. Each is looked up once, here, and has a fallback that is
correct but slower. `MISSING` lists the fallbacks in use, for a test to report.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils import _python_dispatch

#: torch documents this class under a private module's name. It has no fallback.
TorchDispatchMode = _python_dispatch.TorchDispatchMode

#: The names that were looked up, and those of them that this release of torch lacks.
NAMES: list[str] = []
MISSING: list[str] = []


def _find(path: str, fallback: Any = None, root: Any = torch) -> Any:
    NAMES.append(path)
    try:
        return functools.reduce(getattr, path.split("."), root)
    except AttributeError:
        MISSING.append(path)
        return fallback


def _has(*paths: str, root: Any = torch) -> bool:
    missing_count = len(MISSING)
    for path in paths:
        _find(path, root=root)
    return len(MISSING) == missing_count


#: Whether a `torch.func` transform is running. The fallback sends every call to the reference.
functorch_active: Callable[[], bool] = _find("_C._are_functorch_transforms_active", lambda: True)
#: How many `TorchDispatchMode`s are active. The fallback sends every kernel through its operator.
dispatch_modes: Callable[[], int] = _find("_C._len_torch_dispatch_stack", lambda: 1)
#: The active `TorchDispatchMode`s. The fallback lets selective checkpointing see inside a head.
dispatch_mode_stack: Callable[[], list[Any]] = _find(
    "utils._python_dispatch._get_current_dispatch_mode_stack", list
)
#: False for the gradients of `is_grads_batched`. The fallback sends backward to the reference.
has_storage: Callable[[Tensor], bool] = _find("_C._has_storage", lambda tensor: False)
#: `torch.jit.is_tracing` without its two Python frames, for eager calls only.
is_jit_tracing: Callable[[], bool] = _find("_C._is_tracing", lambda: torch.jit.is_tracing())
disable_functorch = _find("_C._DisableFuncTorch", contextlib.nullcontext)
#: The base class of torch's losses that take class weights.
WeightedLoss: Any = nn.CrossEntropyLoss.__base__
#: The base classes of convolutions, and of batch and instance norms.
ConvNd: Any = _find("nn.modules.conv._ConvNd", (nn.Conv1d, nn.Conv2d, nn.Conv3d))
NormBase: Any = _find("nn.modules.batchnorm._NormBase", (nn.BatchNorm1d, nn.BatchNorm2d))

# What runs an operation's rules under `torch.func`. Without any one of them, the reference runs.
_missing_count = len(MISSING)
SingleLevelFunction: Any = _find("autograd.function._SingleLevelFunction", torch.autograd.Function)
allows_single_level = _find("_C._functorch.get_single_level_autograd_function_allowed")
allow_single_level = _find("_C._functorch.set_single_level_autograd_function_allowed")
current_level = _find("_C._functorch.current_level")
unwrap_batched = _find("_C._functorch._unwrap_batched")
add_batch_dim = _find("_C._functorch._add_batch_dim")
_exclude_keys, _KeySet = _find("_C._ExcludeDispatchKeyGuard"), _find("_C.DispatchKeySet")
_BATCHED = _find("_C.DispatchKey.FuncTorchBatched")
below_autograd = _find("_C._AutoDispatchBelowAutograd")
is_forward_grad_enabled = _find("_C._is_fwd_grad_enabled")
set_forward_grad_enabled = _find("_C._set_fwd_grad_enabled")
set_grad_enabled = _find("_C._set_grad_enabled")
CAN_TRANSFORM = len(MISSING) == _missing_count and _has("_C._are_functorch_transforms_active")
below_vmap: Any = functools.partial(_exclude_keys, _KeySet(_BATCHED)) if CAN_TRANSFORM else None

_HAS_FORWARD_AD_LEVEL = _has("autograd.forward_ad._current_level")
_HAS_VIEW_RECORDS = _has(
    "Tensor._base", "_C._autograd._get_creation_meta", "_C._autograd.CreationMeta.DEFAULT"
)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_HAS_HOOKS = _has(*_HOOKS, root=nn.Module()) & _has(
    *[f"_global{name}" for name in _HOOKS], root=torch_module
)
# Before torch 2.14, Dynamo takes `is_exporting()` to be always true.
_READS_EXPORT_FLAG = torch.__version__ < "2.14" and _has("compiler._is_exporting_flag")


def forward_ad_active() -> bool:
    """Whether a tensor may carry a forward-mode tangent."""
    return not _HAS_FORWARD_AD_LEVEL or forward_ad._current_level >= 0


#: `torch.compiler.is_exporting`, which is right under `torch.compile` too.
is_exporting: Callable[[], bool] = (
    (lambda: torch.compiler._is_exporting_flag)  # type: ignore[attr-defined]
    if _READS_EXPORT_FLAG
    else torch.compiler.is_exporting
)


def view_base(x: Tensor) -> Tensor | None:
    """The tensor that `x` is a view of, if it is known to be one."""
    return x._base if _HAS_VIEW_RECORDS else None


def autograd_allows_in_place(x: Tensor) -> bool:
    """Whether autograd will accept a write to `x`, which requires grad."""
    if not _HAS_VIEW_RECORDS:
        return False
    if x._base is None:
        return not x.is_leaf
    records = torch._C._autograd
    return not x._base.is_leaf and records._get_creation_meta(x) == records.CreationMeta.DEFAULT


_PACKAGE = __name__.partition(".")[0] + "."


def has_hooks(module: nn.Module) -> bool:
    """Whether any hook, its own or a global one, may run when this module is called."""
    return not _HAS_HOOKS or bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def is_compiled(module: nn.Module) -> bool:
    """Whether it is the result of `torch.compile`, or its `compile` method has been called."""
    is_wrapper = "_orig_mod" in dict(module.named_children())
    return is_wrapper or bool(getattr(module, "_compiled_call_impl", None))


def has_user_hooks(module: nn.Module) -> bool:
    """Whether this module has a hook of its own that this package, as in `monitor`, did not add."""
    if not _HAS_HOOKS:
        return True
    forward = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    is_ours = [str(getattr(hook, "__module__", "")).startswith(_PACKAGE) for hook in forward]
    return not all(is_ours) or bool(module._backward_hooks or module._backward_pre_hooks)


def bound_call(operator: Any) -> Callable[..., Any]:
    """A call straight into the dispatcher, which is much quicker than `OpOverload.__call__`."""
    boxed, handle = _find("_C._dispatch_call_boxed"), _find("_handle", root=operator)
    return operator if boxed is None or handle is None else functools.partial(boxed, handle)


def get_direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its Python, which handles only the tensors of `torch.func`."""
    if SingleLevelFunction is torch.autograd.Function:
        return function.apply
    return super(torch.autograd.Function, function).apply


def assume_constant_result[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
