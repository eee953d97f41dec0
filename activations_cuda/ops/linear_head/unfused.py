"""The linear layers of a head that is left unfused, and so computes its logits whole."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch import Backend, Operation
from ...dispatch.modes import is_mutable, is_readable
from ...dispatch.registry import register_opaque
from .matmul import multiply
from .plan import count_matmul_scratch_bytes
from .reference import compute_padded_linear

# The most bytes that torch allocates for the duration of a matmul, by default.
_CUBLAS_WORKSPACE = 2**25


class PaddedLinear(Operation):
    """`F.linear` for a matrix whose ignored rows may hold NaN.

    Their logits' gradient is zero, but zero times NaN would make the weight's gradient NaN.
    """

    saved = ("x", "weight", "counted")

    @staticmethod
    def forward(
        backend: Backend, options: None, x: Tensor, weight: Tensor, bias: Any, counted: Tensor
    ) -> Tensor:
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(backend: Backend, options: None, needs: Any, dlogits: Tensor, *saved: Any) -> Any:
        x, weight, counted = saved
        # This copy of `x` adds nothing to the peak: it is freed before `dx` is allocated.
        dweight = dlogits.T @ torch.where(counted[:, None], x, 0)
        return dlogits @ weight if needs[0] else None, dweight, dlogits.sum(0) if needs[2] else None

    @staticmethod
    def fused_backward(backend: Backend, _: None, needs: Any, dlogits: Tensor, *saved: Any) -> Any:
        x, weight, counted = saved
        if is_readable(x) and x.sum().isfinite():
            dweight = dlogits.T @ x
        elif needs[0] or not is_mutable(dlogits):
            return None
        else:
            # With no `dx`, a whole copy would exceed stock's peak. Copy as many features at a time
            # as fit in the memory of the freed logits, or in 0.1% of the weight's.
            freed = 2 * dlogits.numel() - x.is_cuda * _CUBLAS_WORKSPACE // x.itemsize
            spare_elements = max(freed - weight.numel(), weight.numel() // 1000)
            width = max(spare_elements // len(x) // 8 * 8, 8)
            dweight = torch.empty_like(weight)
            for block, features in zip(dweight.split(width, 1), x.split(width, 1), strict=True):
                torch.mm(dlogits.T, torch.where(counted[:, None], features, 0), out=block)
        return dlogits @ weight if needs[0] else None, dweight, dlogits.sum(0) if needs[2] else None


def _allocate_product(
    left: Tensor, right: Tensor, row: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1], dtype=dtype)


def mixed_matmul(left: Tensor, right: Tensor, row: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`row + left @ right`, rounded once to `dtype`."""
    out = _allocate_product(left, right, row, dtype)
    multiply(out, left, right, row, count_matmul_scratch_bytes(left, right))
    return out


_run_mixed_matmul = register_opaque(mixed_matmul, _allocate_product)


class WideLinear(Operation):
    """`PaddedLinear` with float32 logits from a half-type weight, which it never widens whole."""

    @staticmethod
    def forward(
        backend: Backend, options: None, x: Tensor, weight: Tensor, bias: Any, counted: Any
    ) -> Tensor:
        return _run_mixed_matmul(x, weight.T, bias, torch.float32)

    @staticmethod
    def backward(backend: Backend, options: None, needs: Any, dlogits: Tensor, *saved: Any) -> Any:
        x, weight, bias, counted = saved
        dbias = dlogits.sum(0).to(bias.dtype) if needs[2] else None
        dlogits, dweight = dlogits.to(x.dtype), None
        if needs[1]:
            x = x if counted is None else torch.where(counted[:, None], x, 0)
            dweight = _run_mixed_matmul(dlogits.T, x, None, weight.dtype)
        del x
        dx = _run_mixed_matmul(dlogits, weight, None, dlogits.dtype) if needs[0] else None
        return dx, dweight, dbias

    @staticmethod
    def reference(options: None, x: Tensor, weight: Tensor, bias: Any, counted: Any) -> Tensor:
        return compute_padded_linear(x, weight, bias, counted, torch.float32)
