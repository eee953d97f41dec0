"""Blocks of tokens, for steps whose temporaries would be too large for all tokens at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...dispatch.modes import is_mutable

# Elements to a block. A CPU's block stays in its cache. A GPU's outlasts its launches.
_CPU_BLOCK_ELEMENTS, _GPU_BLOCK_ELEMENTS = 2**17, 2**24
_MAX_GPU_BLOCK_COUNT = 8


def list_blocks(rows: Tensor, min_count: int = 1) -> list[tuple[slice, ...]]:
    """Indices that cover `rows`, of `[..., width]`. Each divides the same leading dimension."""
    if rows.dim() == 1 or rows.numel() == 0 or not is_mutable(rows):
        return [()]
    dim = max(range(rows.dim() - 1), key=rows.size)
    block_count = -(-rows.numel() // _CPU_BLOCK_ELEMENTS)
    if not rows.is_cpu:
        block_count = min(-(-rows.numel() // _GPU_BLOCK_ELEMENTS), _MAX_GPU_BLOCK_COUNT)
    step = -(-rows.shape[dim] // max(block_count, min_count))
    leading = [slice(None)] * dim
    return [(*leading, slice(start, start + step)) for start in range(0, rows.shape[dim], step)]


def map_blocks(function: Callable[..., Tensor], *tensors: Any, min_count: int = 1) -> Tensor:
    """`function(*tensors)` for a function of each token alone, in the first tensor's blocks."""
    blocks = list_blocks(tensors[0], min_count)
    if len(blocks) == 1:
        return function(*tensors)
    parts = [function(*[tensor[block] for tensor in tensors]) for block in blocks]
    return torch.cat(parts, len(blocks[0]) - 1)
