"""Dtypes, and the constant arguments of functions."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

#: The dtypes that have kernels.
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

_CONSTANTS = frozenset({int, float, bool, str, type(None), torch.dtype})


def memoized[Checked](check: Callable[..., Checked]) -> Callable[..., Checked]:
    """Caches the result of `check` for constant arguments, except under `torch.compile`."""
    cached = functools.lru_cache(256, typed=True)(check)

    def call(*arguments: Any) -> Checked:
        if is_dynamo_compiling() or not _CONSTANTS.issuperset(map(type, arguments)):
            return check(*arguments)
        return cached(*arguments)

    return call


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which arithmetic on `dtype` is done."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(x: Tensor) -> Tensor:
    """`x` in its compute type."""
    return x.to(compute_dtype(x.dtype))


def check_number(name: str, value: Any) -> float:
    """An argument that must be a constant. A tensor's gradient would be silently lost."""
    if isinstance(value, (float, int)):
        is_symbolic(value)  # Dynamo loses a symbol that it first meets inside a Function.
        return float(value)
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} must be a number, got a tensor that requires grad: {value}")
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def is_symbolic(*numbers: float) -> bool:
    """Whether `torch.compile` holds any of these as a symbol, to compile once for all values."""
    if not is_dynamo_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # A second to import.

    return False in [has_static_value(number) for number in numbers]


def check_integer(name: str, value: Any) -> int:
    """An argument that must be an index."""
    if isinstance(value, int):
        return value
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return int(value)


class TokenStats(NamedTuple):
    """Statistics of each token's logits, without gradients. Pickles refer to this module."""

    logsumexp: Tensor
    entropy: Tensor
    top_class: Tensor
