"""Argument checks and autocast rules that the families share.

Where PyTorch has the same check, the exception has PyTorch's type.
"""

import math

import torch
from torch import Tensor

from ..options import FLOATS, check_integer, check_number

_AUTOCAST = (torch.float32, torch.bfloat16, torch.float16)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(value).__name__} {value!r:.80}")


def check_floating(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.dtype not in FLOATS:
        check_tensor(name, x)
        raise RuntimeError(f"{name} must be floating-point, got dtype {x.dtype}")


def check_device(name: str, tensor: Tensor, x: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.device != x.device:
        check_tensor(name, tensor)
        raise RuntimeError(f"{name} must be on the input's device {x.device}, got {tensor.device}")


def check_dtype(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype != dtype:
        raise RuntimeError(f"{name} must have dtype {dtype}, got {tensor.dtype}")


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise RuntimeError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def check_probability(name: str, value: float, error: type[Exception] = ValueError) -> None:
    if not 0 <= check_number(name, value) <= 1:
        raise error(f"{name} must be between 0 and 1, got {value}")


def check_positive(name: str, value: float) -> float:
    value = check_number(name, value)
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return value


def check_reduction(reduction: str) -> None:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}")


def check_broadcast(name: str, tensor: Tensor, x: Tensor) -> None:
    check_device(name, tensor, x)
    sizes = zip(reversed(tensor.shape), reversed(x.shape), strict=False)
    if tensor.dim() > x.dim() or any(own != 1 and own != full for own, full in sizes):
        raise RuntimeError(
            f"{name} must broadcast to {list(x.shape)}, got shape {list(tensor.shape)}"
        )


def wrap_dim(dim: int, x: Tensor) -> int:
    """`dim` as a non-negative index. A 0-d tensor counts as having one dimension."""
    dim, dims = dim if type(dim) is int else check_integer("dim", dim), x.dim() or 1
    if not -dims <= dim < dims:
        raise IndexError(f"dim must be in [{-dims}, {dims - 1}], got {dim}")
    return dim % dims


def is_autocasting(x: Tensor) -> bool:
    """Whether autocast is on for this tensor, which it never is for float64."""
    device_type = "cpu" if x.is_cpu else "cuda" if x.is_cuda else x.device.type
    return device_type != "meta" and torch.is_autocast_enabled(device_type) and x.dtype in _AUTOCAST


def autocast_widens(x: Tensor) -> bool:
    """Whether autocast runs softmax and softplus in float32 here, as it does off the CPU."""
    return not x.is_cpu and is_autocasting(x)


def get_matmul_dtype(x: Tensor) -> torch.dtype:
    """The type in which autocast hands `x` to a matmul."""
    return torch.get_autocast_dtype(x.device.type) if is_autocasting(x) else x.dtype


def autocast_narrow(x: Tensor) -> Tensor:
    """`x` as autocast hands it to a matmul."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_autocasting(x) else x


def check_linear_operands(
    x: Tensor, weight: Tensor, bias: Tensor | None, prefix: str = "", matrix: bool = True
) -> tuple[Tensor, Tensor | None]:
    """A linear layer's checked weight and bias for input `x`, as autocast hands them on."""
    dtype = get_matmul_dtype(x)
    check_device(f"{prefix}weight", weight, x)
    weight = autocast_narrow(weight)
    check_dtype(f"{prefix}weight", weight, dtype)
    fits = weight.dim() == 2 if matrix else weight.dim() >= 2
    if not fits or x.dim() == 0 or weight.shape[-1] != x.shape[-1]:
        raise RuntimeError(
            f"{prefix}weight must be [outputs, features] for an input of [..., features]; "
            f"got shapes {list(weight.shape)} and {list(x.shape)}"
        )
    if bias is not None:
        check_device(f"{prefix}bias", bias, x)
        bias = autocast_narrow(bias)
        check_dtype(f"{prefix}bias", bias, dtype)
        check_shape(f"{prefix}bias", bias, weight.shape[:-1])
    return weight, bias
