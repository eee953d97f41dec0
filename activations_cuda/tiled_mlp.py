"""An MLP in tiles of tokens. It saves its input, and recomputes each tile in backward.

The input is saved before the first matmul. A checkpoint's second run stops at the last saved
tensor, so it skips an MLP that ends its block, and the tiles add no matmul.
"""

from collections.abc import Iterator, Sequence
from itertools import batched, chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function
from torch.compiler import is_compiling

from .dispatch.modes import is_first_order, is_transformed, needs_grad, needs_pure_operators
from .linear_layers import (
    find_adapter,
    has_known_forward,
    is_builtin_linear,
    is_hooked,
    is_lora_layer,
)
from .ops.checks import is_autocasting
from .ops.gated.operation import Gated
from .ops.gated.reference import GateOptions
from .ops.pointwise.catalog import Activation
from .ops.pointwise.functional import apply_activation
from .options import FLOATS, widen


class Projection(NamedTuple):
    """`linear(x, weight, bias) + scale * linear(linear(x, down), up)`, or its gradients."""

    weight: Any
    bias: Any
    down: Any = None
    up: Any = None


class _Options(NamedTuple):
    activation: Activation
    #: The scale of each projection's adapter.
    scales: tuple[float, ...]
    #: Whether one projection gives both the gate and `up`.
    is_packed: bool
    tile_size: int


def check_tile_size(name: str, tile_size: object) -> None:
    if type(tile_size) is not int:
        raise TypeError(f"{name} must be an integer, got {tile_size!r}")
    if tile_size < 1:
        raise ValueError(f"{name} must be at least 1, got {tile_size}")


def _group_tensors(tensors: Sequence[Any]) -> list[Projection]:
    return [Projection(*group) for group in batched(tensors, len(Projection._fields))]


def _project(x: Tensor, projection: Projection, scale: float) -> Tensor:
    weight, bias, down, up = projection
    y = F.linear(x, weight, bias)
    if down is None:
        return y
    hidden = F.linear(x.to(down.dtype), down)
    if down.dtype == y.dtype:
        return y.addmm_(hidden, up.T, alpha=scale)
    return (y + F.linear(hidden, up) * scale).to(y.dtype)


def _project_backward(
    dy: Tensor, x: Tensor, projection: Projection, scale: float, needs: Projection
) -> tuple[Tensor, Projection]:
    """The gradients of the input and of the tensors that `needs` selects."""
    weight, _, down, up = projection
    dx = dy @ weight
    dweight, dbias = dy.T @ x if needs.weight else None, dy.sum(0) if needs.bias else None
    if down is None:
        return dx, Projection(dweight, dbias)
    dy, x = dy.to(down.dtype), x.to(down.dtype)
    dhidden = (dy @ up) * scale
    ddown = dhidden.T @ x if needs.down else None
    dup = dy.T @ (F.linear(x, down) * scale) if needs.up else None
    dx = dx.addmm_(dhidden, down) if dx.dtype == down.dtype else dx.add_(dhidden @ down)
    return dx, Projection(dweight, dbias, ddown, dup)


def _project_inputs(x: Tensor, projections: list[Projection], options: _Options) -> list[Tensor]:
    pairs = zip(projections[:-1], options.scales[:-1], strict=True)
    return [_project(x, p, scale) for p, scale in pairs]


def _activate(options: _Options, gate: Tensor, up: Tensor | None = None) -> Tensor:
    if up is None and not options.is_packed:
        return apply_activation(gate, options.activation)
    return Gated.apply((options.activation, GateOptions()), gate, up)


def _compute_tile(x: Tensor, projections: list[Projection], options: _Options) -> Tensor:
    hidden = _activate(options, *_project_inputs(x, projections, options))
    return _project(hidden, projections[-1], options.scales[-1])


def _compute_output(x: Tensor, projections: list[Projection], options: _Options) -> Tensor:
    y = x.new_empty(*x.shape[:-1], len(projections[-1].weight))
    for tile, y_tile in _split_tiles(options, x, y):
        y_tile.copy_(_compute_tile(tile, projections, options))
    return y


def _split_tiles(options: _Options, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(x.reshape(-1, x.shape[-1]).split(options.tile_size) for x in tensors), strict=True)


def _differentiate_tile(
    dy: Tensor, x: Tensor, projections: list[Projection], options: _Options, needs: list[Projection]
) -> tuple[Tensor, list[Projection]]:
    """It repeats every matmul of forward but the last, whose result no gradient needs."""
    inputs = [z.requires_grad_() for z in _project_inputs(x, projections, options)]
    with torch.enable_grad():
        hidden = _activate(options, *inputs)
    dhidden, last = _project_backward(dy, hidden, projections[-1], options.scales[-1], needs[-1])
    dinputs = torch.autograd.grad(hidden, inputs, dhidden)
    del inputs, hidden, dhidden
    results = [
        _project_backward(dinput, x, projections[index], options.scales[index], needs[index])
        for index, dinput in enumerate(dinputs)
    ]
    dx = results[0][0].add_(results[1][0]) if len(results) == 2 else results[0][0]
    return dx, [*(gradients for _, gradients in results), last]


def _differentiate_untiled(
    dy: Tensor, inputs: Sequence[Any], options: _Options, needs: Sequence[bool]
) -> list[Tensor | None]:
    """For `create_graph` and batched gradients."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # These aliases have none of a parameter's hooks, which must run only once.
        x, *tensors = aliases = [None if t is None else t.view_as(t) for t in inputs]
        y = _compute_tile(x.reshape(-1, x.shape[-1]), _group_tensors(tensors), options)  # type: ignore[union-attr]
        y = y.view(dy.shape)
    selected: Any = [alias for alias, is_needed in zip(aliases, needs, strict=True) if is_needed]
    gradients = iter(torch.autograd.grad(y, selected, dy, create_graph=create_graph))
    return [next(gradients) if is_needed else None for is_needed in needs]


class TiledMLP(Function):
    """Saves the inputs and has the backward. Its result is a placeholder with no memory."""

    @staticmethod
    def forward(ctx: Any, options: _Options, x: Tensor, *tensors: Tensor | None) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(x, *tensors)
        shape = *x.shape[:-1], len(_group_tensors(tensors)[-1].weight)
        return x.new_empty(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, *tensors), options, needs = ctx.saved_tensors, ctx.options, ctx.needs_input_grad[1:]
        with torch.autocast(x.device.type, enabled=False):
            if not is_first_order(dy):
                return None, *_differentiate_untiled(dy, (x, *tensors), options, needs)
            arguments = _group_tensors(tensors), options, _group_tensors(needs[1:])
            dx, totals = x.new_empty(x.shape), [None] * len(tensors)
            for tile, dy_tile, dx_tile in _split_tiles(options, x, dy, dx):
                gradient, terms = _differentiate_tile(dy_tile, tile, *arguments)
                dx_tile.copy_(gradient)
                totals = [*map(_accumulate, totals, chain(*terms))]
                del gradient, terms
        return None, dx if needs[0] else None, *totals


def _accumulate(total: Any, term: Any) -> Any:
    """Tiles are summed in at least float32."""
    return term if total is None else widen(total).add_(term)


class FillPlaceholder(Function):
    """Returns `compute()`, and passes its gradient to `placeholder`."""

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, compute: Any) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy, None


def _describe_layer(layer: Any) -> tuple[Projection, float] | str:
    """The tensors of `layer` and its adapter's scale, or why `layer` has to be called."""
    is_lora = is_lora_layer(layer) and has_known_forward(layer) and not is_hooked(layer)
    if not is_builtin_linear(base := layer.base_layer if is_lora else layer):
        return "a linear layer is hooked, quantised, sharded or of another class"
    if not is_lora or (layer.disable_adapters and not layer.merged):
        return Projection(base.weight, base.bias), 0.0
    if isinstance(adapter := find_adapter(layer), str):
        return adapter
    if adapter.dropout is not None:
        return "an adapter has dropout"
    return Projection(base.weight, base.bias, adapter.down, adapter.up), adapter.scale


def run_in_tiles(
    x: Tensor,
    layers: Sequence[nn.Module],
    activation: Activation,
    tile_size: int,
    is_packed: bool = False,
    may_copy_input: bool = True,
) -> Tensor | str:
    """The result of an MLP, or why its own code has to run.

    Args:
        layers: Those of the gate if there is one, of `up`, and of the output. None is called.
        is_packed: Whether the first of two layers gives `[gate, up]`.
        may_copy_input: False if the values of saved tensors are discarded.
    """
    if is_compiling() or is_transformed() or needs_pure_operators():
        return "it is compiled, transformed or selectively checkpointed"
    if type(x) not in (Tensor, nn.Parameter) or x.is_nested or x.layout != torch.strided:
        return "its input is not a strided tensor"
    descriptions: Any = [*map(_describe_layer, layers)]
    if reasons := [reason for reason in descriptions if isinstance(reason, str)]:
        return reasons[0]
    projections, scales = [d[0] for d in descriptions], tuple(d[1] for d in descriptions)
    if x.is_meta or not x.numel() or x.shape[-1:] != projections[0].weight.shape[1:]:
        return "its input is empty, or has the wrong width"
    if len({p.weight.shape for p in projections[:-1]}) != 1:
        return "its gate and `up` have different shapes"
    dtypes = {x.dtype, *(t.dtype for p in projections for t in p[:2] if t is not None)}
    has_autocast = is_autocasting(x)
    if not dtypes <= {*FLOATS} or (torch.float64 in dtypes if has_autocast else len(dtypes) > 1):
        return "its input and weights have different dtypes"
    dtype = torch.get_autocast_dtype(x.device.type) if has_autocast else x.dtype
    is_training = needs_grad(x, *chain(*projections))
    if not is_training and x.numel() <= tile_size * x.shape[-1]:
        return "it has one tile, and no backward"

    # The caller may modify what the layers would not save: biases, and possibly the input.
    saves_input = x.is_contiguous() and any(
        t is not None and t.requires_grad and t.dtype == dtype
        for p in projections[:-1]
        for t in (p.weight, p.down)
    )
    x = x.to(dtype, copy=is_training and may_copy_input and not saves_input)
    projections = [
        Projection(
            weight.to(dtype),
            None if bias is None else bias.to(dtype, copy=is_training),
            *[t.to(dtype) if has_autocast and t is not None else t for t in adapter],
        )
        for weight, bias, *adapter in projections
    ]
    options = _Options(activation, scales, is_packed, tile_size)
    with torch.autocast(x.device.type, enabled=False):
        if not is_training:
            return _compute_output(x, projections, options)
        placeholder = TiledMLP.apply(options, x, *chain(*projections))
        return FillPlaceholder.apply(placeholder, lambda: _compute_output(x, projections, options))
