"""Pointwise and gated functions. They communicate only if their input must be redistributed."""

from typing import Any

from torch import Tensor

from ..ops.gated.operation import Gated
from ..ops.gated.reference import GateOptions
from ..ops.pointwise.catalog import Activation
from ..ops.pointwise.operation import Activate
from .shards import assemble_shards, get_local_shard, resolve_placements


def apply_activation(activation: Activation, x: Any) -> Tensor:
    """An activation of the DTensor `x`."""
    mesh, placements = x.device_mesh, resolve_placements(x)
    shard = get_local_shard(x, mesh, placements)
    shard = Activate.apply(activation, shard)
    return assemble_shards(shard, mesh, placements, x.shape)


def apply_gate(call: tuple[Activation, GateOptions], gate: Any, up: Any) -> Tensor:
    """`up` follows the gate's placements. A packed dimension must be whole to be halved."""
    mesh, shape, options = gate.device_mesh, list(gate.shape), call[1]
    placements = resolve_placements(gate, options.dim if up is None else None)
    if up is None:
        shape[options.dim] //= 2
    else:
        up = get_local_shard(up, mesh, placements)
    shard = get_local_shard(gate, mesh, placements)
    shard = Gated.apply(call, shard, up)
    return assemble_shards(shard, mesh, placements, shape)
