"""The matmuls of a head.

No running sum across chunks is held in 16 bits: each has the compute type, float32 for half types.
Inside one cuBLAS matmul with a half-type result, PyTorch's flags apply as they do to `F.linear`.
By default, `allow_fp16_reduced_precision_reduction` and `allow_bf16_reduced_precision_reduction`
let it add split-K partial sums in that type, and `allow_fp16_accumulation` lets it accumulate in
float16 throughout. A matmul with a float32 result always accumulates in float32.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch.modes import is_mutable
from ...options import compute_dtype

# On such a CPU PyTorch's half-type matmuls are 5 to 40 times slower than its float32 ones.
_CPU_WIDENS = torch.backends.cpu.get_cpu_capability() == "AVX2"
# Below this many rows or columns, widening an operand takes longer than multiplying by it.
_WIDEN_FROM = 8
# The weight's elements that are gathered at once. A CPU's stay in its cache, and a GPU's outlast
# the launches that process them.
_CPU_GATHER_ELEMENTS, _GPU_GATHER_ELEMENTS = 2**19, 2**26


def has_wide_result(factor: Tensor) -> bool:
    """Whether cuBLAS can multiply this half type into float32."""
    if not factor.is_cuda or torch.version.hip is not None:
        return False
    if factor.dtype == torch.float16:  # With this flag, `addmm` rejects `out_dtype`.
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(factor.device)[0] >= 8


def multiply(out: Tensor, left: Tensor, right: Tensor, start: Tensor | None, scratch: int) -> None:
    """`out = start + left @ right`, rounded once. `start` may be `out`, a row, or None.

    The factors and `out` have one type, or mix a half type with float32. Temporaries take `scratch`
    bytes.
    """
    beta, start = (0, out) if start is None else (1, start)
    if out.dtype == left.dtype == right.dtype:
        slow = _CPU_WIDENS and out.is_cpu and out.dtype != compute_dtype(out.dtype)
        if not slow or min(*left.shape, right.shape[1]) < _WIDEN_FROM:
            torch.addmm(start, left, right, beta=beta, out=out)
            return
    elif left.dtype == right.dtype != torch.float32 and has_wide_result(left):
        if start is not out:  # With `out_dtype`, `addmm` does not broadcast a row.
            out.copy_(start)
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=beta, out=out)
        return

    side = math.isqrt(scratch // 12) // 16 * 16  # A float32 tile of each of the three.
    rows, inner, columns = (_split_range(size, side) for size in (*left.shape, right.shape[1]))
    for i, j in itertools.product(rows, columns):
        tile = out[i, j]
        if beta:
            total = start.expand_as(out)[i, j].to(torch.float32, copy=True)
        else:
            total = torch.zeros_like(tile, dtype=torch.float32)
        for k in inner:
            torch.addmm(total, left[i, k].float(), right[k, j].float(), out=total)
        tile.copy_(total)


def _split_range(size: int, largest: int) -> list[slice]:
    """As few ranges as will do, all about as long."""
    count = -(-size // largest)
    return [slice(size * i // count, size * (i + 1) // count) for i in range(count)]


def count_gather_tokens(weight: Tensor, ids: Tensor) -> int:
    """For how many tokens to gather the rows `weight[ids]` at once: at most an eighth of them.

    A chunk is also at most a quarter the size of all tokens' logits, which stock code would hold.
    """
    (token_count, id_count), (class_count, feature_count) = ids.shape, weight.shape
    limit = _CPU_GATHER_ELEMENTS if weight.is_cpu else _GPU_GATHER_ELEMENTS
    element_count = min(limit, token_count * class_count // 4)
    return max(min(element_count // (id_count * feature_count), token_count // 8), 1)


def sum_selected_rows(weight: Tensor, ids: Tensor, factors: Tensor) -> Tensor:
    """`(weight[ids] * factors[..., None]).sum(1)`, in the dtype of `factors`."""
    if factors.dtype == weight.dtype:
        return F.embedding_bag(ids, weight, per_sample_weights=factors, mode="sum")
    if not is_mutable(factors):  # A compiler fuses this, where it would unroll the loop.
        return (F.embedding(ids, weight) * factors[..., None]).sum(1)
    sums = factors.new_empty(ids.shape[0], 1, weight.shape[1])
    chunk_size = count_gather_tokens(weight, ids)
    for out, rows, left in zip(*(t.split(chunk_size) for t in (sums, ids, factors)), strict=True):
        torch.bmm(left[:, None], F.embedding(rows, weight).to(factors.dtype), out=out)
    return sums[:, 0]


def _count_block_rows(matrix: Tensor, scratch: int) -> int:
    """For an operation in float32. Only CUDA's kernels widen a half type without a copy."""
    if matrix.is_cuda or matrix.dtype == compute_dtype(matrix.dtype):
        return max(len(matrix), 1)
    return max(scratch // (8 * max(matrix.shape[1], 1)), 1)


def add_rows(total: Tensor, matrix: Tensor, scratch: int) -> None:
    """`total += matrix.sum(0)`, in the type of `total`."""
    for block in matrix.split(_count_block_rows(matrix, scratch)):
        total += block.sum(0, dtype=total.dtype)


def scale_rows(matrix: Tensor, factors: Tensor, scratch: int) -> Tensor:
    """Each row times its factor, in place unless compiled.

    The factors are a vector even if they are all equal: CUDA would round a 0-d one to a half type.
    """
    if not is_mutable(matrix):
        return matrix * factors[:, None]
    size = _count_block_rows(matrix, scratch)
    for block, column in zip(matrix.split(size), factors[:, None].split(size), strict=True):
        block.mul_(column)
    return matrix
