"""Gates in plain PyTorch, computed in the compute type and rounded once."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, where

from ...options import widen


class GateOptions(NamedTuple):
    """`act(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`, and their layout."""

    limit: float = float("inf")
    up_offset: float = 0  # Under `dynamic=True`, Dynamo would make a symbol of 0.0.
    #: How one tensor holds both along `dim`, when there is no separate `up`: "gate_first",
    #: "up_first" or "interleaved".
    packing: str = "gate_first"
    dim: int = -1


def split_gate_and_up(
    gate: Tensor, up: Tensor | None, packing: str, dim: int
) -> tuple[Tensor, Tensor]:
    """The two operands of a gate: as given, or as views of one packed tensor."""
    if up is not None:
        return gate, up
    # Autograd joins these halves' gradients in one pass, where it would pad and add two slices'.
    half = gate.shape[dim] // 2
    if packing == "interleaved":
        first, second = gate.unflatten(-1, (half, 2)).unbind(-1)
    else:
        first, second = gate.split([half, half], dim)
    return (second, first) if packing == "up_first" else (first, second)


def compute_gate(
    activate: Callable[[Tensor], Tensor], options: GateOptions, gate: Tensor, up: Tensor | None
) -> Tensor:
    dtype = gate.dtype
    gate, up = split_gate_and_up(gate, up, options.packing, options.dim)
    gate, up = widen(gate), widen(up)
    if options.limit != math.inf:
        # Not `clamp`, whose gradient at the limit itself is 0 in torch 2.14 but 1 in 2.11.
        limit = options.limit
        gate = where(gate >= limit, limit, gate)
        up = where(up >= limit, limit, where(up <= -limit, -limit, up))
    if options.up_offset != 0:
        up = up + options.up_offset
    return (activate(gate) * up).to(dtype)
