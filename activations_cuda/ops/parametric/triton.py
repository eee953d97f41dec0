"""Activations with learned parameters. A formula gives its value, its slope, and its derivative
with respect to each learned parameter."""

import math

import triton.language as tl
from torch import Tensor

from ...dispatch.triton import tiling
from ...dispatch.triton.arithmetic import (
    at_least,
    at_most,
    constant,
    device,
    exp,
    expm1,
    multiply_or_zero,
    polynomial,
)
from ...dispatch.triton.launch import is_double, launch, summed_into
from ...dispatch.triton.tiles import Operand, Tile, load, load_row, row_sum, store, store_partial
from ..pointwise.triton_formulas import leaky_relu, sigmoid, tanh
from .catalog import MEMBERS

# The Taylor series of `sin(pi r) / r` in `r**2`.
_SINE = tl.constexpr(
    tuple(math.pi * (-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(11))
)
_INVERSE_PI = tl.constexpr(1 / math.pi)


@device
def _prelu(x: tl.tensor, p: tl.tuple) -> tl.tuple:
    value, slope = leaky_relu(x, p[0], p[0], p[0])
    return value, slope, (at_most(x, 0.0),)


@device
def _sin_pi(r: tl.tensor) -> tl.tensor:
    return r * polynomial(r * r, _SINE, 6 if r.dtype == tl.float32 else 11)


@device
def _snake(x: tl.tensor, p: tl.tuple) -> tl.tuple:
    whole = constant(2.0**22 if x.dtype == tl.float32 else 2.0**51, x)
    turns = at_most(at_least(multiply_or_zero(x, p[0] * constant(_INVERSE_PI, x)), -whole), whole)
    r = turns - ((turns + whole * 3) - whole * 3)
    sine = _sin_pi(r)
    ratio = sine / (p[1] + constant(1e-9, x))
    wave = ratio * 2 * _sin_pi(0.5 - tl.abs(r))
    return tl.fma(sine, ratio, x), wave * p[0] + 1, (multiply_or_zero(x, wave), -ratio * ratio)


@device
def _xielu(x: tl.tensor, p: tl.tuple) -> tl.tuple:
    z, rising = at_most(at_most(x, p[3]), 0.0), at_least(x, 0.0)
    dip = expm1(z, exp(z))
    value = tl.where(
        x > 0,
        multiply_or_zero(x, multiply_or_zero(x, p[0]) + p[2]),
        dip * p[1] + multiply_or_zero(x, p[2] - p[1]),
    )
    share = tl.where(x < p[3], 1.0, tl.where(x > p[3], 0.0, 0.5)).to(x.dtype)
    slope = (
        tl.where(x > 0, multiply_or_zero(x, p[0] * 2), (share * dip + (share - 1)) * p[1]) + p[2]
    )
    return value, slope, (rising * rising, tl.where(x > 0, 0.0, dip - x))


@device
def _dynamic_tanh(x: tl.tensor, p: tl.tuple) -> tl.tuple:
    value, slope = tanh(multiply_or_zero(x, p[0]), x, x, x)
    slope *= p[1]
    return value * p[1] + p[2], slope * p[0], (multiply_or_zero(x, slope), value, constant(1.0, x))


@device
def _swish(x: tl.tensor, p: tl.tuple) -> tl.tuple:
    z = multiply_or_zero(x, p[0])
    gate, slope = sigmoid(z, x, x, x)
    return (
        multiply_or_zero(x, gate),
        gate + multiply_or_zero(z, slope),
        (multiply_or_zero(x, multiply_or_zero(x, slope)),),
    )


FORMULAS = {
    "prelu": _prelu,
    "snake": _snake,
    "xielu": _xielu,
    "dynamic_tanh": _dynamic_tanh,
    "swish": _swish,
}


@device
def _learned(
    tile: Tile,
    y: Operand,
    x: Operand,
    first: Operand,
    step: tl.tensor,
    COUNT: tl.constexpr,
    FORMULA: tl.constexpr,
) -> None:
    """Each parameter lies `step` elements past the one before."""
    parameters = tl.tuple([])
    for k in tl.static_range(COUNT):
        parameters += (load(first, tile, step * k),)
    value, _, _ = FORMULA(load(x, tile), parameters)
    store(y, tile, value)


@device
def _learned_backward(
    tile: Tile,
    dx: Operand,
    dy: Operand,
    x: Operand,
    first: Operand,
    sums: tl.tensor,
    step: tl.tensor,
    COUNT: tl.constexpr,
    FORMULA: tl.constexpr,
) -> None:
    """Each row of the tile is one channel."""
    upstream, parameters, totals = load(dy, tile), tl.tuple([]), tl.tuple([])
    for k in tl.static_range(COUNT):
        parameters += (load_row(first, tile, step * k),)
    _, slope, derivatives = FORMULA(load(x, tile), parameters)
    store(dx, tile, multiply_or_zero(upstream, slope))
    for k in tl.static_range(len(derivatives)):
        totals += (row_sum(multiply_or_zero(upstream, derivatives[k]), tile),)
    store_partial(sums, tile, totals)


def _first_row(parameters: Tensor, x: Tensor, name: str, dim: int) -> Tensor:
    rows, channels = len(MEMBERS[name].defaults), x.shape[dim] if dim < x.dim() else 1
    if parameters.shape not in ((rows, 1), (rows, channels)):
        raise RuntimeError(
            f"parameters must be {rows} rows of 1 or {channels}, got {list(parameters.shape)}"
        )
    return (
        parameters[0].reshape(-1, *[1] * (x.dim() - 1 - dim)) if dim < x.dim() else parameters[0, 0]
    )


def learned(y: Tensor, x: Tensor, parameters: Tensor, name: str, dim: int) -> None:
    launch(
        _learned,
        tiling.tile_pointwise(y),
        (y, x, _first_row(parameters, x, name, dim)),
        double=is_double(x),
        integers=(parameters.stride(0),),
        choices=(len(parameters), FORMULAS[name]),
    )


def learned_backward(
    results: tuple[Tensor, Tensor],
    dy: Tensor,
    x: Tensor,
    parameters: Tensor,
    name: str,
    dim: int,
    learned: int,
) -> None:
    (dx, gradients), double = results, is_double(x)
    if learned != MEMBERS[name].learned:
        raise RuntimeError(f"{name} learns {MEMBERS[name].learned} parameters, got {learned}")
    first = _first_row(parameters, x, name, dim)
    tiles = tiling.tile_channels(dx, None if parameters.shape[1] == 1 else dim, double)
    with summed_into(gradients, tiles, double) as sums:
        launch(
            _learned_backward,
            tiles,
            (dx, dy, x, first),
            double=double,
            buffers=(sums,),
            integers=(parameters.stride(0),),
            choices=(len(parameters), FORMULAS[name]),
        )


def _slopes(weight: Tensor, x: Tensor) -> Tensor:
    channels = x.shape[1] if x.dim() > 1 else 1
    if weight.shape not in ((1,), (channels,)):
        raise RuntimeError(f"weight must hold 1 or {channels} slopes, got {list(weight.shape)}")
    return weight[None]


def prelu(y: Tensor, x: Tensor, weight: Tensor) -> None:
    learned(y, x, _slopes(weight, x), "prelu", 1)


def prelu_backward(results: tuple[Tensor, Tensor], dy: Tensor, x: Tensor, weight: Tensor) -> None:
    learned_backward((results[0], results[1][None]), dy, x, _slopes(weight, x), "prelu", 1, 1)
