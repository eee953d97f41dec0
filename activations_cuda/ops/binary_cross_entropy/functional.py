"""Binary cross-entropy of logits."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from ...dispatch import call_cached
from ...dispatch.modes import needs_stock
from .. import checks
from ..arithmetic import cast
from .operation import BinaryCrossEntropy


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.binary_cross_entropy_with_logits`, accurate when confident too."""
    if has_torch_function_variadic(input, target, weight, pos_weight):
        return handle_torch_function(
            binary_cross_entropy_with_logits,
            (input, target, weight, pos_weight),
            *(input, target, weight, size_average, reduce, reduction, pos_weight),
        )
    if size_average is not None or reduce is not None:
        reduction = torch.nn.NLLLoss(size_average=size_average, reduce=reduce).reduction
    return call_cached(_apply_binary_loss, input, target, weight, reduction, pos_weight)


def _apply_binary_loss(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: str, pos_weight: Tensor | None
) -> Tensor:
    checks.check_reduction(reduction)
    checks.check_floating("input", input)
    checks.check_floating("target", target)
    checks.check_device("target", target, input)
    if target.shape != input.shape:
        raise ValueError(
            f"target must have the input's shape {list(input.shape)}, got {list(target.shape)}"
        )
    if weight is not None:
        checks.check_broadcast("weight", weight, input)
    if pos_weight is not None:
        checks.check_broadcast("pos_weight", pos_weight, input)
    if needs_stock(input):
        return F.binary_cross_entropy_with_logits(
            input, target, weight, reduction=reduction, pos_weight=pos_weight
        )

    # As in PyTorch, the loss has the target's dtype, which autocast widens.
    dtype = torch.float32 if checks.is_autocasting(target) else target.dtype
    common = dtype if input.dtype == dtype else torch.promote_types(input.dtype, dtype)
    x, y = cast(input, common), cast(target, common)
    weight = None if weight is None else cast(weight, common)
    return cast(BinaryCrossEntropy.apply(reduction, x, y, weight, pos_weight), dtype)
