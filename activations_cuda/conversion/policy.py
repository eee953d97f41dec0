"""The size thresholds and other conditions under which conversion applies to a call."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn, strided
from torch.func import debug_unwrap

from ..dispatch import backends
from ..dispatch.modes import is_dtensor, needs_pure_operators
from ..ops.checks import is_autocasting
from ..options import FLOATS
from . import torch_private

_BUILTIN_TYPES = (Tensor, nn.Parameter)

# Size thresholds in elements, on a CPU and on other devices. Below them, the Python overhead of a
# call exceeds the gain. `benchmarks/models.py --batch` sets them: by its step times on a CPU, and
# for a GPU by its host times on the stand-in runtime.
#: For a layer that is one kernel in PyTorch too, and for one that is several.
LAYER, COMPOSITE_LAYER = (2**14, 2**24), (2**12, 2**16)
#: For a layer under `torch.func`, where every level runs Python.
TRANSFORMED_LAYER = 2**19, 2**24
#: For opening a scope. A convolution does less work for each element than a transformer's block.
STEP, IMAGE_STEP = (2**18, 2**24), (2**20, 2**24)
#: For opening one inside a step that is small as a whole, as an image generator's last blocks do.
PART_OF_A_SMALL_STEP = 2**20, 2**26
#: For recomputing a tensor.
RECOMPUTED_TENSOR = 2**17, 2**21
#: For a gate under saved-tensor hooks. `use_backend` does not lower it, since a checkpoint's second
#: run may be outside that context.
HOOKED_GATE = 2**18, 2**24

# The most memory that the thresholds may forgo in one step. This bounds how much more memory a
# batch below a threshold needs than a batch above it.
_CPU_BUDGET_BYTES, _GPU_BUDGET_SHARE = 64 * 2**20, 0.03


def is_builtin_tensor(x: Any) -> bool:
    """Whether `x` is a strided `Tensor` or `Parameter`, and not another subclass."""
    return type(x) in _BUILTIN_TYPES and x.layout is strided and not x.is_nested


def has_kernels(x: Tensor) -> bool:
    """Whether there are kernels for `x`, or the user has selected the slower reference."""
    if not (is_builtin_tensor(x) or is_dtensor(x)):
        return False
    has_backend = (
        backends.is_backend_forced() or backends.resolve_backend(None, x.device) != "reference"
    )
    return has_backend and x.dtype in FLOATS


def count_elements(x: Tensor) -> int:
    """The size of `x`, over the whole batch inside `vmap`. Zero if it is symbolic."""
    element_count = debug_unwrap(x).numel()
    return element_count if type(element_count) is int else 0


def get_threshold(x: Tensor, thresholds: tuple[int, int]) -> int:
    """The threshold for the device of `x`. Inside `use_backend` it is zero."""
    return 0 if backends.is_backend_forced() else thresholds[not x.is_cpu]


def reaches_threshold(x: Tensor, thresholds: tuple[int, int], growth: float = 1) -> bool:
    """Whether a tensor `growth` times as large as `x` reaches its device's threshold."""
    return count_elements(x) * growth >= get_threshold(x, thresholds)


@functools.cache
def get_memory_budget(device: torch.device) -> float:
    """The bytes of saved tensors that a step on `device` may spend to avoid Python overhead."""
    if device.type != "cuda":
        return _CPU_BUDGET_BYTES
    return _GPU_BUDGET_SHARE * torch.cuda.get_device_properties(device).total_memory


def can_control_saved_tensors() -> bool:
    """Whether autograd is recording, and no checkpoint or other hook decides what it saves."""
    return torch.is_grad_enabled() and torch_private.can_push_saved_tensor_hooks()


def needs_private_copy() -> bool:
    """Whether to clone a tensor that we save and stock does not, since the caller may modify it.

    A selective checkpoint must see the same operators in both runs.
    """
    return not torch_private.discards_saved_tensors() or needs_pure_operators()


def get_autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype to which autocast narrows `x`, or None if autocast does not apply to it."""
    return torch.get_autocast_dtype(x.device.type) if is_autocasting(x) else None


def set_autocast(x: Tensor, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[Any]:
    """A context in which `get_autocast_dtype(x)` is `dtype`."""
    if get_autocast_dtype(x) == dtype:
        return contextlib.nullcontext()
    return torch.autocast(x.device.type, dtype, enabled=dtype is not None)


def find_functions(names: str, *namespaces: Any) -> list[Any]:
    """The functions with these space-separated `names`, by default in all of torch's namespaces."""
    namespaces = namespaces or (torch, Tensor, nn.functional)
    return [getattr(n, name) for name in names.split() for n in namespaces if hasattr(n, name)]
