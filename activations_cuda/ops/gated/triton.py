"""Gates in Triton."""

import math

import triton.language as tl
from torch import Tensor

from ...dispatch.triton import tiling
from ...dispatch.triton.arithmetic import at_least, at_most, device, multiply_or_zero
from ...dispatch.triton.launch import is_double, launch
from ...dispatch.triton.tiles import (
    Operand,
    Tile,
    load,
    store,
)
from ..pointwise.catalog import Formula
from ..pointwise.triton_formulas import FORMULAS
from .reference import GateOptions, split_gate_and_up


@device
def _gated(
    tile: Tile,
    gate: Operand,
    up: Operand,
    y: Operand,
    dy: Operand,
    dgate: Operand,
    dup: Operand,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    FORMULA: tl.constexpr,
    LIMITED: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    """Writes whichever of `y`, `dgate` and `dup` it is given."""
    x, factor = load(gate, tile), load(up, tile)
    if dy is not None:
        upstream = load(dy, tile)
    if LIMITED:
        gate_clamped, up_clamped = x >= limit, tl.abs(factor) >= limit
        x, factor = at_most(x, limit), at_most(at_least(factor, -limit), limit)
    if OFFSET:
        factor += up_offset
    value, slope = FORMULA(x, a, b, c)
    if y is not None:
        store(y, tile, value * factor)
    if LIMITED:
        value, slope = tl.where(up_clamped, 0.0, value), tl.where(gate_clamped, 0.0, slope)
    if dgate is not None:
        store(dgate, tile, multiply_or_zero(upstream, multiply_or_zero(factor, slope)))
    if dup is not None:
        store(dup, tile, multiply_or_zero(upstream, value))


def _launch_gated(
    lead: Tensor, operands: tuple[Tensor | None, ...], formula: Formula, options: GateOptions
) -> None:
    launch(
        _gated,
        tiling.tile_pointwise(lead),
        operands,
        double=is_double(lead),
        numbers=(*formula[1:], options.limit, options.up_offset),
        choices=(FORMULAS[formula.name], options.limit != math.inf, options.up_offset != 0),
    )


def gated(
    y: Tensor, gate: Tensor, up: Tensor | None, formula: Formula, options: GateOptions
) -> None:
    inputs = split_gate_and_up(gate, up, options.packing, options.dim)
    _launch_gated(y, (*inputs, y, None, None, None), formula, options)


def gated_backward(
    grads: list[Tensor],
    dy: Tensor,
    gate: Tensor,
    up: Tensor | None,
    formula: Formula,
    options: GateOptions,
) -> None:
    inputs = split_gate_and_up(gate, up, options.packing, options.dim)
    dgate, dup = split_gate_and_up(
        grads[0], None if up is None else grads[1], options.packing, options.dim
    )
    _launch_gated(dgate, (*inputs, None, dy, dgate, dup), formula, options)


def gated_backward_(
    results: tuple[Tensor, Tensor],
    dy: Tensor,
    gate: Tensor,
    up: Tensor,
    up_needs_grad: bool,
    formula: Formula,
) -> None:
    y, dup = results
    _launch_gated(dy, (gate, up, y, dy, dy, dup if up_needs_grad else None), formula, GateOptions())
