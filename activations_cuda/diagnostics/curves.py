"""An activation's value and derivative as lines to draw, computed by the library itself."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import functional as AF
from ..ops.custom.function import get_label, is_custom_layer, resolve_custom
from ..ops.custom.functional import activate_custom
from ..ops.parametric.catalog import Member
from ..ops.parametric.functional import activate_learned
from ..ops.pointwise.catalog import Activation
from ..ops.pointwise.functional import apply_activation

Point = tuple[float, float]

#: Enough to shrink any step of a drawn grid to the spacing of float64.
_HALVINGS = 48
_SMALLEST_JUMP = 1e-6


class Curve(NamedTuple):
    """A function on a grid, cut at its jumps."""

    #: The function at each point of the grid.
    samples: list[float]
    #: Unbroken lines, which end at the limits on either side of a jump.
    pieces: list[list[Point]]
    #: The limits at the jumps that the function does not take.
    hollow: list[Point]
    #: What it does take there.
    filled: list[Point]


def label(activation: Activation) -> str:
    """Its name, with any arguments that are not the defaults."""
    given = zip(activation.entry.defaults.items(), activation.arguments, strict=True)
    changed = [f"{name}={value:g}" for (name, default), value in given if value != default]
    if activation.surrogate is not None:
        changed.append(f"surrogate={label(activation.surrogate)}")
    return activation.entry.name + (f"({', '.join(changed)})" if changed else "")


class ActivationFunctions(NamedTuple):
    """An activation as functions of its input alone."""

    label: str
    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]
    stock: Callable[[Tensor], Tensor]


def fixed(activation: Activation) -> ActivationFunctions:
    return ActivationFunctions(
        label(activation),
        partial(apply_activation, activation=activation),
        partial(AF.derivative, activation=activation),  # type: ignore[arg-type]
        lambda x: activation.entry.stock(x, *activation.arguments),
    )


def learned(member: Member, *arguments: float) -> ActivationFunctions:
    """A learned activation, with these values of its parameters."""
    values = ", ".join(f"{k}={v:.3g}" for k, v in zip(member.defaults, arguments, strict=True))

    def value(x: Tensor) -> Tensor:
        return activate_learned(x, member.name, *arguments)

    @torch.enable_grad()
    def slope(x: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(value(x).sum(), x)[0]

    def stock(x: Tensor) -> Tensor:
        return member.stock(x, *x.new_tensor(arguments))

    return ActivationFunctions(f"{member.name}({values})", value, slope, stock)


def _select_first_channel(
    function: Callable[[Tensor], Tensor], channel_shape: tuple[int, ...]
) -> Callable[[Tensor], Tensor]:
    """`function` on inputs of any shape, where it needs `[batch, *channel_shape]`."""

    def evaluate(x: Tensor) -> Tensor:
        batch = x.reshape(-1, *[1] * len(channel_shape)).repeat(1, *channel_shape)
        return function(batch).reshape(len(batch), -1)[:, 0].reshape(x.shape)

    return evaluate


def _find_channel_shape(function: Any) -> tuple[int, ...]:
    """The smallest shape of one example that the parameters of `function` broadcast to."""
    state = [*function.parameters(), *function.buffers()] if isinstance(function, nn.Module) else []
    shapes = [(t.numel(), *[1] * count) for t in state if t.numel() > 1 for count in range(3)]
    errors = []
    for shape in dict.fromkeys([(), *shapes]):
        try:
            AF.derivative(torch.zeros(1, *shape, dtype=torch.float64, device="cpu"), function)
        except (RuntimeError, ValueError, IndexError) as error:
            errors.append(error)
        else:
            return shape
    raise errors[0]


def create_custom_functions(activation: Any) -> ActivationFunctions:
    """Any elementwise callable, differentiated by autograd. A layer gives its first channel."""

    def copy_to(x: Tensor) -> Any:
        if not isinstance(activation, nn.Module):
            return activation
        layer: Any = copy.deepcopy(activation).to(x).requires_grad_(False)
        if is_custom_layer(layer):
            layer.is_compiled = False  # Compiling takes far longer than drawing.
        return layer

    exact = copy_to(torch.empty(0, dtype=torch.float64, device="cpu"))
    shape = _find_channel_shape(exact)

    def value(x: Tensor) -> Tensor:
        return activate_custom(x, exact if x.dtype == torch.float64 else copy_to(x.float()))

    def stock(x: Tensor) -> Tensor:
        function = copy_to(x)
        if is_custom_layer(function):
            custom, tensors = resolve_custom(function)
            return custom.call(x, *tensors).to(x.dtype)
        return function(x).to(x.dtype)

    functions = value, partial(AF.derivative, activation=exact), stock
    return ActivationFunctions(
        get_label(activation), *[_select_first_channel(f, shape) for f in functions]
    )


def curves(activation: ActivationFunctions, grid: Tensor) -> tuple[Curve, Curve]:
    """The function and its derivative on an ascending float64 grid."""
    return _trace_curve(activation.value, grid), _trace_curve(activation.slope, grid)


def _find_jumps(
    function: Callable[[Tensor], Tensor], grid: Tensor
) -> list[tuple[float, float, float]]:
    """Each jump's position and two limits. A jump is a rise that survives halving its interval."""
    left, right = grid[:-1], grid[1:]
    for _ in range(_HALVINGS):
        middle = (left + right) / 2
        low, mid, high = function(torch.stack([left, middle, right]))
        in_left = (mid - low).abs() > (high - mid).abs()
        left, right = torch.where(in_left, left, middle), torch.where(in_left, middle, right)
    low, high = function(torch.stack([left, right]))
    jumps = torch.stack([left.round(decimals=12), low, high], dim=1)
    return [(z, a, b) for z, a, b in jumps.tolist() if abs(b - a) > _SMALLEST_JUMP * max(1, abs(a))]


def _trace_curve(function: Callable[[Tensor], Tensor], grid: Tensor) -> Curve:
    curve = Curve(function(grid).tolist(), [], [], [])
    rest = list(zip(grid.tolist(), curve.samples, strict=True))
    start: list[Point] = []
    for position, *limits in _find_jumps(function, grid):
        taken = function(grid.new_tensor(position)).item()
        curve.filled.append((position, taken))
        curve.hollow.extend((position, y) for y in limits if abs(y - taken) > _SMALLEST_JUMP)
        curve.pieces.append([*start, *(p for p in rest if p[0] < position), (position, limits[0])])
        start, rest = [(position, limits[1])], [p for p in rest if p[0] > position]
    curve.pieces.append(start + rest)
    return curve
