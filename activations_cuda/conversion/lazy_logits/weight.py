"""The weight that lazy logits are computed from, which may be modified after the forward pass."""

import contextlib
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ..policy import can_control_saved_tensors
from ..recompute.nodes import SavedTensor
from ..torch_private import get_version


def needs_copy(weight: Tensor) -> bool:
    """A frozen weight is checksummed instead, if its rows can be read as 64-bit words."""
    offsets = weight.shape[1] * weight.itemsize, weight.storage_offset() * weight.itemsize
    return weight.requires_grad or not weight.is_contiguous() or any(n % 8 for n in offsets)


def compute_checksum(weight: Tensor) -> Tensor:
    """The sums of the rows and of the columns, modulo 2**64.

    A version counter misses writes through `.data`, and those of some fused optimisers.
    """
    words = weight.detach().view(torch.int64)
    return torch.cat([words.sum(1), words.sum(0)])


class WeightSnapshot:
    """A private copy of a trainable weight, or a frozen weight with its checksum."""

    def __init__(self, weight: Tensor, x: Tensor, is_sharded: bool) -> None:
        self.checksum: Tensor | None = None
        self.substitute: _Substitute | None = None
        if is_sharded:  # FSDP and ZeRO free it after the layer's call.
            self.tensor = weight.to(x.dtype, copy=True)
        elif needs_copy(weight):
            self.tensor = weight.clone()
            if x.requires_grad and can_control_saved_tensors():
                self.substitute = _Substitute(weight, self.tensor, x.dtype)
        else:
            self.tensor, self.checksum = weight.detach(), compute_checksum(weight)
            self.version = self._get_version()

    def _get_version(self) -> int:
        return 0 if self.tensor.is_inference() else get_version(self.tensor)

    def check_unchanged(self) -> None:
        """Raise if a frozen weight was modified. On a GPU this synchronises."""
        is_capturing = self.tensor.is_cuda and torch.cuda.is_current_stream_capturing()
        if self.checksum is None or is_capturing:
            return
        if not torch.equal(compute_checksum(self.tensor), self.checksum):
            raise RuntimeError(
                "the output layer's frozen weight was modified after the forward pass, and with "
                "fuse_loss=True its logits are computed on first use: use them before modifying "
                "the weight, or convert without fuse_loss"
            )

    def get_loss_factor(self) -> Tensor | None:
        """`check_unchanged` for a loss, which must not synchronise: a factor of 1, or NaN."""
        if self.checksum is None:
            return None
        if self.tensor.is_cpu or self._get_version() != self.version:
            self.check_unchanged()
            return None
        return torch.where((compute_checksum(self.tensor) == self.checksum).all(), 1.0, torch.nan)

    def save_original(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which autograd saves the weight itself instead of the private copy."""
        if self.substitute is None or not can_control_saved_tensors():
            return contextlib.nullcontext()
        return saved_tensors_hooks(self.substitute.pack, operator.call)


class _Substitute:
    """Backward reads what stock's reads, so the private copy is freed together with the logits."""

    def __init__(self, weight: Tensor, copy: Tensor, matmul_dtype: torch.dtype) -> None:
        self.original, self.copy = SavedTensor(weight), weakref.ref(copy)
        self.dtype, self.matmul_dtype = weight.dtype, matmul_dtype

    def pack(self, x: Tensor) -> Callable[[], Tensor]:
        return self.unpack if x is self.copy() else SavedTensor(x).unpack

    def unpack(self) -> Tensor:
        return self.original.unpack().to(self.dtype)

    def save_cast(self, copy: Tensor) -> None:
        """Under autocast stock saves a cast of the weight, and permits modifying the original."""
        if self.dtype != self.matmul_dtype:
            self.original = SavedTensor(copy.detach().to(self.matmul_dtype))
