"""A float32 `tanh` of plain arithmetic, for kernels that are generated for a CPU.

Inductor calls SLEEF's, which takes most of such a kernel's time (`benchmarks/custom.py`).
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

#: From here on, `tanh` rounds to 1 in float32. Dynamo would pass a float to the kernel as a tensor.
_SATURATION = 10


def compute_tanh(x: Tensor) -> Tensor:
    """`2t / (1 + t**2)`, where `t = p / q` is Lambert's continued fraction for `tanh(x / 2)`."""
    half = x.clamp(-_SATURATION, _SATURATION) * 0.5
    square = half * half
    p = half * (135135 + square * (17325 + square * (378 + square)))
    q = 135135 + square * (62370 + square * (3150 + square * 28))
    # Near 1, the distance from 1 has the smaller rounding error.
    is_large, difference = square > 0.25, q - p.abs()
    ratio = torch.where(is_large, difference * difference, 2 * p * q) / (p * p + q * q)
    return torch.where(is_large, torch.where(x > 0, 1 - ratio, ratio - 1), ratio)


class FastTanhMode(TorchFunctionMode):
    """Replaces `tanh`, with a result whose first derivative is PyTorch's `1 - y**2`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_tanh = (func is torch.tanh or func is Tensor.tanh) and not kwargs
        if not (is_tanh and args[0].dtype == torch.float32):
            return func(*args, **(kwargs or {}))
        x, constant = args[0], args[0].detach()
        y = compute_tanh(constant)
        if not x.requires_grad:
            return y
        # The second term is zero, also where `x` is infinite, and carries the derivative.
        return y + (1 - y * y) * torch.where(constant.abs() < _SATURATION, x - constant, 0)
