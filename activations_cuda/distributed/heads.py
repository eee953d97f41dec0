"""Heads on DTensors. Each process takes its own tokens, and its own classes where it can."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..dispatch.backends import has_kernels, select_backend
from ..dispatch.modes import is_dtensor
from ..ops.arithmetic import reduce_losses
from ..ops.linear_head import operation
from ..ops.linear_head.call import Head, Operands, unflatten_tokens
from ..ops.linear_head.criterion import HeadOptions
from ..ops.linear_head.plan import count_chunk_tokens
from .class_shards import ClassShard
from .criteria import SHARDED
from .shards import assemble_shards, get_api, get_local_shard, to_dtensor


def find_class_shard(tensor: Any, dim: int) -> ClassShard | None:
    """How the classes along `dim` stay split, if there are kernels and each process has some."""
    mesh, classes = tensor.device_mesh, tensor.shape[dim]
    if get_api().Shard(dim) not in tensor.placements or not has_kernels(
        select_backend(tensor.to_local())
    ):
        return None
    axis = tensor.placements.index(get_api().Shard(dim))
    fills = math.ceil(classes / mesh.size(axis)) * (mesh.size(axis) - 1) < classes
    return ClassShard(mesh, axis, classes) if fills else None


def get_token_placements(x: Any, shard: ClassShard | None) -> list[Any]:
    """The placements of `x` that split its tokens, with the others replicated."""
    return [
        p
        if type(p) is get_api().Shard
        and p.dim < x.dim() - 1
        and (shard is None or axis != shard.axis)
        else get_api().Replicate()
        for axis, p in enumerate(x.placements)
    ]


def _replace_class_axis(
    placements: Sequence[Any], shard: ClassShard | None, placement: Any
) -> list[Any]:
    """`placements`, with this one on the axis that splits the classes."""
    axis = None if shard is None else shard.axis
    return [placement if index == axis else p for index, p in enumerate(placements)]


def _create_head(options: HeadOptions, tensors: Sequence[Any], shard: ClassShard | None) -> Head:
    sharded = None if shard is None else functools.partial(SHARDED[options.criterion], shard)
    return Head(select_backend(*tensors), options, sharded)


def assemble_results(results: Sequence[Tensor], x: Any, tokens: Sequence[Any]) -> list[Tensor]:
    """Results for this process's tokens of `x`, as DTensors."""
    leading = x.shape[:-1]
    return [
        assemble_shards(
            result.contiguous(), x.device_mesh, tokens, (*leading, *result.shape[len(leading) :])
        )
        for result in results
    ]


def get_local_logits(
    logits: Any, mesh: Any, tokens: Sequence[Any], shard: ClassShard | None
) -> Tensor:
    """This process's tokens and classes of `logits`."""
    placements = _replace_class_axis(tokens, shard, get_api().Shard(logits.dim() - 1))
    return get_local_shard(logits, mesh, placements)


def check_distributed_layer(layer: Sequence[Tensor | None]) -> None:
    if not all(is_dtensor(tensor) for tensor in layer if tensor is not None):
        raise RuntimeError("linear_weight and linear_bias must be DTensors if the input is one")


def score(
    options: HeadOptions, logits: Sequence[Any], labels: Tensor | None, token_scales: Tensor | None
) -> list[Tensor]:
    """A criterion's results for each token, given a DTensor of logits."""
    x, mesh = logits[0], logits[0].device_mesh
    shard = find_class_shard(x, x.dim() - 1)
    tokens = get_token_placements(x, shard)
    own = [get_local_logits(side, mesh, tokens, shard) for side in logits]
    labels, token_scales = (
        None if tensor is None else get_local_shard(tensor, mesh, tokens)
        for tensor in (labels, token_scales)
    )
    return assemble_results(
        operation.score(_create_head(options, own, shard), own, labels, None, token_scales),
        x,
        tokens,
    )


def get_local_operands(
    operands: Operands, tokens: Sequence[Any], shard: ClassShard | None
) -> Operands:
    """This process's shard of each operand. A replicated one gets a partial gradient."""
    mesh, pending = operands.input.device_mesh, get_api().Partial()  # type: ignore[attr-defined]
    whole = [get_api().Replicate()] * mesh.ndim
    per_token = tokens, _replace_class_axis(tokens, shard, pending)
    over_tokens = [pending if p.is_shard() else p for p in tokens]
    per_class = (
        _replace_class_axis(whole, shard, get_api().Shard(0)),
        _replace_class_axis(over_tokens, shard, get_api().Shard(0)),
    )
    layouts = [per_token, per_class, per_class] * 2 + [per_token, (whole, whole), per_token]
    parts: list[Any] = [
        None if tensor is None else get_local_shard(tensor, mesh, *layout)
        for tensor, layout in zip(operands, layouts, strict=True)
    ]
    return Operands(*parts)


def score_linear(
    options: HeadOptions,
    operands: Operands,
    reduction: str,
    chunk: int | None,
    weight_is_cast: bool,
) -> list[Tensor]:
    """A criterion's results, the first of them reduced, for an input that is a DTensor."""
    x: Any = operands.input
    mesh, labels = x.device_mesh, operands.labels
    check_distributed_layer(operands[:3])
    # Probabilities, token statistics and many-dimensional weights need every class in one process.
    splits = options.criterion != "cross_entropy" or not (
        options.detailed or (labels is not None and labels.dim() != x.dim() - 1)
    )
    shard = find_class_shard(operands.weight, 0) if splits else None
    tokens = get_token_placements(x, shard)
    own = get_local_operands(operands, tokens, shard)
    head, leading, own = (
        _create_head(options, own, shard),
        own.input.shape[:-1],
        own.with_flat_tokens(),
    )

    denominator = total = None
    if reduction == "mean":
        criterion = head.create_criterion(
            own.labels, own.class_weight, *own.layers()[0].logits_shape()
        )
        share = criterion.compute_denominator(own.input, own.labels)
        pending = [get_api().Partial() if p.is_shard() else p for p in tokens]
        denominator = assemble_shards(share, mesh, pending, ()).full_tensor()
        total = to_dtensor(denominator, mesh)

    # Each chunk has a collective, so every shard must use the largest shard's chunk size.
    planned = own
    if shard is not None:
        shape = math.ceil(shard.classes / mesh.size(shard.axis)), own.weight.shape[1]
        planned = own._replace(weight=own.weight[:1].expand(shape))
    plan = operation.plan_head(head, planned, reduction != "none", chunk, weight_is_cast)
    if plan is not None:
        plan = plan._replace(chunk=count_chunk_tokens(planned.layers(), chunk))

    results = operation.score_linear(head, own, plan, denominator)
    first, *others = assemble_results([unflatten_tokens(r, leading) for r in results], x, tokens)
    loss: Any = reduce_losses(first, total, reduction)
    if reduction != "none":
        loss = loss.redistribute(placements=[get_api().Replicate()] * mesh.ndim)
    return [loss, *others]
