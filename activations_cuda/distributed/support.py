"""Log-probabilities over a support, on DTensors.

Each process computes the support's logits for its own classes, and one all-reduce of `[tokens, k]`
completes them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, where

from ..dispatch.modes import is_dtensor
from ..ops.linear_head.call import Linear, Operands
from ..ops.linear_head.criterion import HeadOptions
from ..ops.linear_head.selected import compute_selected_logits, gather_logits
from ..ops.log_probs.support import score_support
from . import heads
from .class_shards import ClassShard
from .shards import get_local_shard, to_dtensor


def replicate_plain_tensors(*tensors: Any) -> list[Any]:
    """`tensors` as DTensors, on the mesh of the first that is one already."""
    mesh = next(tensor.device_mesh for tensor in tensors if is_dtensor(tensor))
    return [to_dtensor(tensor, mesh) for tensor in tensors]


def _select_sharded_logits(
    select_local: Callable[[Tensor], Tensor], shard: ClassShard, local_count: int, ids: Tensor
) -> Tensor:
    columns = ids - shard.first_class
    # An id that no shard holds stays out of range, to be reported.
    is_local = (columns < local_count) | (ids >= shard.classes)
    return shard.add(select_local(where(is_local, columns, -1)))


def _score_local_tokens(
    options: HeadOptions,
    select_logits: Callable[[Tensor], Tensor],
    local_count: int,
    shard: ClassShard | None,
    x: Any,
    labels: Sequence[Any],
) -> list[Tensor]:
    tokens, class_count = heads.get_token_placements(x, shard), local_count
    if shard is not None:
        select_logits = partial(_select_sharded_logits, select_logits, shard, local_count)
        class_count = shard.classes
    local: list[Any] = [
        None if tensor is None else get_local_shard(tensor, x.device_mesh, tokens)
        for tensor in labels
    ]
    results = score_support(options, select_logits, class_count, *local)
    return heads.assemble_results(results, x, tokens)


def score_logits(options: HeadOptions, logits: Any, *labels: Tensor | None) -> list[Tensor]:
    """`score_support` for a DTensor of logits. `labels` are its last three arguments."""
    shard = heads.find_class_shard(logits, logits.dim() - 1)
    tokens = heads.get_token_placements(logits, shard)
    local = heads.get_local_logits(logits, logits.device_mesh, tokens, shard)
    select_logits = partial(gather_logits, local)
    return _score_local_tokens(options, select_logits, local.shape[-1], shard, logits, labels)


def score_linear(options: HeadOptions, layer: Linear, *labels: Tensor | None) -> list[Tensor]:
    """`score_support` for a layer of DTensors. `labels` are its last three arguments."""
    heads.check_distributed_layer(layer)
    shard = heads.find_class_shard(layer.weight, 0)
    tokens = heads.get_token_placements(layer.input, shard)
    (local,) = heads.get_local_operands(Operands(*layer), tokens, shard).layers()
    select_logits = partial(compute_selected_logits, local, options.get_logits_dtype(local.input))
    return _score_local_tokens(
        options, select_logits, local.weight.shape[0], shard, layer.input, labels
    )
