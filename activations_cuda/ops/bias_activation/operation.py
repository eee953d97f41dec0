"""Bias, activation and dropout. Backward draws dropout's mask again, from the saved seed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...dispatch import Backend, Operation, kernel
from ...dispatch.recompute import recompute
from ..pointwise.catalog import Activation, Formula
from ..pointwise.operation import Activate
from .reference import compute_bias_activation, compute_row_seeds

#: The activation, and the probability of dropping an element.
type Options = tuple[Activation, float]


@kernel()
def bias_activate(
    x: Tensor, bias: Tensor, seed: Tensor | None, formula: Formula, dropout: float
) -> Tensor:
    """`dropout(f(x + bias))`, with `bias` along the last dimension.

    `seed` is one int64, and None turns dropout off. `reference.compute_keep_mask` is the mask.
    """
    return torch.empty_like(x)


@kernel()
def bias_activate_backward(
    dy: Tensor,
    x: Tensor,
    bias: Tensor,
    seed: Tensor | None,
    formula: Formula,
    dropout: float,
    bias_needs_grad: bool,
) -> list[Tensor]:
    """The gradient of `x`, then if it is needed that of `bias`."""
    dx = torch.empty_like(x)
    return [dx, x.new_empty(bias.shape)] if bias_needs_grad else [dx]


def _fill_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_zeros(x.shape[-1]) if bias is None else bias


class BiasActivate(Operation):
    @staticmethod
    def forward(backend: Backend, options: Options, x: Tensor, bias: Any, seed: Any) -> Tensor:
        activation, dropout = options
        return bias_activate(backend, x, _fill_bias(x, bias), seed, *activation.formula, dropout)

    @staticmethod
    def backward(
        backend: Backend, options: Options, needs: Any, dy: Tensor, x: Tensor, bias: Any, seed: Any
    ) -> Sequence[Tensor]:
        activation, dropout = options
        return bias_activate_backward(
            backend, dy, x, _fill_bias(x, bias), seed, *activation.formula, dropout, needs[1]
        )

    @staticmethod
    def has_kernel(options: Options, x: Tensor, bias: Any, seed: Any) -> bool:
        return options[0].fusable and x.dim() > 0

    @classmethod
    def composite(
        cls, backend: Backend, options: Options, x: Tensor, bias: Any, seed: Any
    ) -> Tensor:
        activate, seeds = (
            partial(Activate.call, backend, options[0]),
            compute_row_seeds(x.shape, seed),
        )
        return compute_bias_activation(activate, options[1], x, seeds, bias)

    @staticmethod
    def reference(options: Options, x: Tensor, bias: Any, seed: Any) -> Tensor:
        activate = partial(Activate.reference, options[0])
        function = partial(compute_bias_activation, activate, options[1])
        return recompute(function, (x, compute_row_seeds(x.shape, seed)), (bias,), whole_dim=-1)
