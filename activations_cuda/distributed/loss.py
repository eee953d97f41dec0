"""Cross-entropy of sharded logits. Processes exchange four numbers a row, and never logits."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..dispatch.backends import has_kernels, select_backend
from ..dispatch.modes import needs_grad
from ..ops.arithmetic import reduce_losses
from ..ops.cross_entropy.operation import CrossEntropy, LossCall
from ..ops.cross_entropy.reference import compute_mean_shares
from ..ops.linear_head.call import Head
from ..ops.linear_head.criterion import HeadOptions
from ..ops.linear_head.operation import Score
from ..options import compute_dtype
from .class_shards import ClassShard
from .criteria import ShardedCrossEntropy
from .shards import assemble_shards, get_api, get_local_shard


def _get_row_placements(placements: list[Any]) -> list[Any]:
    """Where the rows of logits with these placements are: the same, less dimension 1."""
    shard, whole = get_api().Shard, get_api().Replicate()
    return [
        whole if not p.is_shard() or p.dim == 1 else shard(max(p.dim - 1, 0)) for p in placements
    ]


def _find_class_axis(logits: Any, target: Tensor, weight: Tensor | None) -> int | None:
    """The dimension of the mesh over which the classes can stay split."""
    can_split = has_kernels(select_backend(logits.to_local()))
    if not can_split or needs_grad(target, weight) or get_api().Shard(1) not in logits.placements:
        return None
    return logits.placements.index(get_api().Shard(1))


def apply_cross_entropy(
    call: LossCall, logits: Any, target: Tensor, weight: Tensor | None
) -> Tensor:
    """The loss as a DTensor, replicated unless `reduction` is "none"."""
    options, reduction, dtype = call
    mesh, whole = logits.device_mesh, get_api().Replicate()
    axis = _find_class_axis(logits, target, weight)
    placements = [
        p if index == axis or (type(p) is get_api().Shard and p.dim != 1) else whole
        for index, p in enumerate(logits.placements)
    ]
    rows, everywhere = _get_row_placements(placements), [whole] * mesh.ndim
    wide = compute_dtype(torch.promote_types(logits.dtype, dtype))
    shard = get_local_shard(logits, mesh, placements)
    target = get_local_shard(target, mesh, placements if target.is_floating_point() else rows)
    weight = None if weight is None else get_local_shard(weight, mesh, everywhere)
    if axis is None:
        losses = CrossEntropy.apply(LossCall(options, "none", wide), shard, target, weight)
    else:
        criterion = functools.partial(ShardedCrossEntropy, ClassShard(mesh, axis, logits.shape[1]))
        backend = select_backend(shard, target, weight)
        head = Head(backend, HeadOptions("cross_entropy", wide, False, *options), criterion)
        (losses,) = Score.record(backend, head, shard, None, target, weight, None)

    shape = (logits.shape[0], *logits.shape[2:])
    denominator = None
    if reduction == "mean":
        shares = compute_mean_shares(target, weight, options.ignore_index, wide)
        denominator = (
            assemble_shards(shares, mesh, rows, shape).sum().redistribute(placements=everywhere)
        )
    loss: Any = reduce_losses(assemble_shards(losses, mesh, rows, shape), denominator, reduction)
    return (loss if reduction == "none" else loss.redistribute(placements=everywhere)).to(dtype)
