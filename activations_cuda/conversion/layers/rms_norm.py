"""A hand-written RMS norm, such as Llama's, as one call to PyTorch's fused kernel.

On a GPU its eight operators move ten times the bytes, and recomputing them would move more.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...recognition import NORM_DTYPES
from .. import policy
from ..report import StepStatistics


def has_fused_kernel(x: Tensor) -> bool:
    """Elsewhere `F.rms_norm` is those same operators, in one call that is opaque to a scope."""
    return x.is_cuda


def run_rms_norm(
    module: nn.Module, plan: dict[str, Any], x: Tensor, statistics: StepStatistics
) -> Tensor | None:
    """The layer's result, or None if its own code has to run."""
    weight: Any = module.weight
    if not (policy.is_builtin_tensor(x) and policy.is_builtin_tensor(weight) and x.is_contiguous()):
        return None
    if x.shape[-1:] != weight.shape or (x.dtype, weight.dtype) not in NORM_DTYPES:
        return None
    is_training = torch.is_grad_enabled() and x.requires_grad
    if torch.is_grad_enabled() and weight.requires_grad and not is_training:
        return None  # Its own code would save neither the input nor the weight.

    dtype, freed_bytes = (
        weight.dtype if plan["promotes"] else x.dtype,
        x.nbytes * weight.requires_grad,
    )
    needs_copies = is_training and x.dtype != torch.float32 and policy.needs_private_copy()
    # Its own code may save only widened copies, so the caller may modify the originals.
    if plan["offset"]:  # In a half type, this sum would round away most of the weight.
        weight = weight.float() + plan["offset"]
    elif needs_copies:
        weight = weight.clone()
    if x.dtype != weight.dtype:
        x = x.float()
    elif needs_copies:
        freed_bytes, x = freed_bytes + x.nbytes, x.clone()
    statistics.add_saving(
        "fused RMS norms", freed_bytes if is_training and policy.can_control_saved_tensors() else 0
    )
    with policy.set_autocast(x, None):
        x = F.rms_norm(x, weight.shape, weight, plan["eps"])
    return x if x.dtype == dtype else x.to(dtype)
