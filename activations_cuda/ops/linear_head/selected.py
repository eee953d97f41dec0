"""A linear layer's logits for a few selected classes of each token, and their gradients.

`ids` is `[tokens, k]`. A negative id is padding, which has a logit of zero and no gradient. No
other id may repeat within a token.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, where

from ...dispatch import Backend, Operation
from ...dispatch.backends import can_run_criterion, select_backend
from ...dispatch.registry import register_opaque
from ...options import compute_dtype
from ..arithmetic import cast
from .call import Linear, flatten_tokens, unflatten_tokens
from .matmul import add_rows, count_gather_tokens, has_wide_result, multiply, sum_selected_rows
from .plan import compute_pitch, count_chunk_tokens, count_scratch_bytes, should_gather_rows
from .reference import compute_padded_linear

# With fewer tokens, a matmul writes the weight's gradient as fast as the sparse sum does, and the
# sum's offsets for each class would outweigh stock's logits.
_MIN_SPARSE_GRADIENT_TOKENS = 16


def _iterate_chunks(count: int, chunk_size: int) -> Iterator[slice]:
    for start in range(0, count, chunk_size):
        yield slice(start, min(start + chunk_size, count))


def _iterate_index_blocks(ids: Tensor, class_count: int) -> Iterator[slice]:
    """Tokens for one gather or scatter, whose int64 index should be small beside their logits."""
    return _iterate_chunks(len(ids), max(len(ids) * class_count // (16 * ids.shape[1]), 1))


def _project_sparse(layer: Linear, ids: Tensor, logits: Tensor) -> None:
    """Gathers the weight's rows, a chunk of tokens at a time."""
    x, weight, bias = layer.input, layer.weight.detach(), layer.bias
    dtype, classes = compute_dtype(x.dtype), ids.clamp(min=0)
    is_mixed_matmul = x.dtype == weight.dtype != dtype and has_wide_result(x)
    products = logits if logits.dtype == dtype else torch.empty_like(logits, dtype=dtype)
    chunk_size, id_count, feature_count = count_gather_tokens(weight, ids), ids.shape[1], x.shape[1]
    # On a CPU, `embedding_bag` prefetches rows. With one row to a bag, it copies float32 a fifth
    # faster than `index_select`.
    uses_bags = weight.is_cpu and weight.dtype == torch.float32
    offsets = torch.arange(chunk_size * id_count * uses_bags, dtype=ids.dtype, device=ids.device)
    chunks = (tensor[:, None].split(chunk_size) for tensor in (x, classes, products))
    for inputs, chunk_classes, out in zip(*chunks, strict=True):
        indices = chunk_classes.flatten()
        if uses_bags:
            rows = F.embedding_bag(indices, weight, offsets[: indices.numel()], mode="sum")
        else:
            rows = weight.index_select(0, indices)
        rows = rows.view(-1, id_count, feature_count).mT
        if is_mixed_matmul:
            torch.bmm(inputs, rows, out_dtype=dtype, out=out)
        else:
            torch.bmm(cast(inputs, dtype), cast(rows, dtype), out=out)
        del rows
    if bias is not None:
        products += bias[classes]
    logits.copy_(products)


def _project_dense(layer: Linear, ids: Tensor, logits: Tensor) -> None:
    """Computes every logit, a chunk of tokens at a time."""
    x, weight, bias = layer
    chunk_size, scratch = count_chunk_tokens([layer], None), count_scratch_bytes([layer])
    buffer = logits.new_empty(chunk_size, compute_pitch(len(weight)))
    for tokens in _iterate_chunks(len(x), chunk_size):
        chunk = buffer[: len(x[tokens]), : len(weight)]
        multiply(chunk, x[tokens], weight.T, bias, scratch)
        for block in _iterate_index_blocks(ids[tokens], len(weight)):
            torch.gather(
                chunk[block], 1, ids[tokens][block].clamp(min=0), out=logits[tokens][block]
            )


def _allocate_logits(layer: Linear, ids: Tensor, dtype: torch.dtype) -> Tensor:
    return layer.input.new_empty(ids.shape, dtype=dtype)


def selected_logits(layer: Linear, ids: Tensor, dtype: torch.dtype) -> Tensor:
    logits = _allocate_logits(layer, ids, dtype)
    project = _project_sparse if should_gather_rows(layer, ids.shape[1]) else _project_dense
    project(layer, ids, logits)
    return logits.masked_fill_(ids < 0, 0)


def _clear_padding_tokens(x: Tensor, ids: Tensor, out: Tensor | None = None) -> Tensor:
    """A token without ids may hold NaN, which a zero gradient would not remove from a product."""
    return where(ids.amax(1, keepdim=True) >= 0, x, x.new_zeros(()), out=out)


def _sum_by_class(
    layer: Linear, ids: Tensor, dlogits: Tensor, needs: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the weight and the bias, each row as one sum in a fixed order."""
    x, weight, _ = layer
    class_count, id_count = len(weight), ids.shape[1]
    # A GPU thread sums one class serially, so padding is spread evenly over the classes.
    classes = torch.arange(ids.numel(), dtype=ids.dtype, device=x.device).remainder_(class_count)
    classes, order = where(ids.flatten() < 0, classes, ids.flatten()).sort(stable=True)
    offsets = torch.searchsorted(classes, torch.arange(class_count, device=x.device).to(ids.dtype))
    factors = dlogits.flatten()[order]
    tokens = order.div_(id_count, rounding_mode="floor")

    def sum_tokens(matrix: Tensor, factors: Tensor) -> Tensor:
        return F.embedding_bag(tokens, matrix, offsets, mode="sum", per_sample_weights=factors)

    dweight = dbias = None
    if needs[1] and x.dtype == weight.dtype:
        dweight = sum_tokens(_clear_padding_tokens(x, ids).contiguous(), factors)
    elif needs[1]:  # A float32 sum takes twice the bytes of the result, so take a few features.
        dweight, block_count = torch.empty_like(weight), 8
        for block, features in zip(*(t.chunk(block_count, 1) for t in (dweight, x)), strict=True):
            block.copy_(sum_tokens(_clear_padding_tokens(features, ids).contiguous(), factors))
    if needs[2]:
        dbias = sum_tokens(x.new_ones(len(x), 1), factors)[:, 0]
    return dweight, dbias


def _scatter_gradient(buffer: Tensor, ids: Tensor, dlogits: Tensor, classes: slice) -> Tensor:
    """The gradient of the logits of `classes`, in `buffer`. Other ids go to a spare column."""
    width, matrix = classes.stop - classes.start, buffer[: len(ids)].zero_()
    # On a CPU, `scatter_` copies a half-type matrix to float32 and back, but not an int16 one.
    bits = matrix.view(torch.int16 if matrix.itemsize == 2 else matrix.dtype)
    for block in _iterate_index_blocks(ids, width):
        columns = ids[block] - classes.start
        columns.masked_fill_((columns < 0) | (columns >= width), width)
        bits[block].scatter_(1, columns, dlogits[block].to(matrix.dtype).view(bits.dtype))
    return matrix[:, :width]


def _choose_gradient_tile(layer: Linear, needs_dweight: bool) -> tuple[int, int]:
    """The tokens and the classes in a tile of the logits' gradient."""
    (token_count, class_count), (x, weight, _) = layer.logits_shape(), layer
    height, feature_count = count_chunk_tokens([layer], None), x.shape[1]
    is_half = weight.dtype != compute_dtype(weight.dtype)
    if needs_dweight and is_half and (token_count - height) * x.itemsize <= 4 * feature_count:
        height = token_count  # The other tokens' logits take less than a float32 sum would.
    if needs_dweight and 2 * height > token_count and class_count >= 8 * feature_count:
        # Stock holds only the logits' gradient beside the weight's, so leave room for the ids.
        return height, min(-(-class_count // 256) * 64, class_count)
    return height, class_count


def _differentiate_dense(
    layer: Linear, ids: Tensor, dlogits: Tensor, needs: list[bool]
) -> list[Tensor | None]:
    """Scatters the gradient over all classes, a tile at a time."""
    x, weight, _ = layer
    class_count, dtype = len(weight), compute_dtype(x.dtype)
    (height, width), scratch = _choose_gradient_tile(layer, needs[1]), count_scratch_bytes([layer])
    # A gradient that is summed over tiles has the compute type.
    dx_dtype = x.dtype if width == class_count else dtype
    dweight_dtype = weight.dtype if height == len(x) else dtype
    dx = x.new_empty(x.shape, dtype=dx_dtype) if needs[0] else None
    dweight = torch.empty_like(weight, dtype=dweight_dtype) if needs[1] else None
    dbias = x.new_zeros(class_count, dtype=dtype) if needs[2] else None
    buffer = x.new_empty(height, compute_pitch(width + 1))
    for tokens in _iterate_chunks(len(x), height):
        inputs = x[tokens]
        if needs[1]:  # With one tile of classes, `dx` is free until the weight's gradient is done.
            spare = dx[tokens] if dx is not None and width == class_count else None
            inputs = _clear_padding_tokens(inputs, ids[tokens], spare)
        for classes in _iterate_chunks(class_count, width):
            tile = _scatter_gradient(buffer, ids[tokens], dlogits[tokens], classes)
            if dweight is not None:
                block = dweight[classes]
                multiply(block, tile.T, inputs, block if tokens.start else None, scratch)
            if dx is not None:
                block = dx[tokens]
                multiply(block, tile, weight[classes], block if classes.start else None, scratch)
            if dbias is not None:
                add_rows(dbias[classes], tile, scratch)
    return [dx, dweight, dbias]


def _allocate_gradients(
    layer: Linear, ids: Tensor, dlogits: Tensor, needs: list[bool]
) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, need in zip(layer, needs, strict=True) if need]  # type: ignore[union-attr]


def selected_logits_backward(
    layer: Linear, ids: Tensor, dlogits: Tensor, needs: list[bool]
) -> list[Tensor]:
    """Only the gradients that `layer` `needs`."""
    x, weight, _ = layer
    if not should_gather_rows(layer, ids.shape[1]):
        dx, dweight, dbias = _differentiate_dense(layer, ids, dlogits, needs)
    else:
        dlogits = dlogits.to(x.dtype).masked_fill(ids < 0, 0)
        dweight = dbias = None
        if any(needs[1:]) and len(x) < _MIN_SPARSE_GRADIENT_TOKENS:
            _, dweight, dbias = _differentiate_dense(layer, ids, dlogits, [False, *needs[1:]])
        elif any(needs[1:]):
            dweight, dbias = _sum_by_class(layer, ids, dlogits, needs)
        dx = sum_selected_rows(weight, ids.clamp(min=0), dlogits) if needs[0] else None
    pairs = zip((dx, dweight, dbias), layer, strict=True)
    return [g.to(t.dtype).contiguous() for g, t in pairs if g is not None and t is not None]


_run_forward = register_opaque(selected_logits, _allocate_logits)
_run_backward = register_opaque(selected_logits_backward, _allocate_gradients)


class SelectedLinear(Operation):
    """Its option is the dtype of the logits. It saves only its inputs."""

    @staticmethod
    def forward(
        backend: Backend, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Any, ids: Tensor
    ) -> Tensor:
        return _run_forward(Linear(x, weight, bias), ids, dtype)

    @staticmethod
    def backward(backend: Backend, _: torch.dtype, needs: Any, dlogits: Tensor, *saved: Any) -> Any:
        layer = Linear(*[None if tensor is None else tensor.detach() for tensor in saved[:3]])  # type: ignore[arg-type]
        gradients = list(_run_backward(layer, saved[3], dlogits, list(needs[:3])))
        return [gradients.pop(0) if need else None for need in needs[:3]]

    @staticmethod
    def reference(dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Any, ids: Tensor) -> Tensor:
        logits = compute_padded_linear(x, weight, bias, (ids >= 0).any(1), dtype)
        return gather_logits(logits, ids)


def gather_logits(logits: Tensor, ids: Tensor) -> Tensor:
    """The counterpart of `compute_selected_logits` for logits that exist."""
    return where(ids < 0, 0, logits.gather(-1, ids.clamp(min=0)))


def compute_selected_logits(layer: Linear, dtype: torch.dtype, ids: Tensor) -> Tensor:
    """`linear(*layer).gather(-1, ids)` in `dtype`, for tokens in any leading dimensions."""
    leading = layer.input.shape[:-1]
    x, ids = flatten_tokens(layer.input, leading), flatten_tokens(ids, leading)
    inputs = x, layer.weight, layer.bias, ids
    backend = select_backend(*inputs)
    if x.numel() > 0 and can_run_criterion(backend, *inputs):
        return unflatten_tokens(SelectedLinear.record(backend, dtype, *inputs), leading)
    return unflatten_tokens(SelectedLinear.reference(dtype, *inputs), leading)
