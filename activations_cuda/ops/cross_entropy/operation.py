"""Cross-entropy, with classes along dimension 1. It saves the logits and three numbers a row.

`target` is int64 without that dimension, or probabilities in any floating-point dtype. `dtype` is
the type of the loss, and with that of the logits it sets the compute type, which the vector
`weight` has.

`saved` is `[3, *rows]`: `row_max`, `factor` and `on_target`. For an upstream gradient of 1, logit
`x` after scale and cap has the gradient
`(on_target if it is the target else factor * exp(x - row_max)) - mass`, where `mass` is its class's
weight times its smoothed probability, the one-hot part aside.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...dispatch import Backend, Operation, kernel
from ...dispatch.modes import is_constant, is_mutable, needs_grad
from ...dispatch.recompute import recompute
from ...options import compute_dtype
from ..arithmetic import add_terms, align_channels, cast, reduce_losses
from ..softmax.operation import Softmax, SoftmaxCall, SoftmaxGradient
from ..softmax.reference import SoftmaxOptions
from .reference import CrossEntropyOptions, compute_cross_entropy, compute_mean_shares


class LossCall(NamedTuple):
    options: CrossEntropyOptions
    reduction: str
    #: The dtype of the loss.
    dtype: torch.dtype


def allocate_per_row(logits: Tensor, planes: int, dtype: torch.dtype) -> Tensor:
    """`planes` numbers for each row, in the compute type of a loss of type `dtype`."""
    wide = compute_dtype(torch.promote_types(logits.dtype, dtype))
    return logits.new_empty((planes, logits.shape[0], *logits.shape[2:]), dtype=wide)


@kernel()
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    dtype: torch.dtype,
    detailed: bool,
    options: CrossEntropyOptions,
) -> tuple[Tensor, Tensor]:
    """Each row's results, and `saved`, both in the compute type.

    The results are `[2, *rows]`: the loss and the row's share of a mean's denominator, both zero if
    it is ignored. `detailed` adds `log(sum(exp(x - row_max)))` and the entropy.
    """
    return allocate_per_row(logits, 4 if detailed else 2, dtype), allocate_per_row(logits, 3, dtype)


@kernel()
def cross_entropy_reduced(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    dtype: torch.dtype,
    mean: bool,
    options: CrossEntropyOptions,
) -> tuple[Tensor, Tensor, Tensor]:
    """The sum or mean of the rows' losses, added in a fixed order; `saved`; and `row_scale`.

    That is the factor on each row's loss: 1, or the reciprocal of a mean's denominator.
    """
    saved = allocate_per_row(logits, 3, dtype)
    return logits.new_empty((), dtype=dtype), saved, saved.new_empty(())


@kernel()
def cross_entropy_backward(
    dloss: Tensor,
    row_scale: Tensor | None,
    saved: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: CrossEntropyOptions,
) -> Tensor:
    """The gradient of the logits. `dloss` is one number or one a row, in any floating-point dtype.

    An ignored row gets zeros, whatever `dloss` holds. A target is only compared with, so one that
    is out of range matches no class.
    """
    return torch.empty_like(logits)


@kernel(overwrites=["logits"])
def cross_entropy_backward_(
    dloss: Tensor,
    saved: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: CrossEntropyOptions,
) -> None:
    """Overwrites the logits with their gradient."""


class CrossEntropy(Operation):
    #: Without a reduction there is no `row_scale`.
    outputs = ("loss", "saved", "row_scale")
    unbatched_inputs = (2,)

    @staticmethod
    def forward(
        backend: Backend, call: LossCall, logits: Tensor, target: Tensor, weight: Any
    ) -> Any:
        options, reduction, dtype = call
        if reduction != "none":
            mean = reduction == "mean"
            return cross_entropy_reduced(backend, logits, target, weight, dtype, mean, *options)
        results, saved = cross_entropy(backend, logits, target, weight, dtype, False, *options)
        # Always a copy: compiled by torch 2.11, a result that `to` passed through gets no gradient.
        return results[0].to(dtype, copy=True), saved

    @staticmethod
    def backward(
        backend: Backend, call: LossCall, needs: Any, dloss: Tensor, *saved: Any
    ) -> tuple[Tensor | None, Tensor | None]:
        dtarget = _compute_target_gradient(backend, call, dloss, *saved) if needs[1] else None
        dlogits = CrossEntropyGradient.call(backend, call, dloss, *saved) if needs[0] else None
        return dlogits, dtarget

    @staticmethod
    def jvp(backend: Backend, call: LossCall, tangents: Any, *saved: Any) -> Tensor:
        terms = tangents[0] * _compute_unit_gradient(backend, call, *saved)
        dim = 1 if call.reduction == "none" else None
        return cast(terms.sum(dim, dtype=compute_dtype(terms.dtype)), call.dtype)

    @staticmethod
    def vmap(
        run: Callable[..., Any], call: LossCall, logits: Tensor, target: Tensor, weight: Any
    ) -> list[Tensor]:
        """Treats the batch as more rows, and reduces each sample's losses afterwards."""
        (options, reduction, dtype), wide = call, compute_dtype(logits.dtype)
        logits, target = _move_classes_second(logits, target)
        losses, saved = run(LossCall(options, "none", wide), logits, target, weight)
        if reduction == "none":
            return [cast(losses, dtype), saved.movedim(0, 1)]
        total = losses.flatten(1).sum(1)
        if reduction == "mean":
            shares = compute_mean_shares(target, weight, options.ignore_index, wide)
            denominator = shares.flatten(1).sum(1)
        else:
            denominator = total.new_ones(total.shape)
        return [cast(total / denominator, dtype), saved.movedim(0, 1), denominator.reciprocal()]

    @staticmethod
    def has_kernel(call: LossCall, logits: Tensor, target: Tensor, weight: Any) -> bool:
        return logits.numel() != 0 and (weight is None or not needs_grad(weight))

    @classmethod
    def has_rules(cls, call: LossCall, logits: Tensor, target: Tensor, weight: Any) -> bool:
        """Only the logits vary, and each row's Hessian is a multiple of softmax's Jacobian."""
        options = call.options
        return (
            (options.scale, options.softcap, options.z_loss) == (1, 0, 0)
            and (call.dtype != torch.float64 or logits.dtype == torch.float64)
            and is_constant(weight)
            and (not target.is_floating_point() or is_constant(target))
        )

    @staticmethod
    def reference(call: LossCall, logits: Tensor, target: Tensor, weight: Any) -> Tensor:
        options, reduction, dtype = call
        wide = compute_dtype(torch.promote_types(logits.dtype, dtype))

        def compute_losses(logits: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
            return compute_cross_entropy(logits, target, weight, wide, options)

        losses, denominator = recompute(compute_losses, (logits, target), (weight,), dim=0), None
        if reduction == "mean":
            denominator = compute_mean_shares(target, weight, options.ignore_index, wide).sum()
        return reduce_losses(losses, denominator, reduction).to(dtype)


class CrossEntropyGradient(Operation):
    """`dloss * (mass * softmax(logits) - q)`, where `mass` is the sum of the weighted target `q`.

    Its inputs are `dloss`, and what `CrossEntropy` saved. The derivative with respect to `logits`
    includes the path through `saved`. It is differentiated only if `CrossEntropy.has_rules`.
    """

    unbatched_inputs = (3,)

    @staticmethod
    def forward(
        backend: Backend,
        call: LossCall,
        dloss: Tensor,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        saved: Tensor,
        row_scale: Tensor | None = None,
    ) -> Tensor:
        operands = dloss, row_scale, saved, logits, target, weight
        return cross_entropy_backward(backend, *operands, *call.options)

    @staticmethod
    def backward(
        backend: Backend, call: LossCall, needs: Any, grad: Tensor, dloss: Tensor, *saved: Any
    ) -> tuple[Tensor | None, Tensor | None]:
        of_dloss = CrossEntropy.jvp(backend, call, [grad], *saved) if needs[0] else None
        return of_dloss, _multiply_hessian(backend, call, grad, dloss, *saved) if needs[1] else None

    @classmethod
    def jvp(
        cls, backend: Backend, call: LossCall, tangents: Any, dloss: Tensor, *saved: Any
    ) -> Any:
        terms = [] if tangents[0] is None else [cls.call(backend, call, tangents[0], *saved)]
        if tangents[1] is not None:
            terms.append(_multiply_hessian(backend, call, tangents[1], dloss, *saved))
        return add_terms(terms)

    @staticmethod
    def vmap(run: Callable[..., Any], call: LossCall, dloss: Tensor, *inputs: Any) -> list[Tensor]:
        logits, target, weight, saved, *row_scale = inputs
        saved = saved.movedim(1, 0)
        if row_scale:
            dloss = (dloss * row_scale[0]).reshape(-1, *[1] * (saved.dim() - 2))
        unreduced = LossCall(call.options, "none", saved.dtype)
        operands = *_move_classes_second(logits, target), weight, saved
        return [run(unreduced, dloss.expand(saved.shape[1:]), *operands)[0].movedim(1, 2)]

    @staticmethod
    def batched_gradient(backend: Backend, call: LossCall, dloss: Tensor, *saved: Any) -> Tensor:
        return _scale_rows(call, dloss, _compute_unit_gradient(backend, call, *saved), saved[1])

    @staticmethod
    def reference(call: LossCall, dloss: Tensor, logits: Tensor, *saved: Any) -> Tensor:
        target, weight = saved[:2]
        unit = torch.func.grad(lambda x: CrossEntropy.reference(call, x, target, weight).sum())
        return _scale_rows(call, dloss, unit(logits), target)


def _move_classes_second(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """For logits of `[batch, rows, classes, ...]`."""
    return logits.movedim(2, 1), target.movedim(2, 1) if target.is_floating_point() else target


def _compute_unit_gradient(backend: Backend, call: LossCall, *saved: Any) -> Tensor:
    """The gradient of the logits for an upstream gradient of 1."""
    statistics = saved[3]
    shape = statistics.shape[1:] if call.reduction == "none" else ()
    ones = torch.ones(shape, dtype=statistics.dtype, device=statistics.device)
    return CrossEntropyGradient.call(backend, call, ones, *saved)


def _scale_rows(call: LossCall, dloss: Tensor, unit_gradient: Tensor, target: Tensor) -> Tensor:
    rows = dloss.expand(unit_gradient.select(1, 0).shape)
    if not target.is_floating_point():
        rows = torch.where(target == call.options.ignore_index, 0, rows)
    return (rows.unsqueeze(1) * unit_gradient).to(unit_gradient.dtype)


def _multiply_hessian(
    backend: Backend, call: LossCall, vector: Tensor, dloss: Tensor, *inputs: Any
) -> Tensor:
    logits, target, weight, saved, *row_scale = inputs
    dtype, (ignore_index, smoothing, *_) = logits.dtype, call.options
    softmax = Softmax.call(backend, SoftmaxCall(SoftmaxOptions(1), dtype, dtype), logits, None)
    product = SoftmaxGradient.call(backend, (dtype, 1, False, 1.0), vector, softmax)
    if target.is_floating_point():
        weighted = target if weight is None else target * align_channels(weight, target.dim())
        mass = weighted.sum(1, dtype=saved.dtype)
    else:
        mass = compute_mean_shares(target, weight, ignore_index, saved.dtype)
    if smoothing:
        mass = (1 - smoothing) * mass + smoothing * (1 if weight is None else weight.mean())
    upstream = dloss * row_scale[0] if row_scale else dloss
    product = (product * (upstream * mass).unsqueeze(1)).to(dtype)
    if target.is_floating_point():
        return product
    fill = Tensor.masked_fill_ if is_mutable(product) else Tensor.masked_fill
    return fill(product, (target == ignore_index).unsqueeze(1), 0)


def _compute_target_gradient(
    backend: Backend, call: LossCall, dloss: Tensor, *inputs: Any
) -> Tensor:
    """The gradient of target probabilities, computed in one buffer."""
    (x, target, weight, saved, *row_scale), options = inputs, call.options
    wide = saved.dtype
    upstream = (dloss * row_scale[0] if row_scale else dloss.unsqueeze(1)).to(wide)
    if options.softcap or options.scale != 1:
        x = x.to(wide, copy=True).mul_(options.scale / (options.softcap or 1))
        x = x.tanh_().mul_(options.softcap) if options.softcap else x
    log_p = Softmax.call(backend, SoftmaxCall(SoftmaxOptions(1, log=True), wide, x.dtype), x, None)
    # A class whose logit is -inf adds nothing to a finite loss.
    log_p.nan_to_num_(math.nan, math.inf, 0.0).mul_(upstream * (options.label_smoothing - 1))
    if weight is not None:
        log_p.mul_(align_channels(weight, x.dim()))
    return log_p.to(target.dtype)
