"""The table of activations with learned parameters. csrc/math/learned.h has their formulas."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Member(NamedTuple):
    """One row of the table. Each parameter is a scalar, or has a number for each channel."""

    name: str
    #: The parameters in order, with a typical value of each.
    defaults: dict[str, float]
    #: How many of the first of them can have gradients.
    learned: int
    #: The dimension of the channels.
    dim: int
    #: The same function as it is written in stock PyTorch, for parameters that broadcast.
    stock: Callable[..., Tensor]

    def channel_dim(self, x: Tensor) -> int | None:
        """None if `x` lacks that dimension, and so has one channel."""
        return self.dim % x.dim() if -x.dim() <= self.dim < x.dim() else None

    def broadcast(self, parameter: Tensor, x: Tensor) -> Tensor:
        """A vector of one number, or of one for each channel, shaped to meet `x`."""
        dim = self.channel_dim(x)
        return parameter.reshape(() if dim is None else (-1, *[1] * (x.dim() - 1 - dim)))


def _xielu(x: Tensor, alpha_p: Tensor, alpha_n: Tensor, beta: Tensor, eps: Tensor) -> Tensor:
    below = (torch.expm1(torch.minimum(x, eps)) - x) * alpha_n + beta * x
    return torch.where(x > 0, alpha_p * x * x + beta * x, below)


_MEMBERS = (
    Member("prelu", {"weight": 0.25}, 1, 1, lambda x, weight: torch.where(x > 0, x, weight * x)),
    Member(
        "snake",
        {"alpha": 1.0, "beta": 1.0},
        2,
        1,
        lambda x, alpha, beta: x + (beta + 1e-9).reciprocal() * torch.sin(alpha * x).pow(2),
    ),
    Member("xielu", {"alpha_p": 0.8, "alpha_n": 0.8, "beta": 0.5, "eps": -1e-6}, 2, 1, _xielu),
    Member(
        "dynamic_tanh",
        {"alpha": 0.5, "weight": 1.0, "bias": 0.0},
        3,
        -1,
        lambda x, alpha, weight, bias: weight * torch.tanh(alpha * x) + bias,
    ),
    Member("swish", {"beta": 1.0}, 1, 1, lambda x, beta: x * torch.sigmoid(beta * x)),
)

MEMBERS: dict[str, Member] = {member.name: member for member in _MEMBERS}
