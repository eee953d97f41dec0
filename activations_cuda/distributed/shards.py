"""From a DTensor to its local shard and back."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..dispatch.modes import is_dtensor

_MODULE = "torch.distributed.tensor"


def get_api() -> Any:
    """`torch.distributed.tensor`, which whoever made a DTensor has imported."""
    return sys.modules[_MODULE]


def resolve_placements(x: Any, whole: int | None = None) -> list[Any]:
    """The placements of `x` with pending sums done, and dimension `whole` in one piece."""

    def must_replicate(placement: Any) -> bool:
        splits = whole is not None and getattr(placement, "dim", None) == whole % x.dim()
        return placement.is_partial() or splits

    return [get_api().Replicate() if must_replicate(p) else p for p in x.placements]


def to_dtensor(x: Any, mesh: Any) -> Any:
    """`x` as a DTensor. A plain tensor counts as replicated."""
    if is_dtensor(x):
        return x
    return get_api().DTensor.from_local(
        x, mesh, [get_api().Replicate()] * mesh.ndim, run_check=False
    )


def get_local_shard(
    x: Any, mesh: Any, placements: Sequence[Any], of_gradient: Sequence[Any] | None = None
) -> Tensor:
    """This process's shard of `x` under `placements`, which are also its gradient's by default."""
    x = to_dtensor(x, mesh)
    if x.device_mesh != mesh:
        raise RuntimeError(f"every DTensor must be on the input's {mesh}, got {x.device_mesh}")
    if tuple(x.placements) != tuple(placements):
        x = x.redistribute(placements=placements)
    return x.to_local(grad_placements=of_gradient)


def assemble_shards(
    shard: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]
) -> Any:
    """The DTensor of this `shape`, given this process's dense shard of it."""
    order = range(len(shape)) if shard.is_contiguous() else shard.dim_order()
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(shape[dim], 1)
    return get_api().DTensor.from_local(
        shard, mesh, placements, run_check=False, shape=torch.Size(shape), stride=tuple(strides)
    )
