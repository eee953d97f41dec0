"""Binary cross-entropy of logits, which saves only its inputs.

`coefficients` is in the compute type. It has one column, or one for each index of dimension `dim`,
and its first row weighs the positive term.
"""

from typing import Any

import torch
from torch import Tensor

from ...dispatch import Backend, Operation, kernel
from ...dispatch.modes import differentiate_elementwise, is_constant, needs_grad
from ...dispatch.recompute import recompute
from ...options import compute_dtype, widen
from ..arithmetic import add_terms, apply_slopes, cast
from ..pointwise.catalog import DEFAULTS
from ..pointwise.operation import ActivateGradient
from .reference import compute_losses

#: The loss's second derivative is the sigmoid's first.
_SIGMOID_SLOPE = (1, DEFAULTS["sigmoid"])


@kernel()
def binary_loss(x: Tensor, target: Tensor, coefficients: Tensor, dim: int) -> Tensor:
    """Each element's loss."""
    return torch.empty_like(x)


@kernel()
def binary_loss_backward(
    factors: Tensor | None, x: Tensor, target: Tensor, coefficients: Tensor, dim: int
) -> Tensor:
    """Each loss's slope, times its element of `factors` and the second row of `coefficients`."""
    return torch.empty_like(x)


@kernel()
def binary_loss_sum(x: Tensor, target: Tensor, coefficients: Tensor | None, dim: int) -> Tensor:
    """The sum of the losses, or with `coefficients` of each column's."""
    shape = () if coefficients is None else coefficients.shape[1:]
    return x.new_empty(shape, dtype=compute_dtype(x.dtype))


@kernel()
def binary_loss_sum_backward(dloss: Tensor, x: Tensor, target: Tensor, mean: bool) -> Tensor:
    """The gradient of the sum or the mean of unweighted losses."""
    return torch.empty_like(x)


def _reduce(losses: Tensor, reduction: str) -> Tensor:
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()


def _find_varying_dims(pos_weight: Tensor | None, x: Tensor) -> list[int]:
    """The dimensions of `x` along which `pos_weight` is not one number."""
    shape = () if pos_weight is None else pos_weight.shape
    return [dim for dim, size in enumerate(shape, x.dim() - len(shape)) if size != 1]


def _create_coefficients(pos_weight: Tensor | None, x: Tensor) -> tuple[Tensor, int]:
    """`pos_weight` as the kernels take it, and the dimension of `x` that it runs along."""
    wide, dim = compute_dtype(x.dtype), sum(_find_varying_dims(pos_weight, x))
    if pos_weight is None:
        return x.new_ones((1, 1), dtype=wide), dim
    return pos_weight.to(wide).reshape(1, -1), dim


class BinaryCrossEntropy(Operation):
    """Its options are the reduction. All inputs but `pos_weight` have one dtype."""

    @staticmethod
    def forward(
        backend: Backend, reduction: str, x: Tensor, target: Tensor, weight: Any, pos_weight: Any
    ) -> Tensor:
        if weight is not None or reduction == "none":
            losses = binary_loss(backend, x, target, *_create_coefficients(pos_weight, x))
            return _reduce(losses if weight is None else losses * weight, reduction)
        if pos_weight is None:
            total = binary_loss_sum(backend, x, target, None, 0)
        else:
            total = binary_loss_sum(backend, x, target, *_create_coefficients(pos_weight, x)).sum()
        return cast(total / x.numel() if reduction == "mean" else total, x.dtype)

    @staticmethod
    def backward(backend: Backend, reduction: str, needs: Any, dloss: Tensor, *inputs: Any) -> Any:
        return (BinaryCrossEntropyGradient.call(backend, reduction, dloss, *inputs),)

    @staticmethod
    def jvp(backend: Backend, reduction: str, tangents: Any, *inputs: Any) -> Tensor:
        return BinaryCrossEntropyGradient.call(backend, reduction, tangents[0], *inputs)

    @staticmethod
    def has_kernel(reduction: str, x: Tensor, target: Tensor, weight: Any, pos_weight: Any) -> bool:
        is_per_channel = pos_weight is None or len(_find_varying_dims(pos_weight, x)) < 2
        return x.numel() != 0 and is_per_channel and not needs_grad(target, weight, pos_weight)

    @classmethod
    def has_rules(
        cls, reduction: str, x: Tensor, target: Tensor, weight: Any, pos_weight: Any
    ) -> bool:
        is_elementwise = reduction == "none" and weight is None and pos_weight is None
        return is_elementwise and x.dtype == compute_dtype(x.dtype) and is_constant(target)

    @classmethod
    def composite(
        cls,
        backend: Backend,
        reduction: str,
        x: Tensor,
        target: Tensor,
        weight: Any,
        pos_weight: Any,
    ) -> Tensor:
        logits, y = widen(x), widen(target)
        if pos_weight is None and is_constant(y):
            losses = cls.call(backend, "none", logits, y, None, None)
        else:  # The loss is linear in the target, so plain operators can differentiate that.
            labels = torch.arange(2, dtype=logits.dtype, device=x.device)
            of_0, of_1 = (
                cls.call_rule(backend, "none", logits, label.expand(x.shape), None, None)
                for label in labels
            )
            positive = y if pos_weight is None else y * pos_weight
            losses = apply_slopes(of_0, 1 - y) + apply_slopes(of_1, positive)
        return cast(_reduce(losses if weight is None else losses * weight, reduction), x.dtype)

    @staticmethod
    def reference(
        reduction: str, x: Tensor, target: Tensor, weight: Any, pos_weight: Any
    ) -> Tensor:
        weights = [(x.new_ones(()) if w is None else w).expand_as(x) for w in (weight, pos_weight)]
        # Rounding the losses before their mean would round its gradient, 1 / count, too.
        dtype = x.dtype if reduction == "none" else compute_dtype(x.dtype)
        losses = recompute(lambda *block: compute_losses(*block).to(dtype), (x, target, *weights))
        return cast(_reduce(losses, reduction), x.dtype)


class BinaryCrossEntropyGradient(Operation):
    """The gradient of the logits. It is differentiated only if `BinaryCrossEntropy.has_rules`."""

    @staticmethod
    def forward(backend: Backend, reduction: str, dloss: Tensor, *inputs: Any) -> Tensor:
        x, target, weight, pos_weight = inputs
        if weight is None and pos_weight is None and reduction != "none":
            return binary_loss_sum_backward(backend, dloss, x, target, reduction == "mean")
        coefficients, dim = _create_coefficients(pos_weight, x)
        if reduction == "none":
            factors, shared = dloss if weight is None else dloss * weight, coefficients.new_ones(())
        else:
            factors = None if weight is None else weight.expand_as(x)
            shared = dloss.to(coefficients.dtype) / (x.numel() if reduction == "mean" else 1)
        coefficients = torch.cat([coefficients, shared.expand_as(coefficients)])
        return binary_loss_backward(backend, factors, x, target, coefficients, dim)

    @classmethod
    def backward(
        cls, backend: Backend, reduction: str, needs: Any, grad: Tensor, dloss: Tensor, *inputs: Any
    ) -> tuple[Tensor | None, Tensor | None]:
        of_dloss = cls.call(backend, reduction, grad, *inputs) if needs[0] else None
        if not needs[1]:
            return of_dloss, None
        return of_dloss, ActivateGradient.call(backend, _SIGMOID_SLOPE, grad * dloss, inputs[0])

    @classmethod
    def jvp(
        cls, backend: Backend, reduction: str, tangents: Any, dloss: Tensor, *inputs: Any
    ) -> Any:
        terms = [] if tangents[0] is None else [cls.call(backend, reduction, tangents[0], *inputs)]
        if tangents[1] is not None:
            scaled = tangents[1] * dloss
            terms.append(ActivateGradient.call(backend, _SIGMOID_SLOPE, scaled, inputs[0]))
        return add_terms(terms)

    @classmethod
    def batched_gradient(cls, backend: Backend, reduction: str, dloss: Tensor, *inputs: Any) -> Any:
        ones = inputs[0].new_ones(()).expand_as(inputs[0])
        return dloss * cls.call(backend, reduction, ones, *inputs)

    @staticmethod
    def reference(reduction: str, dloss: Tensor, x: Tensor, *others: Any) -> Tensor:
        return dloss * differentiate_elementwise(lambda x: compute_losses(x, *others), x)
