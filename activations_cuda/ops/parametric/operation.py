"""Activations with learned parameters. They save only their inputs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch import Backend, Operation, kernel
from ...dispatch.modes import is_known_within
from ...dispatch.recompute import recompute
from ...options import compute_dtype, widen
from ..arithmetic import align_channels
from ..pointwise import catalog
from ..pointwise.operation import Activate, ActivateGradient
from . import reference
from .catalog import MEMBERS

_TANH = catalog.DEFAULTS["tanh"]
#: Its slope is the sigmoid.
_SOFTPLUS = catalog.bind("softplus", 1.0, 1e3)


@kernel()
def learned(x: Tensor, parameters: Tensor, name: str, dim: int) -> Tensor:
    """`parameters` has a row for each, and a column for each index of `dim` or a single one.

    It is in the dtype of `x`, or in its compute type.
    """
    return torch.empty_like(x)


@kernel()
def learned_backward(
    dy: Tensor, x: Tensor, parameters: Tensor, name: str, dim: int, learned: int
) -> tuple[Tensor, Tensor]:
    """The gradient of `x`, and in the compute type those of the first `learned` rows."""
    sums = x.new_empty((learned, parameters.shape[1]), dtype=compute_dtype(x.dtype))
    return torch.empty_like(x), sums


@kernel()
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    """`weight` is a vector: one slope, or one for each index of dimension 1."""
    return torch.empty_like(x)


@kernel()
def prelu_backward(dy: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and of `weight`."""
    return torch.empty_like(x), x.new_empty(weight.shape)


def _stack_parameters(x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """A row for each parameter, as the kernels take them."""
    if len(parameters) == 1:
        table = parameters[0][None]
    else:
        if x.is_cpu and torch.is_autocast_enabled("cpu"):
            # There `stack` raises for the half type that autocast does not use.
            parameters = [p.to(compute_dtype(x.dtype)) for p in parameters]
        channels = max(parameter.shape[0] for parameter in parameters)
        table = torch.stack(
            [p if p.shape[0] == channels else p.expand(channels) for p in parameters]
        )
    return table if table.dtype == x.dtype else table.to(compute_dtype(x.dtype))


class ParametricActivate(Operation):
    """A row of `MEMBERS`. Each parameter is a vector, of one number or one for each channel."""

    @staticmethod
    def forward(backend: Backend, name: str, x: Tensor, *parameters: Tensor) -> Tensor:
        dim = MEMBERS[name].channel_dim(x) or 0
        return learned(backend, x, _stack_parameters(x, parameters), name, dim)

    @staticmethod
    def backward(
        backend: Backend, name: str, needs: Any, dy: Tensor, x: Tensor, *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        member, table = MEMBERS[name], _stack_parameters(x, parameters)
        dim = member.channel_dim(x) or 0
        dx, sums = learned_backward(backend, dy, x, table, name, dim, member.learned)
        return dx, *sums.unbind()  # Autograd sums a row down to a parameter of one number.

    @classmethod
    def composite(cls, backend: Backend, name: str, x: Tensor, *parameters: Tensor) -> Tensor:
        # The reference's guards against overflow take about as long as its formulas. They are
        # needless if no product of three inputs can overflow.
        is_safe = all(is_known_within(tensor, 1e12) for tensor in (x, *parameters))
        clamp = (lambda x: x) if is_safe else reference.clamp_finite

        def dynamic_tanh(x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return weight * Activate.call(backend, _TANH, alpha * clamp(x)) + bias

        def swish(x: Tensor, beta: Tensor) -> Tensor:
            z = beta * clamp(x)
            return ActivateGradient.call(backend, (1, _SOFTPLUS), x, z)

        formulas: dict[str, Any] = {"dynamic_tanh": dynamic_tanh, "swish": swish}
        formula = formulas.get(name, MEMBERS[name].stock if is_safe else reference.FORMULAS[name])
        return reference.evaluate(formula, MEMBERS[name], x, parameters)

    @staticmethod
    def reference(name: str, x: Tensor, *parameters: Tensor) -> Tensor:
        function = partial(reference.compute_activation, MEMBERS[name])
        return recompute(function, (x,), parameters, whole_dim=MEMBERS[name].channel_dim(x))

    @staticmethod
    def has_kernel(name: str, x: Tensor, *parameters: Tensor) -> bool:
        return x.numel() != 0

    @staticmethod
    def is_inlined(name: Any, x: Tensor, *parameters: Tensor) -> bool:
        return not x.is_cpu


class PReLU(Operation):
    """Its kernels take `weight` as it is, and its second derivatives are PReLUs too."""

    @staticmethod
    def forward(backend: Backend, options: None, x: Tensor, weight: Tensor) -> Tensor:
        return prelu(backend, x, weight)

    @staticmethod
    def backward(
        backend: Backend, options: None, needs: Any, dy: Tensor, x: Tensor, weight: Tensor
    ) -> Sequence[Tensor]:
        return PReLUGradient.call(backend, None, dy, x, weight)

    @classmethod
    def has_rules(cls, options: None, *inputs: Tensor) -> bool:
        return True

    @classmethod
    def composite(cls, backend: Backend, options: None, x: Tensor, weight: Tensor) -> Tensor:
        return F.prelu(widen(x), widen(weight)).to(x.dtype)

    @staticmethod
    def is_inlined(options: None, x: Tensor, weight: Tensor) -> bool:
        return not x.is_cpu

    @staticmethod
    def reference(options: None, x: Tensor, weight: Tensor) -> Tensor:
        return recompute(reference.compute_prelu, (x,), (weight,), whole_dim=1)


class PReLUGradient(Operation):
    outputs, result_count, saved = ("dx", "dweight"), 2, ("dy", "x", "weight")

    @staticmethod
    def forward(backend: Backend, options: None, dy: Tensor, x: Tensor, weight: Tensor) -> Any:
        return prelu_backward(backend, dy, x, weight)

    @classmethod
    def backward(
        cls,
        backend: Backend,
        _: None,
        needs: Any,
        grads: Any,
        dy: Tensor,
        x: Tensor,
        weight: Tensor,
    ) -> tuple[Tensor | None, ...]:
        (of_dx, of_dweight), ddy, dx, dweight = grads, None, None, None
        if of_dx is not None:
            ddy = cls.call(backend, None, of_dx, x, weight)[0]
            # The weight's gradient sums the upstream gradient times `min(x, 0)`.
            below = (x.detach() > 0).to(x.dtype) - 1
            dweight = -cls.call(backend, None, of_dx * dy, below, weight)[1]
        if of_dweight is not None:
            factors = align_channels(of_dweight, x.dim())
            term = (factors * x.clamp(max=0)).to(x.dtype)
            ddy, dx = term if ddy is None else ddy + term, torch.where(x > 0, 0, dy * factors)
        return ddy, torch.zeros_like(x) if dx is None else dx, dweight

    @staticmethod
    def reference(options: None, dy: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        wide, slopes = widen(dy), align_channels(weight, x.dim())
        dweight = torch.where(x > 0, 0, wide * x).sum_to_size(slopes.shape)
        return torch.where(x > 0, wide, wide * slopes).to(x.dtype), dweight.reshape(weight.shape)
