"""The reference in eager training, where its many intermediate tensors must not all be saved."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from ..options import widen
from .modes import is_eager, is_first_order, is_plain

#: Elements to a block. A CPU's blocks stay in its cache. A GPU's have to outlast a launch, and grow
#: with the tensor.
_CPU_BLOCK, _GPU_BLOCK = 2**16, 2**21


def compute_gradients(
    function: Callable[..., Any],
    inputs: Sequence[Tensor | None],
    needs: Sequence[bool],
    upstream: Any,
) -> list[Tensor | None]:
    """The gradients of `function(*inputs)` by autograd, differentiable in turn if grad mode is on.

    If `upstream` is a tuple, it holds the gradients of the first results of `function`.
    """
    create_graph, is_tuple = torch.is_grad_enabled(), isinstance(upstream, tuple)
    device_type = (upstream[0] if is_tuple else upstream).device.type
    with torch.enable_grad(), torch.autocast(device_type, enabled=False):
        # Aliases make these partial derivatives, even if one input was computed from another.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        variables: list[Any] = [alias for alias, need in zip(aliases, needs, strict=True) if need]
        results = function(*aliases)[: len(upstream)] if is_tuple else function(*aliases)
        gradients = iter(
            torch.autograd.grad(
                results, variables, upstream, create_graph=create_graph, allow_unused=True
            )
        )
    return [next(gradients) if need else None for need in needs]


def _select_block_dim(x: Tensor, excluded: int | None = None) -> int | None:
    """The outermost dimension that gives small enough blocks, or else the longest."""
    dims = [dim for dim in range(x.dim()) if excluded not in (dim, dim - x.dim())]
    return max(dims, key=lambda dim: min(x.shape[dim], 32), default=None)


def _iterate_blocks(x: Tensor, dim: int | None) -> Iterator[tuple[slice, ...]]:
    """Indices that divide `x` along `dim`, or none if it is best left whole."""
    size = _CPU_BLOCK if x.is_cpu else max(_GPU_BLOCK, x.numel() // 32)
    if dim is not None and not is_dynamo_compiling() and is_plain(x) and x.numel() > size:
        step = max(size * x.shape[dim] // x.numel(), 1)
        for start in range(0, x.shape[dim], step):
            yield (*[slice(None)] * dim, slice(start, start + step))


def iterate_row_blocks(x: Tensor, dim: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cover `x` and keep its rows along `dim` whole, or none if it is small."""
    return _iterate_blocks(x, _select_block_dim(x, dim))


def _slice_tensors(
    tensors: Sequence[Tensor | None], block: tuple[slice, ...]
) -> list[Tensor | None]:
    return [None if tensor is None else tensor[block] for tensor in tensors]


def map_elementwise(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`function(*tensors)` without autograd, a block at a time."""
    return _map_blocks(function, _select_block_dim(tensors[0]), tensors, ())


def _map_blocks(
    function: Callable[..., Tensor], dim: int | None, split: Sequence[Any], whole: Sequence[Any]
) -> Tensor:
    x, result = split[0], None
    for block in _iterate_blocks(x, dim):
        part = function(*_slice_tensors(split, block), *whole)
        if result is None and part.shape == x[block].shape:
            result = torch.empty_like(x, dtype=part.dtype)
        elif result is None:
            shape = [x.shape[d] if d == dim else n for d, n in enumerate(part.shape)]
            result = torch.empty_permuted(
                shape, part.dim_order(), dtype=part.dtype, device=x.device
            )
        result[block] = part
    return function(*split, *whole) if result is None else result


class Recompute(Function):
    """Saves only the inputs, and differentiates the function in backward, block by block."""

    @staticmethod
    def forward(
        ctx: Any, function: Callable[..., Tensor], dim: int | None, split_count: int, *tensors: Any
    ) -> Tensor:
        ctx.function, ctx.dim, ctx.split_count = function, dim, split_count
        ctx.save_for_backward(*tensors)
        # Detached, because autograd forbids changing a view that a Function returned.
        return _map_blocks(function, dim, tensors[:split_count], tensors[split_count:]).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needs, split_count = ctx.saved_tensors, ctx.needs_input_grad[3:], ctx.split_count
        blocks = list(_iterate_blocks(tensors[0], ctx.dim)) if is_first_order(dy) else []
        if not blocks:
            return None, None, None, *compute_gradients(ctx.function, tensors, needs, dy)
        with torch.enable_grad():  # Their gradients are sums over blocks, so not in 16 bits.
            whole = [widen(t) if needs[i] else t for i, t in enumerate(tensors) if i >= split_count]
        gradients = [
            torch.zeros_like(t) if need else None
            for t, need in zip((*tensors[:split_count], *whole), needs, strict=True)
        ]
        for block in blocks:
            with torch.enable_grad():
                inputs = [*_slice_tensors(tensors[:split_count], block), *whole]
            parts = compute_gradients(ctx.function, inputs, needs, dy[block])
            for index, (gradient, part) in enumerate(zip(gradients, parts, strict=True)):
                if gradient is not None and part is not None:
                    (gradient[block] if index < split_count else gradient).add_(part)
        return None, None, None, *gradients


def recompute(
    function: Callable[..., Tensor],
    split: Sequence[Any],
    whole: Sequence[Any] = (),
    *,
    dim: int | None = None,
    whole_dim: int | None = None,
) -> Tensor:
    """`function(*split, *whole)`, saving only those for backward if the mode is eager.

    Those in `split` may be divided into blocks: along `dim`, or else any dimension but `whole_dim`.
    """
    tensors = (*split, *whole)
    if not is_eager(tensors[0]):
        return function(*tensors)
    if dim is None:
        dim = _select_block_dim(split[0], whole_dim)
    return Recompute.apply(function, dim, len(split), *tensors)
