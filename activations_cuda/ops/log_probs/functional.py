"""The log-probabilities of chosen tokens, for preference and policy-gradient losses."""

import math
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from ...dispatch.modes import is_dtensor, is_readable, is_untransformed
from ...distributed import support as distributed
from ...options import compute_dtype
from .. import checks
from ..cross_entropy.functional import check_loss_options
from ..cross_entropy.operation import CrossEntropy, LossCall
from ..linear_head import functional as head
from ..linear_head.call import Operands
from ..linear_head.criterion import HeadOptions
from ..linear_head.selected import compute_selected_logits, gather_logits
from .support import score_support


def _check_index(index: Tensor, x: Tensor) -> tuple[Tensor, bool]:
    """The ids for the rows of `x` as `[..., k]`, and whether they came with that last dimension."""
    checks.check_device("index", index, x)
    if index.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(f"index must hold token ids as int64 or int32, got dtype {index.dtype}")
    tokens, has_id_dim = x.shape[:-1], index.dim() == x.dim()
    if (index.shape[:-1] if has_id_dim else index.shape) != tokens:
        raise RuntimeError(
            f"index must have shape {list(tokens)}, or that and a last dimension of several ids "
            f"for each token; got {list(index.shape)}"
        )
    return (index if has_id_dim else index.unsqueeze(-1)).long(), has_id_dim


def _check_support(support_ids: Tensor, x: Tensor) -> None:
    checks.check_device("support_ids", support_ids, x)
    if support_ids.dtype not in (torch.int64, torch.int32):
        raise RuntimeError(
            f"support_ids must hold token ids as int64 or int32, got dtype {support_ids.dtype}"
        )
    if support_ids.dim() != x.dim() or support_ids.shape[:-1] != x.shape[:-1]:
        raise RuntimeError(
            f"support_ids must have shape {list(x.shape[:-1])} and a last dimension of ids for "
            f"each token, got {list(support_ids.shape)}"
        )


def _check_token_scales(scale: Tensor, x: Tensor, ids: Tensor, ignore_index: int) -> Tensor:
    """A scale for each token of `x`, in its compute type, and 1 for an ignored token."""
    if scale.requires_grad:
        raise TypeError("logit_scale gets no gradient, got a tensor that requires grad")
    if scale.is_complex():
        raise TypeError(f"logit_scale must be real, got dtype {scale.dtype}")
    counted = (ids != ignore_index).any(-1)
    checks.check_broadcast("logit_scale", scale, counted)
    if is_dtensor(scale) != is_dtensor(counted):
        scale, counted = distributed.replicate_plain_tensors(scale, counted)
    scales = torch.where(counted, scale.to(compute_dtype(x.dtype)), 1)
    is_valid = (scales > 0) & (scales < math.inf)
    if not (is_readable(scales) and is_untransformed(scales)):
        return torch.where(is_valid, scales, math.nan)  # An error would need a synchronization.
    if not is_valid.all():
        invalid = float(scales[~is_valid][0])
        raise ValueError(f"logit_scale must be positive and finite, got {invalid}")
    return scales


def _check_options(
    x: Tensor,
    ids: Tensor,
    support_ids: Tensor | None,
    scale: float | Tensor,
    softcap: float | None,
    ignore_index: int,
    entropy: bool,
) -> tuple[HeadOptions, Tensor | None]:
    """The options, and each token's scale if `scale` is a tensor."""
    # As elsewhere in PyTorch, a CPU scalar goes with tensors on any device.
    is_number = not isinstance(scale, Tensor) or (
        scale.is_cpu and not x.is_cpu and scale.numel() == 1
    )
    checked = check_loss_options(
        "none", ignore_index, 0.0, scale if is_number else 1.0, softcap, 0.0
    )
    token_scales = None
    if isinstance(scale, Tensor) and not is_number:
        token_scales = _check_token_scales(scale, x, ids, checked.ignore_index)
    if support_ids is not None:
        _check_support(support_ids, x)
    # One id's log-probability alone is minus a cross-entropy, whose kernels do less work.
    is_loss = is_number and support_ids is None and not entropy and ids.shape[-1] == 1
    criterion = "cross_entropy" if is_loss else "log_probs"
    return HeadOptions(criterion, compute_dtype(x.dtype), bool(entropy), *checked), token_scales


def _format_results(options: HeadOptions, results: list[Tensor], has_id_dim: bool) -> Any:
    if options.criterion == "cross_entropy":
        log_probs = 0 - results[0]  # Negating would give an ignored id -0.
        return log_probs.unsqueeze(-1) if has_id_dim else log_probs
    log_probs = results[0] if has_id_dim else results[0].squeeze(-1)
    return (log_probs, results[1]) if options.detailed else log_probs


def token_log_probs(
    logits: Tensor,
    index: Tensor,
    *,
    support_ids: Tensor | None = None,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    logits_dtype: torch.dtype | None = None,
) -> Any:
    """`logits.log_softmax(-1)` at the ids in `index`, in float32, or float64 for float64 logits.

    Args:
        logits: `[..., classes]`.
        index: One id for each token, `[...]`, or `k` of them, `[..., k]`. The result has its shape.
        support_ids: `[..., k]`, the classes that a sampler kept for each token. The distribution is
            normalised over them. A negative id is padding, and a repeated one counts once. An id of
            `index` outside its support gives -inf, and no gradient.
        logit_scale: Multiplies the logits, before `softcap`. It is one over a sampling temperature.
            A tensor broadcasts to the tokens' shape, `[...]`, and gets no gradient.
        softcap: Logits become `softcap * tanh(logits / softcap)`.
        ignore_index: An id that gives 0, and no gradient.
        return_entropy: Return `(log_probs, entropy)`, both with gradients. The entropy is `[...]`,
            and 0 for a token whose ids are all ignored or whose support is empty.
        logits_dtype: `torch.float32` makes lazy logits skip their rounding to a half type. Any
            other half-type logits are already rounded, and give a warning.
    """
    if has_torch_function_variadic(logits, index, support_ids, logit_scale):
        return handle_torch_function(
            token_log_probs,
            (logits, index, support_ids, logit_scale),
            logits,
            index,
            support_ids=support_ids,
            logit_scale=logit_scale,
            softcap=softcap,
            ignore_index=ignore_index,
            return_entropy=return_entropy,
            logits_dtype=logits_dtype,
        )
    head.check_logits("logits", logits)
    ids, has_id_dim = _check_index(index, logits)
    head.check_logits_dtype(logits_dtype, "logits", logits)
    if logits_dtype is not None and logits.dtype != logits_dtype:
        warnings.warn(
            f"logits_dtype={logits_dtype} has no effect on logits that are already rounded to "
            f"{logits.dtype}: call linear_token_log_probs with the output layer's input",
            stacklevel=2,
        )
    options, token_scales = _check_options(
        logits, ids, support_ids, logit_scale, softcap, ignore_index, return_entropy
    )
    if support_ids is not None:
        labels = ids, support_ids, token_scales
        if is_dtensor(logits):
            results = distributed.score_logits(options, logits, *labels)
        else:
            select_logits = partial(gather_logits, logits)
            results = score_support(options, select_logits, logits.shape[-1], *labels)
        return _format_results(options, results, has_id_dim)
    if options.criterion == "log_probs":
        results = head.score_logits(options, [logits], ids, token_scales)
        return _format_results(options, results, has_id_dim)
    x, target = (
        (logits.movedim(-1, 1), ids.squeeze(-1)) if logits.dim() > 1 else (logits[None], ids)
    )
    checked = check_loss_options("none", ignore_index, 0.0, logit_scale, softcap, 0.0)
    losses = CrossEntropy.apply(LossCall(checked, "none", options.dtype), x, target, None)
    return _format_results(options, [losses if logits.dim() > 1 else losses[0]], has_id_dim)


def linear_token_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    linear_bias: Tensor | None = None,
    support_ids: Tensor | None = None,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    logits_dtype: torch.dtype | None = None,
) -> Any:
    """`token_log_probs(linear(input, linear_weight, linear_bias), index)`, a chunk at a time.

    Args:
        input: `[..., features]`.
        linear_weight: `[classes, features]`.
        support_ids: As in `token_log_probs`. Only these rows of `linear_weight` are read, unless
            they are so many that a matmul with all rows is faster.
        logits_dtype: `torch.float32` never rounds the logits of half-type operands to 16 bits, and
            allows a float32 `input` with a half-type layer.

    The other arguments are those of `token_log_probs`.
    """
    if has_torch_function_variadic(
        input, linear_weight, index, linear_bias, support_ids, logit_scale
    ):
        return handle_torch_function(
            linear_token_log_probs,
            (input, linear_weight, index, linear_bias, support_ids, logit_scale),
            *(input, linear_weight, index),
            linear_bias=linear_bias,
            support_ids=support_ids,
            logit_scale=logit_scale,
            softcap=softcap,
            ignore_index=ignore_index,
            return_entropy=return_entropy,
            logits_dtype=logits_dtype,
        )
    layer = head.check_layer("input", "linear_", input, linear_weight, linear_bias, logits_dtype)
    ids, has_id_dim = _check_index(index, input)
    options, token_scales = _check_options(
        layer.input, ids, support_ids, logit_scale, softcap, ignore_index, return_entropy
    )
    options = options._replace(has_wide_logits=logits_dtype is not None)
    if support_ids is not None:
        arguments = ids, support_ids, token_scales
        if is_dtensor(input):
            results = distributed.score_linear(options, layer, *arguments)
        else:
            dtype = options.get_logits_dtype(layer.input)
            select_logits = partial(compute_selected_logits, layer, dtype)
            results = score_support(options, select_logits, linear_weight.shape[0], *arguments)
        return _format_results(options, results, has_id_dim)
    labels = ids if options.criterion == "log_probs" else ids.squeeze(-1)
    is_cast = layer.weight.dtype != linear_weight.dtype
    operands = Operands(*layer, labels=labels, token_scales=token_scales)
    results = head.score_layers(options, operands, "none", options.dtype, is_cast)
    return _format_results(options, results, has_id_dim)
