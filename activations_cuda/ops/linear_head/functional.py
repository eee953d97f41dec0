"""What the heads share: their checks, and the route from checked arguments to results."""

from typing import Any

import torch
from torch import Tensor

from ...dispatch.backends import has_kernels, select_backend
from ...dispatch.modes import is_dtensor, needs_grad
from ...distributed import heads as distributed
from .. import checks
from ..arithmetic import reduce_losses
from ..cross_entropy.criterion import CrossEntropyCriterion
from ..cross_entropy.operation import CrossEntropy, LossCall
from . import operation
from .call import Head, Linear, Operands, unflatten_tokens
from .criterion import HeadOptions


def check_logits(name: str, logits: Tensor) -> None:
    checks.check_floating(name, logits)
    if logits.dim() == 0 or logits.shape[-1] == 0:
        raise IndexError(
            f"{name} must end in a dimension of classes, got shape {list(logits.shape)}"
        )


def check_logits_dtype(logits_dtype: torch.dtype | None, name: str, x: Tensor) -> None:
    """`x`, called `name`, is the logits or a linear layer's input."""
    if logits_dtype is not None and logits_dtype != torch.float32:
        raise ValueError(f"logits_dtype must be torch.float32 or None, got {logits_dtype!r}")
    if logits_dtype is not None and x.dtype == torch.float64:
        raise ValueError(f"logits_dtype=torch.float32 would round the logits of float64 {name}")


def check_layer(
    name: str,
    prefix: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    logits_dtype: torch.dtype | None = None,
    matrix: bool = True,
) -> Linear:
    """An output layer and its input, called `name`, as autocast hands them to a matmul."""
    checks.check_floating(name, x)
    checks.check_floating(f"{prefix}weight", weight)
    check_logits_dtype(logits_dtype, name, x)
    prototype = x
    if logits_dtype == x.dtype and weight.dtype in (torch.bfloat16, torch.float16):
        # A float32 input may have a half-type layer, so check that against an input of its dtype.
        prototype = x.new_empty((), dtype=weight.dtype).expand(x.shape)
    weight, bias = checks.check_linear_operands(prototype, weight, bias, prefix, matrix)
    if matrix and weight.shape[0] == 0:
        raise IndexError(f"{prefix}weight must have a row for each class, got {list(weight.shape)}")
    # The input is cast last, as by `F.linear`, so backward frees its half-type gradient first.
    return Linear(checks.autocast_narrow(x), weight, bias)


def score_logits(
    options: HeadOptions,
    logits: list[Tensor],
    labels: Tensor | None,
    token_scales: Tensor | None = None,
) -> list[Tensor]:
    """A criterion's results for each token."""
    if is_dtensor(logits[0]):
        return distributed.score(options, logits, labels, token_scales)
    head = Head(select_backend(*logits, labels, token_scales), options)
    return operation.score(head, logits, labels, None, token_scales)


def score_layers(
    options: HeadOptions,
    operands: Operands,
    reduction: str,
    dtype: torch.dtype,
    weight_is_cast: bool,
    chunk: int | None = None,
) -> list[Tensor]:
    """A criterion's results, the first of them reduced and in `dtype`."""
    backend, uniform = select_backend(*operands), reduction != "none"
    if is_dtensor(operands.input):
        first, *others = distributed.score_linear(
            options, operands, reduction, chunk, weight_is_cast
        )
        return [first.to(dtype), *others]

    head, leading = Head(backend, options), operands.input.shape[:-1]
    operands = operands.with_flat_tokens()
    x, weight, class_weight = operands.input, operands.weight, operands.class_weight
    labels: Any = operands.labels
    plan = operation.plan_head(head, operands, uniform, chunk, weight_is_cast)
    is_plain_loss = options.criterion == "cross_entropy" and not options.detailed
    if (
        plan is None
        and is_plain_loss
        and (has_kernels(backend) or needs_grad(labels, class_weight))
    ):
        # `cross_entropy` reduces in its kernel, and can differentiate target probabilities.
        (logits,) = operation.compute_whole_logits(head, operands)
        loss = CrossEntropyCriterion(backend, options, labels, class_weight, weight.shape[0])
        logits = loss.unflatten_classes(logits)
        call = LossCall(loss.loss_options, reduction, dtype)
        first = CrossEntropy.apply(call, logits, labels, class_weight)
        return [first if uniform else unflatten_tokens(first, leading)]
    criterion = head.create_criterion(labels, class_weight, x.shape[0], weight.shape[0])
    denominator = criterion.compute_denominator(x, labels) if reduction == "mean" else None
    results = operation.score_linear(head, operands, plan, denominator)
    first, *others = [unflatten_tokens(result, leading) for result in results]
    return [reduce_losses(first, denominator, reduction).to(dtype), *others]
