"""Cross-entropy of logits, or fused with the linear layer that computes them."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from ...dispatch import call_cached
from ...dispatch.modes import needs_grad
from ...options import FLOATS, TokenStats, check_integer, check_number, compute_dtype, memoized
from .. import checks
from ..linear_head import functional as head
from ..linear_head.call import Operands
from ..linear_head.criterion import HeadOptions
from .operation import CrossEntropy, LossCall
from .reference import CrossEntropyOptions


@memoized
def check_loss_options(
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    scale: float,
    softcap: float | None,
    z_loss: float,
) -> CrossEntropyOptions:
    checks.check_reduction(reduction)
    checks.check_probability("label_smoothing", label_smoothing, RuntimeError)
    scale, z_loss = check_number("logit_scale", scale), check_number("z_loss", z_loss)
    cap = 0.0 if softcap is None else check_number("softcap", softcap)
    if softcap is not None and not 0 < cap < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None; got {softcap}")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, got {z_loss}")
    if not 0 < scale < math.inf:
        raise ValueError(f"logit_scale must be positive and finite, got {scale}")
    ignore_index = check_integer("ignore_index", ignore_index)
    return CrossEntropyOptions(ignore_index, float(label_smoothing), scale, cap, z_loss)


def check_target(
    target: Tensor, x: Tensor, shape: tuple[int, ...], class_dim: int, ignore_index: int
) -> Tensor:
    """The target for logits of `shape`: probabilities, or int64 class indices."""
    checks.check_device("target", target, x)
    shape = tuple(shape)  # A `torch.Size` is slow to slice.
    rows = shape[:class_dim] + shape[class_dim + 1 :]
    if target.dtype is torch.int64 and target.shape == rows:
        return target
    if target.dim() == len(shape) and target.shape == shape:
        checks.check_floating("a target of the logits' shape, holding probabilities,", target)
        if ignore_index >= 0:
            raise RuntimeError(f"ignore_index needs class indices as target, got {ignore_index}")
        return target
    if not rows and target.shape == (1,):
        target = target[0]
    if target.shape != rows:
        other_batch = target.dim() > 0 and target.shape[:1] != rows[:1]
        raise (ValueError if other_batch else RuntimeError)(
            f"target must have shape {list(rows)} for class indices or {list(shape)} for "
            f"probabilities, got {list(target.shape)}"
        )
    if target.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(f"target must hold class indices as int64, got dtype {target.dtype}")
    return target.long()


def resolve_dtype_and_weight(
    x: Tensor, target: Tensor, weight: Tensor | None, classes: int, dtype: torch.dtype | None
) -> tuple[torch.dtype, Tensor | None]:
    """The type of the loss on logits typed like `x`, and the class weights in its compute type."""
    soft, autocast = target.is_floating_point(), checks.is_autocasting(x)
    if weight is not None:
        checks.check_device("weight", weight, x)
        checks.check_floating("weight", weight)
        checks.check_shape("weight", weight, (classes,))
        if not (soft or autocast or weight.dtype == dtype):
            checks.check_dtype("weight", weight, x.dtype)
        if not soft and needs_grad(weight):
            raise RuntimeError("weight cannot require grad when target holds class indices")
    if dtype is None:
        dtype = torch.float32 if autocast else x.dtype
        if soft:
            dtype = torch.promote_types(dtype, target.dtype)
            dtype = dtype if weight is None else torch.promote_types(dtype, weight.dtype)
    elif dtype not in FLOATS:
        raise RuntimeError(f"dtype must be floating-point, got {dtype}")
    if weight is not None:
        weight = weight.to(compute_dtype(torch.promote_types(x.dtype, dtype)))
    return dtype, weight


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, saving only the logits and three numbers a row.

    Args:
        softcap: Logits become `softcap * tanh(logits / softcap)`.
        z_loss: Adds `z_loss * logsumexp ** 2` to each row that counts.
        dtype: The type of the loss, so that half logits can give a float32 loss.
    """
    if has_torch_function_variadic(input, target, weight):
        return handle_torch_function(
            cross_entropy,
            (input, target, weight),
            *(input, target, weight, size_average, ignore_index, reduce, reduction),
            label_smoothing,
            softcap=softcap,
            z_loss=z_loss,
            dtype=dtype,
        )
    if size_average is not None or reduce is not None:
        reduction = torch.nn.NLLLoss(size_average=size_average, reduce=reduce).reduction
    options = reduction, ignore_index, label_smoothing, softcap, z_loss, dtype
    return call_cached(_apply_cross_entropy, input, target, weight, *options)


def _apply_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
    z_loss: float,
    dtype: torch.dtype | None,
) -> Tensor:
    options = check_loss_options(reduction, ignore_index, label_smoothing, 1.0, softcap, z_loss)
    checks.check_floating("input", input)
    shape = input.shape
    if not shape:
        raise IndexError("input must have a dimension of classes, got shape []")
    class_dim = 1 if len(shape) > 1 else 0
    target = check_target(target, input, shape, class_dim, ignore_index)
    dtype, weight = resolve_dtype_and_weight(input, target, weight, shape[class_dim], dtype)
    if class_dim == 0:
        input, target = input[None], target[None]

    loss = CrossEntropy.apply(LossCall(options, reduction, dtype), input, target, weight)
    return loss.reshape(()) if class_dim == 0 else loss


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    dtype: torch.dtype | None = None,
    return_stats: bool = False,
    logits_dtype: torch.dtype | None = None,
) -> Any:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, a chunk at a time.

    Args:
        input: `[..., features]`, with any leading dimensions.
        linear_weight: `[classes, features]`, or `[classes, d1, ..., features]`.
        target: Class indices `[..., d1, ...]`, or probabilities shaped like the logits.
        options: A `torch.nn.LinearCrossEntropyOptions`. Only `batch_chunk_size` is read.
        logit_scale: Multiplies the logits, before `softcap`.
        return_stats: Return `(loss, TokenStats)`, with each token's logsumexp, entropy and top
            class. Ignored tokens have them too.
        logits_dtype: `torch.float32` never rounds the logits of half-type operands to 16 bits, and
            allows a float32 `input` with a half-type layer. The loss is then float32 by default.

    The other arguments are those of `cross_entropy`.
    """
    if has_torch_function_variadic(input, linear_weight, target, linear_bias, weight):
        return handle_torch_function(
            linear_cross_entropy,
            (input, linear_weight, target, linear_bias, weight),
            *(input, linear_weight, target),
            linear_bias=linear_bias,
            weight=weight,
            reduction=reduction,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            options=options,
            logit_scale=logit_scale,
            softcap=softcap,
            z_loss=z_loss,
            dtype=dtype,
            return_stats=return_stats,
            logits_dtype=logits_dtype,
        )
    ignored = -100 if ignore_index is None else ignore_index
    checked = check_loss_options(reduction, ignored, label_smoothing, logit_scale, softcap, z_loss)
    chunk = None if options is None else options.batch_chunk_size
    if chunk is not None and chunk < 1:
        raise ValueError(f"options.batch_chunk_size must be positive, got {chunk}")
    original_weight = linear_weight
    x, linear_weight, linear_bias = head.check_layer(
        "input", "linear_", input, original_weight, linear_bias, logits_dtype, matrix=False
    )
    is_cast = linear_weight.dtype != original_weight.dtype
    leading, classes = x.shape[:-1], linear_weight.shape[:-1]
    if not leading and len(classes) > 1:
        raise RuntimeError(
            f"a linear_weight of shape {list(original_weight.shape)} needs an input with a "
            f"dimension of tokens, got shape {list(x.shape)}"
        )
    target = check_target(target, x, (*leading, *classes), len(leading), ignored)
    if target.is_floating_point() and ignore_index is not None:
        raise RuntimeError(f"ignore_index needs class indices as target, got {ignore_index}")
    if dtype is None and logits_dtype is not None:
        dtype = torch.promote_types(logits_dtype, target.dtype)
    dtype, weight = resolve_dtype_and_weight(linear_weight, target, weight, classes[0], dtype)
    wide = compute_dtype(torch.promote_types(x.dtype, dtype))
    head_options = HeadOptions("cross_entropy", wide, bool(return_stats), *checked)
    if logits_dtype is not None:
        head_options = head_options._replace(has_wide_logits=True)
    if len(classes) > 1:
        linear_weight = linear_weight.flatten(0, -2)
        linear_bias = None if linear_bias is None else linear_bias.flatten()
    operands = Operands(x, linear_weight, linear_bias, labels=target, class_weight=weight)
    loss, *stats = head.score_layers(head_options, operands, reduction, dtype, is_cast, chunk)
    return (loss, TokenStats(*stats)) if return_stats else loss
