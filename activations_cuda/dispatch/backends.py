"""Selects the backend for a device and for the tensors of a call."""

import contextlib
import functools
import importlib.util
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from ..options import FLOATS
from . import native
from .modes import can_transform, is_plain, is_transformed, needs_pure_operators
from .registry import REFERENCE, kernels
from .torch_private import (
    assume_constant_result,
    forward_ad_active,
    functorch_active,
    has_storage,
    is_exporting,
    is_jit_tracing,
)

NAMES = ("native", "triton", REFERENCE)
_CPU = torch.device("cpu")


class _Choice:
    """The backend that the user named, if any. Each `use_backend` block has its own."""

    def __init__(self, name: str | None) -> None:
        self.name = name
        self.allows_native = name in (None, "native")


def _check_name(name: str, argument: str) -> str:
    if name not in NAMES:
        raise ValueError(f"{argument} must be one of {', '.join(NAMES)}; got {name!r}")
    return name


_DEFAULT = os.environ.get("ACTIVATIONS_CUDA_BACKEND")
#: The default, then the blocks that are open in any thread. The last one applies.
choices = [_Choice(_check_name(_DEFAULT, "ACTIVATIONS_CUDA_BACKEND") if _DEFAULT else None)]


def get_unavailable_reason(name: str, device: torch.device) -> str | None:
    """Why a backend cannot run on `device`, or None once it is loaded and can."""
    if name == REFERENCE:
        return None
    if device.type not in ("cpu", "cuda"):
        return f"it has no kernels for {device.type}"
    if name == "native":
        return native.get_unavailable_reason(device)
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        return "it runs on a CPU only under TRITON_INTERPRET=1"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed: `pip install triton`"
    return _probe_triton(device)


@functools.cache
def _probe_triton(device: torch.device) -> str | None:
    """Only a launch shows whether Triton has all it needs, which includes a C compiler."""
    try:
        probe = torch.empty(int(device.type == "cuda"), device=device, dtype=torch.float32)
        kernels.activate_("triton", probe, "relu")
    except Exception as error:
        return f"Triton does not run on {device} ({error})"
    return None


def _list_devices() -> list[torch.device]:
    return [_CPU, *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]


def _require_backend(name: str) -> None:
    reasons = []
    for device in _list_devices():
        if (reason := get_unavailable_reason(name, device)) is None:
            return
        reasons.append(f"on {device}, {reason}")
    raise RuntimeError(f"the {name!r} backend is absent: {'; '.join(reasons)}")


@functools.cache
def _resolve_backend(forced: str | None, device: torch.device) -> str:
    if forced is not None:
        _require_backend(forced)
    if (reason := get_unavailable_reason(forced or "native", device)) is None:
        return forced or "native"
    if device.type != "cuda" and (forced or device.type != "cpu"):
        return REFERENCE
    name = REFERENCE
    if not forced and device.type == "cuda":
        if (triton_reason := get_unavailable_reason("triton", device)) is None:
            name = "triton"
        else:
            reason = f"{reason}. {triton_reason}"
    warnings.warn(
        f"activations_cuda serves {device} with its {name} backend. {reason}", stacklevel=2
    )
    return name


@assume_constant_result
def resolve_backend(forced: str | None, device: torch.device) -> str:
    """The backend for a device, given the user's choice if any."""
    return _resolve_backend(forced, device)


def select_backend(x: Tensor, *others: Tensor | None) -> str:
    """The backend for a call on `x` and `others`. Under a transform it is the reference."""
    if not is_plain(x) or x.dtype not in FLOATS or is_transformed():
        return REFERENCE
    for other in others:
        if other is not None and not is_plain(other):
            return REFERENCE
    resolve = resolve_backend if is_dynamo_compiling() else _resolve_backend
    return resolve(choices[-1].name, _CPU if x.is_cpu else x.device)


def select_eager_backend(inputs: Sequence[Any]) -> tuple[str | None, bool]:
    """`select_backend` and `needs_grad` in one pass, for an eager call on kernels.

    The backend is None for any other call.
    """
    if is_dynamo_compiling() or functorch_active() or forward_ad_active():
        return None, False
    x, requires_grad, is_grad_enabled = inputs[0], False, torch.is_grad_enabled()
    if is_exporting() or is_jit_tracing() or x.dtype not in FLOATS:
        return None, False
    for tensor in inputs:
        if tensor is not None:
            kind = type(tensor)
            if not (kind is Tensor or kind is Parameter or is_plain(tensor)):
                return None, False
            if tensor.layout is not torch.strided or tensor.is_nested:
                return None, False
            if is_grad_enabled and tensor.requires_grad:
                if not has_storage(tensor):  # It has outlived a transform, and needs unwrapping.
                    return None, False
                requires_grad = True
    backend = _resolve_backend(choices[-1].name, _CPU if x.is_cpu else x.device)
    return None if backend == REFERENCE else backend, requires_grad


def select_transform_backend(x: Tensor, *others: Tensor | None) -> str:
    """`select_backend`, for a call under a transform."""
    if x.dtype not in FLOATS or not can_transform(x, *others):
        return REFERENCE
    return resolve_backend(choices[-1].name, x.device)


def has_kernels(backend: str) -> bool:
    return backend != REFERENCE


def can_run_criterion(backend: str, *tensors: Tensor | None) -> bool:
    """Whether a head's criterion can take `tensors`, or only its differentiable reference can."""
    if backend != REFERENCE:
        return True
    if is_dynamo_compiling():  # Without kernels it needs autograd, which an operator may not use.
        return False
    return not is_transformed() and all(
        is_plain(tensor) and not tensor.is_meta for tensor in tensors if tensor is not None
    )


def can_run_chunks(backend: str, has_collectives: bool) -> bool:
    """Whether a head may loop over chunks. Collectives and autograd fail inside an operator."""
    return not ((has_collectives or backend == REFERENCE) and needs_pure_operators())


def is_backend_forced() -> bool:
    """Whether the user has named a backend."""
    return choices[-1].name is not None


def backend_for(tensor: Tensor) -> str:
    """The name of the backend that a call on `tensor` would use here."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a Tensor, got {tensor!r}")
    return select_backend(tensor)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run every call in this block, in any thread, on "native", "triton" or "reference".

    Raises if that backend runs on no device here. Calls that it does not support use the reference.
    Where two threads' blocks overlap, the one entered last applies.
    A backward uses its forward's backend, but a checkpointed one must run inside the block.
    """
    resolve_backend(_check_name(name, "name"), _CPU)
    choice = _Choice(name)
    choices.append(choice)
    try:
        yield
    finally:
        choices.remove(choice)
