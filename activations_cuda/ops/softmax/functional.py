"""The softmaxes."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import (
    handle_torch_function,
    has_torch_function_unary,
    has_torch_function_variadic,
)

from ...dispatch import call_cached
from ...options import FLOATS, check_number, compute_dtype, memoized
from .. import checks
from .operation import SinkSoftmax, Softmax, SoftmaxCall
from .reference import SoftmaxOptions


def _describe_call(
    x: Tensor, mask: Tensor | None, dtype: torch.dtype, options: SoftmaxOptions
) -> SoftmaxCall:
    metadata = (mask.shape, mask.dtype) if mask is not None and mask.requires_grad else None
    return SoftmaxCall(options, dtype, x.dtype, metadata)


def _apply_softmax(
    x: Tensor, mask: Tensor | None, dtype: torch.dtype | None, options: SoftmaxOptions
) -> Tensor:
    if x.dim() == 0:
        return _apply_softmax(x[None], mask, dtype, options)[0]
    if dtype is None:
        dtype = torch.float32 if checks.autocast_widens(x) else x.dtype
    elif x.dtype not in FLOATS or torch.promote_types(x.dtype, dtype) != dtype:
        x = x.to(dtype)  # PyTorch rounds the input first, and this cast loses digits.
    return Softmax.apply(_describe_call(x, mask, dtype, options), x, mask)


def _get_options(name: str, dim: int) -> SoftmaxOptions:
    return SoftmaxOptions(dim, name == "log_softmax", -1.0 if name == "softmin" else 1.0)


@memoized
def _describe_unmasked_call(name: str, dim: int, dtype: torch.dtype) -> SoftmaxCall:
    return SoftmaxCall(_get_options(name, dim), dtype, dtype)


def _select_implicit_dim(name: str, input: Tensor, stacklevel: int) -> int:
    checks.check_tensor("input", input)
    warnings.warn(
        f"Implicit dimension choice for {name} has been deprecated. "
        "Change the call to include dim=X as an argument.",
        stacklevel=stacklevel,
    )
    return 0 if input.dim() in (0, 1, 3) else 1


def _apply_unmasked(name: str, input: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    checks.check_tensor("input", input)
    if input.is_nested or (dtype or input.dtype) not in FLOATS:
        return getattr(F, name)(input, dim, dtype=dtype)
    if dtype is None and input.dim() > 0 and not checks.autocast_widens(input):  # No cast applies.
        call = _describe_unmasked_call(name, checks.wrap_dim(dim, input), input.dtype)
        return Softmax.apply(call, input, None)
    return _apply_softmax(input, None, dtype, _get_options(name, checks.wrap_dim(dim, input)))


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`exp(x) / sum(exp(x))` along `dim`. A wider `dtype` costs no converted copy."""
    if has_torch_function_unary(input):
        return handle_torch_function(softmax, (input,), input, dim, _stacklevel, dtype)
    if dim is None:
        dim = _select_implicit_dim("softmax", input, _stacklevel)
    return call_cached(_apply_unmasked, "softmax", input, dim, dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """The logarithm of `softmax`, accurate for the leading class too."""
    if has_torch_function_unary(input):
        return handle_torch_function(log_softmax, (input,), input, dim, _stacklevel, dtype)
    if dim is None:
        dim = _select_implicit_dim("log_softmax", input, _stacklevel)
    return call_cached(_apply_unmasked, "log_softmax", input, dim, dtype)


def softmin(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    """`softmax(-x)`, without the negated copy."""
    if has_torch_function_unary(input):
        return handle_torch_function(softmin, (input,), input, dim, _stacklevel, dtype)
    if dim is None:
        dim = _select_implicit_dim("softmin", input, _stacklevel)
    return call_cached(_apply_unmasked, "softmin", input, dim, dtype)


def _check_mask(mask: Tensor, x: Tensor) -> None:
    checks.check_device("mask", mask, x)
    if mask.dtype != torch.bool and mask.dtype not in FLOATS:
        raise RuntimeError(f"mask must be boolean or floating-point, got dtype {mask.dtype}")
    checks.check_broadcast("mask", mask, x)


def masked_softmax(
    x: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float = 1.0,
    causal: bool | str = False,
    sink: Tensor | None = None,
) -> Tensor:
    """`softmax(scale * x + mask)` over the last dimension, in one pass.

    Args:
        x: Scores, `[..., queries, keys]`.
        mask: Boolean (True keeps) or additive. It broadcasts to `x`.
        scale: Multiplies `x` before the mask is added.
        causal: True lets query `i` see keys up to `i`, as `scaled_dot_product_attention` does.
            `"lower_right"` aligns the last query with the last key, as a key-value cache needs.
        sink: A logit for each head of `[..., heads, queries, keys]`, or one for all. It joins the
            sum unscaled and takes no output, as in gpt-oss.

    A row with no key left is zero, and so is its gradient.
    """
    if has_torch_function_variadic(x, mask, sink):
        return handle_torch_function(
            masked_softmax, (x, mask, sink), x, mask, scale=scale, causal=causal, sink=sink
        )
    return call_cached(_apply_masked, x, mask, scale, causal, sink)


def _apply_masked(
    x: Tensor, mask: Tensor | None, scale: float, causal: bool | str, sink: Tensor | None
) -> Tensor:
    checks.check_floating("x", x)
    if mask is not None:
        _check_mask(mask, x)
    if causal not in (False, True, "lower_right"):
        raise ValueError(f"causal must be False, True or 'lower_right', got {causal!r}")
    diagonal = None
    if causal:
        if x.dim() < 2:
            raise RuntimeError(f"causal needs x of [..., queries, keys], got shape {list(x.shape)}")
        diagonal = x.shape[-1] - x.shape[-2] if causal == "lower_right" else 0
    options = SoftmaxOptions(
        checks.wrap_dim(-1, x), False, check_number("scale", scale), diagonal, True
    )
    if sink is None:
        return _apply_softmax(x, mask, None, options)
    checks.check_floating("sink", sink)
    checks.check_device("sink", sink, x)
    if x.dim() == 0 or (sink.dim() > 0 and (x.dim() < 3 or sink.shape != x.shape[-3:-2])):
        raise RuntimeError(
            "sink must be a scalar, or have shape [heads] for x of [..., heads, queries, keys]; "
            f"got shapes {list(sink.shape)} and {list(x.shape)}"
        )
    dtype = torch.float32 if checks.autocast_widens(x) else x.dtype
    sink = (sink[:, None] if sink.dim() else sink).to(compute_dtype(dtype)).expand(x.shape[:-1])
    return SinkSoftmax.apply(_describe_call(x, mask, dtype, options), x, mask, sink)[0]
