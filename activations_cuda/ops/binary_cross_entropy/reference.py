"""Binary cross-entropy of logits."""

from torch import Tensor, where

from ...options import widen
from ..pointwise.formulas import _softplus


def compute_losses(
    x: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None
) -> Tensor:
    """Each element's loss, unrounded. A term of weight zero adds nothing, even if infinite."""
    x, y = widen(x), widen(target)

    def term(share: Tensor, z: Tensor) -> Tensor:
        return share * _softplus(where((share == 0) & z.isinf(), 0, z))

    losses = term(y if pos_weight is None else y * pos_weight, -x) + term(1 - y, x)
    return losses if weight is None else losses * weight
