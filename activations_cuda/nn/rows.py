"""Softmax layers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import functional as AF


class Softmax(nn.Softmax):
    """`torch.nn.Softmax` on our kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.softmax(input, self.dim, _stacklevel=5)
        return AF.softmax(input, self.dim, _stacklevel=5)


class LogSoftmax(nn.LogSoftmax):
    """`torch.nn.LogSoftmax` on our kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.log_softmax(input, self.dim, _stacklevel=5)
        return AF.log_softmax(input, self.dim, _stacklevel=5)


class Softmin(nn.Softmin):
    """`torch.nn.Softmin` on our kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.softmin(input, self.dim, _stacklevel=5)
        return AF.softmin(input, self.dim, _stacklevel=5)


class Softmax2d(nn.Softmax2d):
    """`torch.nn.Softmax2d` on our kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Tensor) and input.dim() not in (3, 4):  # An fx proxy has no rank.
            raise ValueError(
                f"Softmax2d: expected input to be 3D or 4D, got {input.dim()}D instead"
            )
        if torch.jit.is_scripting():
            return F.softmax(input, -3)
        return AF.softmax(input, -3)


class MaskedSoftmax(nn.Module):
    """`functional.masked_softmax` as a layer."""

    def __init__(self, *, scale: float = 1.0, causal: bool | str = False) -> None:
        super().__init__()
        self.scale = scale
        self.causal = causal

    def forward(
        self, input: Tensor, mask: Tensor | None = None, sink: Tensor | None = None
    ) -> Tensor:
        return AF.masked_softmax(input, mask, scale=self.scale, causal=self.causal, sink=sink)

    def extra_repr(self) -> str:
        return f"scale={self.scale}, causal={self.causal!r}"
