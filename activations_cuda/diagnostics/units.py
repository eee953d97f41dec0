"""Which dimension of an activation's input counts its units."""

from collections.abc import Sequence

import torch
from torch import nn

from ..dispatch.torch_private import ConvNd, NormBase


def _get_output_dim(layer: nn.Module) -> tuple[int, object] | None:
    """The dimension that holds this layer's outputs, and their number."""
    if isinstance(layer, ConvNd):
        return -1 - len(layer.kernel_size), layer.out_channels
    if isinstance(layer, NormBase):
        return 1, layer.num_features
    if isinstance(layer, nn.GroupNorm):
        return 1, layer.num_channels
    # The second is the name in GPT-2's `Conv1D`, which is a linear layer.
    width = getattr(layer, "out_features", None) or getattr(layer, "nf", None)
    return None if width is None else (-1, width)


def find_unit_dim(
    shape: torch.Size, before: Sequence[nn.Module], after: Sequence[nn.Module]
) -> int:
    """The unit dimension between these modules: that of the nearest one whose width fits.

    The shape alone cannot tell `[batch, channels, time]` from `[batch, time, features]`.
    """
    for layer in (*reversed(before), *after):
        if (written := _get_output_dim(layer)) is not None:
            dim, width = written
            if -len(shape) <= dim < len(shape) and shape[dim] == width:
                return dim
    return 1 if len(shape) > 3 else -1
