"""torch's own dropout mask, saved as one bit an element.

A GPU's mask is boolean. A CPU's has the input's dtype, and holds the factor `1 / (1 - p)`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch import kernels
from ...ops.pointwise.catalog import Formula

_RELU = Formula("leaky_relu", 0.0)
# A multiplication moves the low bits of a word's eight bytes into its top byte, or back again.
_GATHER, _SPREAD, _DIAGONAL = 0x0102040810204080, 0x0101010101010101, 0x8040201008040201 - 2**64


def pack_mask(mask: Tensor, backend: str) -> Tensor:
    """One bit for each element of a dense `mask`, in memory order."""
    if backend != "reference":
        return kernels.activate_masked_(backend, mask, *_RELU)
    flags = mask.as_strided((mask.numel(),), (1,)).bool()
    if len(flags) % 8:
        flags = F.pad(flags, (0, -len(flags) % 8))
    return (flags.view(torch.int64) * _GATHER).bitwise_right_shift_(56).to(torch.uint8)


def unpack_mask(bits: Tensor, backend: str, p: float, dtype: torch.dtype, geometry: Any) -> Tensor:
    if backend != "reference":
        factor = bits.new_ones((), dtype=dtype).div_(1 - p).expand(geometry[0])
        return kernels.mask_backward(backend, factor, bits, geometry[1], *_RELU)
    flags = bits.long().mul_(_SPREAD).bitwise_and_(_DIAGONAL).view(torch.uint8).clamp_(max=1)
    mask = flags.view(dtype) if dtype == torch.bool else flags.to(dtype).div_(1 - p)
    return mask.as_strided(*geometry)


def apply_mask(x: Tensor, mask: Tensor, p: float) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.ops.aten.native_dropout_backward(x, mask, 1 / (1 - p))
    return x * mask
