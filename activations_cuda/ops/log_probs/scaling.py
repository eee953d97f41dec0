"""A scale for each token, for kernels that take one scale for all rows."""

from typing import Any

from torch import Tensor

from ...options import widen


class ScaledIds:
    """A criterion's labels: `ids` of `[..., k]`, and `scales` of `[...]`. Indexing picks tokens."""

    def __init__(self, ids: Tensor, scales: Tensor) -> None:
        self.ids, self.scales = ids, scales

    def __getitem__(self, tokens: Any) -> "ScaledIds":
        return ScaledIds(self.ids[tokens], self.scales[tokens])


def attach_scales(labels: Any, scales: Tensor | None) -> Any:
    return labels if scales is None else ScaledIds(labels, scales)


def split_labels(labels: Any) -> tuple[Tensor, Tensor | None]:
    """The ids, and each token's scale if it has one."""
    return (labels.ids, labels.scales) if isinstance(labels, ScaledIds) else (labels, None)


def multiply_scales(scale: Any, factor: float) -> Any:
    """The product of a `logit_scale` and a number, which a half-type tensor would round."""
    return (widen(scale) if isinstance(scale, Tensor) else scale) * factor


def scale_logits(logits: Tensor, scales: Tensor, row_max: Tensor | None) -> Tensor:
    """`(logits - row_max) * scales` in the dtype of `scales`.

    With the maximum subtracted first, the product's rounding costs a likely class nothing.
    """
    if row_max is None:
        return logits * scales[..., None]
    return (logits - row_max[..., None]) * scales[..., None]
