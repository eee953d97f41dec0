"""The softmaxes, which save their output. Every kernel's result is contiguous."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...dispatch import Backend, Operation, kernel
from ...options import compute_dtype, widen
from ..arithmetic import add_terms, cast
from . import reference
from .reference import SoftmaxOptions

#: The last parameters of `softmax_backward`: `dtype`, `dim`, `log` and `scale`.
type GradientOptions = tuple[torch.dtype, int, bool, float]


class SoftmaxCall(NamedTuple):
    options: SoftmaxOptions
    dtype: torch.dtype
    input_dtype: torch.dtype
    #: The shape and dtype of the mask, if it requires grad.
    mask_metadata: tuple[torch.Size, torch.dtype] | None = None


@kernel(reference=reference.compute_softmax_in_blocks)
def softmax(x: Tensor, mask: Tensor | None, dtype: torch.dtype, options: SoftmaxOptions) -> Tensor:
    """`dtype` may be wider than that of `x`, and sets the compute type.

    `mask` broadcasts to `x`. It is boolean, or additive in any floating-point dtype.
    """
    return x.new_empty(x.shape, dtype=dtype)


@kernel(reference=reference.compute_sink_softmax_in_blocks)
def softmax_with_sink(
    x: Tensor, mask: Tensor | None, sink: Tensor, dtype: torch.dtype, options: SoftmaxOptions
) -> tuple[Tensor, Tensor]:
    """The same with one more logit in each row's sum, and that logit's probability.

    `sink` has the shape of the rows, in the compute type.
    """
    return x.new_empty(x.shape, dtype=dtype), sink.new_empty(sink.shape)


@kernel(reference=reference.compute_gradient_in_blocks)
def softmax_backward(
    dy: Tensor, y: Tensor, dtype: torch.dtype, dim: int, log: bool, scale: float
) -> Tensor:
    """The gradient of the input, in any `dtype`. The forward's result `y` sets the compute type."""
    return y.new_empty(y.shape, dtype=dtype)


@kernel(reference=reference.compute_gradient_with_totals)
def softmax_backward_with_totals(
    dy: Tensor, y: Tensor, dtype: torch.dtype, dim: int, scale: float
) -> tuple[Tensor, Tensor]:
    """The same for a softmax, and each row's sum of `dy * y`."""
    rows = (*y.shape[:dim], *y.shape[dim + 1 :])
    return y.new_empty(y.shape, dtype=dtype), y.new_empty(rows, dtype=compute_dtype(y.dtype))


def _dot(left: Tensor, right: Tensor, dim: int) -> Tensor:
    return (left * right).sum(dim, keepdim=True)


class Softmax(Operation):
    saved, has_reference_kernels = ("y",), True

    @staticmethod
    def forward(backend: Backend, call: SoftmaxCall, x: Tensor, mask: Tensor | None) -> Tensor:
        return softmax(backend, x, mask, call.dtype, *call.options)

    @staticmethod
    def backward(
        backend: Backend, call: SoftmaxCall, needs: Any, dy: Tensor, y: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        dim, log, scale, _, _ = call.options
        dmask, is_shared = None, False
        if call.mask_metadata is not None:
            is_shared = scale == 1 and call.mask_metadata == (y.shape, call.input_dtype)
            if not is_shared:
                dmask = _compute_mask_gradient(backend, dy, y, *call.mask_metadata)
        dx = SoftmaxGradient.call(backend, (call.input_dtype, dim, log, scale), dy, y)
        return dx, dx if is_shared else dmask

    @staticmethod
    def jvp(backend: Backend, call: SoftmaxCall, tangents: Any, y: Tensor) -> Tensor:
        dim, log, scale, _, _ = call.options
        tangent = cast(tangents[0], y.dtype)
        if log:
            return tangent - _dot(tangent, y.exp(), dim)
        return SoftmaxGradient.call(backend, (y.dtype, dim, log, scale), tangent, y)  # Symmetric.

    @staticmethod
    def vmap(run: Callable[..., Any], call: SoftmaxCall, x: Tensor, mask: Tensor | None) -> Any:
        options = call.options._replace(dim=call.options.dim + 1)
        return run(call._replace(options=options), x, mask)

    @classmethod
    def has_rules(cls, call: SoftmaxCall, x: Tensor, mask: Tensor | None) -> bool:
        has_plain_mask = mask is None or (mask.dtype == torch.bool and mask.dim() == x.dim())
        return has_plain_mask and x.numel() > 0

    @classmethod
    def composite(cls, backend: Backend, call: SoftmaxCall, x: Tensor, mask: Tensor) -> Tensor:
        if x.numel() == 0:
            return cls.reference(call, x, mask)
        if mask.dtype == torch.bool:
            return cls.call(backend, call, x, mask.expand_as(x))
        wide = compute_dtype(call.dtype)  # Only the last step may round.
        logits = reference.apply_mask(x.to(wide), mask, call.options)
        unmasked = SoftmaxCall(call.options._replace(scale=1.0, diagonal=None), wide, wide)
        return cls.call(backend, unmasked, logits, None).to(call.dtype)

    @staticmethod
    def reference(call: SoftmaxCall, x: Tensor, mask: Tensor | None) -> Tensor:
        return reference.compute_softmax(x, mask, call.dtype, call.options)


def _compute_mask_gradient(
    backend: Backend, dy: Tensor, y: Tensor, shape: torch.Size, dtype: torch.dtype
) -> Tensor:
    """The gradient of an additive mask, for a softmax over the last dimension."""

    def compute_logits_gradient(dy: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
        return SoftmaxGradient.call(backend, (dtype, y.dim() - 1, False, 1.0), dy, y)

    wide = compute_dtype(y.dtype)
    if shape.numel() == y.numel():
        return compute_logits_gradient(dy, y, dtype).reshape(shape)
    if wide == y.dtype or y.dim() == 1:
        return compute_logits_gradient(dy, y, wide).sum_to_size(shape)
    # The terms are summed unrounded. A piece at a time, they take no more memory than `dx` will.
    pieces = 2 if 4 * shape.numel() <= y.numel() else 4
    sizes = [1] * (y.dim() - len(shape)) + list(shape)
    dim = max([(size, dim) for dim, size in enumerate(y.shape[:-1])])[1]
    is_broadcast, parts = sizes[dim] == 1, []
    for dy_piece, y_piece in zip(dy.chunk(pieces, dim), y.chunk(pieces, dim), strict=True):
        sizes[dim] = 1 if is_broadcast else y_piece.shape[dim]
        parts.append(
            compute_logits_gradient(dy_piece, y_piece, wide)
            .sum_to_size(sizes)
            .to(wide if is_broadcast else dtype)
        )
    return (add_terms(parts) if is_broadcast else torch.cat(parts, dim)).reshape(shape)


class SoftmaxGradient(Operation):
    """`scale * y * (dy - sum(dy * y))`, or with `log`, `dy - exp(y) * sum(dy)`."""

    has_reference_kernels = True

    @staticmethod
    def forward(backend: Backend, options: GradientOptions, dy: Tensor, y: Tensor) -> Tensor:
        return softmax_backward(backend, dy, y, *options)

    @classmethod
    def backward(
        cls, backend: Backend, options: Any, needs: Any, grad: Tensor, dy: Tensor, y: Tensor
    ) -> tuple[Tensor | None, ...]:
        dtype, dim, log, scale = options
        if scale != 1 or dtype != y.dtype:  # Only the last step may round.
            dy, y = widen(dy), widen(y)
            grad = grad.to(y.dtype) * scale
        if log:
            weighted = grad * y.exp()
            ddy = grad - weighted.sum(dim, keepdim=True) if needs[0] else None
            return ddy, weighted * -dy.sum(dim, keepdim=True)
        ddy = cls.call(backend, (y.dtype, dim, False, 1.0), grad, y) if needs[0] else None
        of_y = grad * (dy - _dot(dy, y, dim))
        return ddy, torch.addcmul(of_y, dy, _dot(grad, y, dim), value=-1)

    @staticmethod
    def fused_backward(
        backend: Backend, options: Any, needs: Any, grad: Tensor, dy: Tensor, y: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """Works in place, and takes one of the two sums from the kernel."""
        dtype, dim, log, scale = options
        if log or scale != 1 or dtype != y.dtype or y.numel() == 0:
            return None
        ddy, totals = softmax_backward_with_totals(backend, grad, y, dtype, dim, 1.0)
        of_y = (dy - _dot(dy, y, dim)).mul_(grad)
        return ddy, of_y.addcmul_(dy, totals.unsqueeze(dim), value=-1)

    @classmethod
    def jvp(cls, backend: Backend, options: Any, tangents: Any, dy: Tensor, y: Tensor) -> Tensor:
        (dtype, dim, log, scale), (of_dy, of_y) = options, tangents
        terms = [] if of_dy is None else [cls.call(backend, options, of_dy, y)]
        if of_y is not None:
            of_y = of_y if scale == 1 else widen(of_y) * scale
            if log:
                terms.append(of_y * y.exp() * -dy.sum(dim, keepdim=True))
            else:
                centered = of_y * (dy - _dot(dy, y, dim))
                terms.append(torch.addcmul(centered, y, -_dot(dy, of_y, dim)))
        return cast(add_terms(terms), dtype)

    @staticmethod
    def vmap(run: Callable[..., Any], options: GradientOptions, dy: Tensor, y: Tensor) -> Any:
        dtype, dim, log, scale = options
        return run((dtype, dim + 1, log, scale), dy, y)

    @classmethod
    def batched_gradient(cls, backend: Backend, options: Any, dy: Tensor, y: Tensor) -> Tensor:
        return cls.call_per_sample(backend, options, dy, y)

    @staticmethod
    def reference(options: GradientOptions, dy: Tensor, y: Tensor) -> Tensor:
        dtype, dim, log, scale = options
        return (reference.compute_softmax_gradient(dy, y, dim, log) * scale).to(dtype)


class SinkSoftmax(Operation):
    """A masked softmax over the last dimension, with a logit that joins each row's sum.

    It also returns that logit's probability, since one minus the row's sum would lose a small one.
    """

    outputs = saved = ("y", "absorbed")
    result_count, has_reference_kernels = 2, True

    @staticmethod
    def forward(backend: Backend, call: SoftmaxCall, x: Tensor, mask: Any, sink: Tensor) -> Any:
        return softmax_with_sink(backend, x, mask, sink, call.dtype, *call.options)

    @staticmethod
    def backward(
        backend: Backend, call: SoftmaxCall, needs: Any, grads: Any, y: Tensor, absorbed: Tensor
    ) -> tuple[Tensor | None, ...]:
        joined = torch.cat([y.to(absorbed.dtype), absorbed[..., None]], -1)
        dy = torch.zeros_like(y) if grads[0] is None else grads[0]
        last = torch.zeros_like(dy[..., :1]) if grads[1] is None else grads[1][..., None]
        upstream = torch.cat([dy.to(joined.dtype), last.to(joined.dtype)], -1)
        dlogits = reference.compute_softmax_gradient(upstream, joined, -1, False)
        dmask = call.mask_metadata and dlogits[..., :-1].sum_to_size(call.mask_metadata[0])
        return dlogits[..., :-1] * call.options.scale, dmask, dlogits[..., -1]

    @staticmethod
    def fused_backward(
        backend: Backend, call: SoftmaxCall, needs: Any, grads: Any, y: Tensor, absorbed: Tensor
    ) -> tuple[Tensor | None, ...] | None:
        (dy, dabsorbed), (dim, _, scale, _, _) = grads, call.options
        if dy is None or dabsorbed is not None:
            return None
        is_shared = scale == 1 and call.mask_metadata == (y.shape, call.input_dtype)
        dmask = None
        if call.mask_metadata is not None and not is_shared:
            dmask = _compute_mask_gradient(backend, dy, y, *call.mask_metadata)
        dx, totals = softmax_backward_with_totals(backend, dy, y, call.input_dtype, dim, scale)
        return dx, dx if is_shared else dmask, totals.mul_(absorbed).neg_()

    @staticmethod
    def reference(call: SoftmaxCall, x: Tensor, mask: Any, sink: Tensor) -> tuple[Tensor, Tensor]:
        return reference.compute_sink_softmax(x, mask, sink, call.dtype, call.options)

    @staticmethod
    def has_kernel(call: SoftmaxCall, x: Tensor, mask: Any, sink: Tensor) -> bool:
        return x.numel() > 0
