"""A student's divergence from a teacher's distribution over the same classes."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from ...dispatch.modes import needs_grad
from ...options import compute_dtype
from .. import checks
from ..arithmetic import reduce_losses
from ..linear_head import functional as head
from ..linear_head.call import Operands
from ..linear_head.criterion import HeadOptions


def _check_options(
    student: Tensor,
    teacher: Tensor,
    reduction: str,
    beta: float,
    temperature: float,
    logit_scale: float,
    softcap: float | None,
    teacher_logit_scale: float,
    teacher_softcap: float | None,
) -> HeadOptions:
    """Dividing a capped logit by the temperature is dividing both its scale and its cap."""
    checks.check_reduction(reduction)
    checks.check_probability("beta", beta)
    temperature = checks.check_positive("temperature", temperature)

    def divide_by_temperature(name: str, value: float) -> float:
        return checks.check_positive(name, value) / temperature

    return HeadOptions(
        "divergence",
        compute_dtype(torch.promote_types(student.dtype, teacher.dtype)),
        scale=divide_by_temperature("logit_scale", logit_scale),
        softcap=0.0 if softcap is None else divide_by_temperature("softcap", softcap),
        teacher_scale=divide_by_temperature("teacher_logit_scale", teacher_logit_scale),
        teacher_softcap=0.0
        if teacher_softcap is None
        else divide_by_temperature("teacher_softcap", teacher_softcap),
        beta=float(beta),
    )


def _check_mask(mask: Tensor | None, x: Tensor) -> Tensor | None:
    if mask is None:
        return None
    checks.check_device("mask", mask, x)
    checks.check_shape("mask", mask, x.shape[:-1])
    if mask.is_floating_point() or mask.is_complex():
        raise RuntimeError(f"mask must hold booleans or integers, got dtype {mask.dtype}")
    return mask.bool()


def _promote(tensor: Any, options: HeadOptions) -> Any:
    """A tensor, or None, in float64 if either side is."""
    return tensor.double() if tensor is not None and options.dtype == torch.float64 else tensor


def distillation_loss(
    logits: Tensor,
    teacher_logits: Tensor,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
) -> Tensor:
    """The divergence of two sets of logits `[..., classes]`, in float32, or float64 for float64.

    Only `logits`, the student's, get a gradient.

    Args:
        beta: 0 is `KL(teacher || student)`, and 1 is `KL(student || teacher)`. Between them it is
            `beta KL(teacher || m) + (1 - beta) KL(student || m)`, for the mixture
            `m = beta teacher + (1 - beta) student`.
        temperature: Divides both sides' logits, after their scale and cap. The loss is not
            multiplied by its square.
        mask: `[...]`, false or 0 for a token that does not count.
        reduction: "mean" over the tokens that count, "sum", or "none".
        logit_scale: Multiplies the student's logits, before `softcap`.
        softcap: The student's logits become `softcap * tanh(logits / softcap)`.
    """
    if has_torch_function_variadic(logits, teacher_logits, mask):
        return handle_torch_function(
            distillation_loss,
            (logits, teacher_logits, mask),
            logits,
            teacher_logits,
            beta=beta,
            temperature=temperature,
            mask=mask,
            reduction=reduction,
            logit_scale=logit_scale,
            softcap=softcap,
            teacher_logit_scale=teacher_logit_scale,
            teacher_softcap=teacher_softcap,
        )
    head.check_logits("logits", logits)
    checks.check_floating("teacher_logits", teacher_logits)
    checks.check_device("teacher_logits", teacher_logits, logits)
    checks.check_shape("teacher_logits", teacher_logits, logits.shape)
    scalings = logit_scale, softcap, teacher_logit_scale, teacher_softcap
    options = _check_options(logits, teacher_logits, reduction, beta, temperature, *scalings)
    mask = _check_mask(mask, logits)
    sides = [_promote(logits, options), _promote(teacher_logits.detach(), options)]
    (losses,) = head.score_logits(options, sides, mask)
    if reduction != "mean":
        return reduce_losses(losses, None, reduction)
    return losses.mean() if mask is None else losses.sum() / mask.sum()


def linear_distillation_loss(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    logits_dtype: torch.dtype | None = None,
) -> Tensor:
    """`distillation_loss` of two output layers' logits, a chunk at a time.

    Args:
        input: `[..., features]`.
        linear_weight: `[classes, features]`.
        teacher_input: `[..., teacher_features]`.
        teacher_weight: `[classes, teacher_features]`.
        logits_dtype: `torch.float32` rounds neither side's logits to 16 bits, and allows a float32
            input with a half-type layer.

    The other arguments are those of `distillation_loss`.
    """
    tensors = input, linear_weight, teacher_input, teacher_weight, linear_bias, teacher_bias, mask
    keywords: dict[str, Any] = {
        "beta": beta,
        "temperature": temperature,
        "mask": mask,
        "reduction": reduction,
        "logit_scale": logit_scale,
        "softcap": softcap,
        "teacher_logit_scale": teacher_logit_scale,
        "teacher_softcap": teacher_softcap,
    }
    if has_torch_function_variadic(*tensors):
        keywords |= {
            "linear_bias": linear_bias,
            "teacher_bias": teacher_bias,
            "logits_dtype": logits_dtype,
        }
        return handle_torch_function(linear_distillation_loss, tensors, *tensors[:4], **keywords)
    checks.check_floating("input", input)
    checks.check_floating("linear_weight", linear_weight)
    is_rounded = logits_dtype is None
    if (
        is_rounded
        and checks.is_autocasting(input)
        and not needs_grad(input, linear_weight, linear_bias)
    ):
        # Chunks need autocast's copies of both sides at once, which can outweigh the logits.
        logit_count = math.prod(input.shape[:-1]) * math.prod(linear_weight.shape[:-1])
        if logit_count <= input.numel() + linear_weight.numel():
            logits = F.linear(input, linear_weight, linear_bias)
            teacher_logits = F.linear(teacher_input, teacher_weight, teacher_bias)
            return distillation_loss(logits, teacher_logits, **keywords)
    student = head.check_layer("input", "linear_", input, linear_weight, linear_bias, logits_dtype)
    checks.check_device("teacher_input", teacher_input, input)
    teacher = head.check_layer(
        "teacher_input", "teacher_", teacher_input, teacher_weight, teacher_bias, logits_dtype
    )
    features = teacher_input.shape[-1]
    checks.check_shape("teacher_input", teacher_input, (*input.shape[:-1], features))
    checks.check_shape("teacher_weight", teacher_weight, (linear_weight.shape[0], features))
    scalings = logit_scale, softcap, teacher_logit_scale, teacher_softcap
    options = _check_options(student.input, teacher.input, reduction, beta, temperature, *scalings)
    options = options._replace(has_wide_logits=not is_rounded)
    fixed = [None if tensor is None else tensor.detach() for tensor in teacher]
    layers = [_promote(tensor, options) for tensor in (*student, *fixed)]
    operands = Operands._make([*layers, _check_mask(mask, input), None, None])
    is_cast = student.weight.dtype != linear_weight.dtype
    return head.score_layers(options, operands, reduction, options.dtype, is_cast)[0]
