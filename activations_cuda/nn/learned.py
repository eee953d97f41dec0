"""Layers of the activations with learned parameters."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.parametric.functional import activate_learned

Device = torch.device | str | None


class Learned(nn.Module):
    """A layer that computes a row of `learned.MEMBERS`."""

    _row = ""

    def arguments(self: Any) -> tuple[Tensor | float, ...]:
        """The row's parameters, from the layer's own."""
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        return activate_learned(input, self._row, *self.arguments())


class Snake(Learned):
    """`functional.snake`, with an `alpha` for each channel, and a `beta` too if one is given."""

    _row = "snake"

    def __init__(
        self,
        channels: int = 1,
        alpha: float = 1.0,
        beta: float | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.channels, self.alpha_init, self.beta_init = channels, alpha, beta
        self.alpha = nn.Parameter(torch.empty(channels, device=device, dtype=dtype))
        self.beta = None if beta is None else nn.Parameter(torch.empty_like(self.alpha))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.alpha, self.alpha_init)
        if self.beta is not None and self.beta_init is not None:
            nn.init.constant_(self.beta, self.beta_init)

    def arguments(self: Any) -> tuple[Tensor | float, ...]:
        beta = getattr(self, "beta", None)  # `convert` also runs this on layers that have none.
        return self.alpha, self.alpha if beta is None else beta

    def extra_repr(self) -> str:
        return f"channels={self.channels}"


class XIELU(Learned):
    """`functional.xielu`, with the `state_dict` of Apertus.

    It stores each alpha before a softplus, so `alpha_p` stays above 0 and `alpha_n` above `beta`.
    """

    _row = "xielu"
    beta: Tensor
    eps: Tensor

    def __init__(
        self,
        alpha_p_init: float = 0.8,
        alpha_n_init: float = 0.8,
        beta: float = 0.5,
        eps: float = -1e-6,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not (alpha_p_init > 0 and alpha_n_init > beta):
            raise ValueError(
                f"alpha_p_init must be above 0 and alpha_n_init above beta={beta}, "
                f"got {alpha_p_init} and {alpha_n_init}"
            )
        self.inits = alpha_p_init, alpha_n_init, beta, eps
        self.alpha_p = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.alpha_n = nn.Parameter(torch.empty_like(self.alpha_p))
        self.register_buffer("beta", self.alpha_p.new_empty(()))
        self.register_buffer("eps", self.alpha_p.new_empty(()))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        alpha_p, alpha_n, beta, eps = self.inits
        stored = [a + math.log(-math.expm1(-a)) for a in (alpha_p, alpha_n - beta)]
        tensors = self.alpha_p, self.alpha_n, self.beta, self.eps
        for tensor, value in zip(tensors, (*stored, beta, eps), strict=True):
            nn.init.constant_(tensor, value)

    def arguments(self: Any) -> tuple[Tensor | float, ...]:
        return F.softplus(self.alpha_p), self.beta + F.softplus(self.alpha_n), self.beta, self.eps


class DynamicTanh(Learned):
    """`functional.dynamic_tanh`, in place of a layer norm: one `alpha`, and an affine map."""

    _row = "dynamic_tanh"

    def __init__(
        self,
        features: int,
        alpha: float = 0.5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.features, self.alpha_init = features, alpha
        self.alpha = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.weight = nn.Parameter(self.alpha.new_empty(features)) if elementwise_affine else None
        has_bias = elementwise_affine and bias
        self.bias = nn.Parameter(self.alpha.new_empty(features)) if has_bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter, value in (self.alpha, self.alpha_init), (self.weight, 1), (self.bias, 0):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def arguments(self: Any) -> tuple[Tensor | float, ...]:
        weight, bias = self.weight, self.bias
        return self.alpha, 1.0 if weight is None else weight, 0.0 if bias is None else bias

    def extra_repr(self) -> str:
        return f"features={self.features}"
