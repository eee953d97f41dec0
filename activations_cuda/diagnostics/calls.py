"""Sees the input of an activation that is called as a function, fused or not."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from .. import functional as AF
from ..conversion.layers.elementwise import LayerSnapshot, apply_recomputed
from ..ops.custom.function import get_label
from ..ops.custom.functional import activate_custom
from ..ops.gated.reference import split_gate_and_up
from ..ops.parametric.catalog import MEMBERS
from ..ops.pointwise import catalog
from ..ops.pointwise import functional as pointwise
from ..ops.pointwise.catalog import get_gelu_name
from .nonlinearities import NonlinearityFinder


class Call(NamedTuple):
    """An activation about to be applied, to `min(part(tensor) + bias, limit)`."""

    tensor: Tensor
    #: Anything that `derivative` takes.
    activation: Any
    #: Picks the gate out of a packed tensor, or out of its gradient.
    part: Callable[[Tensor], Tensor] = lambda tensor: tensor
    bias: Tensor | None = None
    limit: float = math.inf
    #: The unit dimension, if the function fixes it.
    dim: int | None = None
    #: The name to report, if not that of `activation`.
    label: str | None = None


def _resolve_activation(activation: Any) -> Any:
    return catalog.resolve(activation) or activation


def _read_custom(x: Tensor, function: Any, keywords: Any = None, is_compiled: bool = False) -> Call:
    if not keywords:
        return Call(x, _resolve_activation(function))
    constants = {name: value.detach() for name, value in keywords.items()}
    return Call(x, functools.partial(function, **constants))


def _read_recomputed(x: Tensor, snapshot: LayerSnapshot) -> Call:
    return Call(x, snapshot.layer.forward, label=type(snapshot.layer).__name__)


def _read_learned(x: Tensor, name: str, *parameters: Tensor | float) -> Call:
    constants = [p.detach() if isinstance(p, Tensor) else p for p in parameters]
    has_channels = any(isinstance(p, Tensor) and p.numel() > 1 for p in parameters)
    dim = MEMBERS[name].channel_dim(x) if has_channels else None
    return Call(x, lambda z: AF.activate_learned(z, name, *constants), dim=dim, label=name)


def _read_prelu(input: Tensor, weight: Tensor) -> Call:
    return _read_learned(input, "prelu", weight)


def _read_step(x: Tensor, surrogate: Any = None) -> Call:
    if (activation := catalog.bind_step(surrogate)) is not None:
        return Call(x, activation)
    return Call(x, surrogate, label=f"step(surrogate={get_label(surrogate)})")


def _read_activate(input: Tensor, name: str, inplace: bool = False, *arguments: float) -> Call:
    return Call(input, catalog.bind(name, *arguments))


def _read_stock_call(name: str, input: Tensor, inplace: bool = False) -> Call:
    return Call(input, catalog.bind(name))


def _read_gelu(input: Tensor, approximate: str = "none", **_: Any) -> Call:
    return _read_stock_call(get_gelu_name(approximate), input)


def _read_gated(
    gate: Tensor,
    up: Tensor | None,
    *,
    activation: Any,
    limit: float | None,
    interleaved: bool,
    **_: Any,
) -> Call:
    call = Call(gate, _resolve_activation(activation), limit=limit or math.inf)
    if up is not None:
        return call
    packing = "interleaved" if interleaved else "gate_first"
    return call._replace(
        part=lambda packed: split_gate_and_up(packed, None, packing, -1)[0], dim=-1
    )


def _read_swiglu(gate: Tensor, up: Tensor | None, *, alpha: float, **options: Any) -> Call:
    return _read_gated(gate, up, activation=catalog.bind("swish", alpha), **options)


def _read_glu(input: Tensor, dim: int = -1) -> Call:
    def gate(packed: Tensor) -> Tensor:
        return split_gate_and_up(packed, None, "up_first", dim)[0]

    return Call(input, catalog.bind("sigmoid"), gate, dim=dim)


def _read_bias_activation(x: Tensor, bias: Tensor | None, *, activation: Any, **_: Any) -> Call:
    return Call(x, _resolve_activation(activation), bias=bias, dim=None if bias is None else -1)


def _read_activation_linear(x: Tensor, *_: Tensor | None, activation: Any, **__: Any) -> Call:
    return Call(x, _resolve_activation(activation), dim=-1)


#: Models also call the other stock functions outside hidden layers, as `softplus` for a scale.
_MONITORED_STOCK = ("gelu", "mish", "relu", "silu")
_READERS: dict[Callable[..., Any], Callable[..., Call]] = {
    pointwise.activate: _read_activate,
    **{
        function: _read_gelu if name == "gelu" else functools.partial(_read_stock_call, name)
        for function, (name, _) in catalog.STOCK_FUNCTIONS.items()
        if name in _MONITORED_STOCK
    },
    activate_custom: _read_custom,
    AF.activate_learned: _read_learned,
    apply_recomputed: _read_recomputed,
    AF.prelu: _read_prelu,
    AF.step: _read_step,
    AF.gated: _read_gated,
    AF.swiglu: _read_swiglu,
    AF.glu: _read_glu,
    nn.functional.glu: _read_glu,
    AF.bias_activation: _read_bias_activation,
    AF.activation_linear: _read_activation_linear,
}


def _list_operands(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    groups = (v if isinstance(v, (list, tuple)) else (v,) for v in (*args, *kwargs.values()))
    return [x for group in groups for x in group if isinstance(x, Tensor)]


class CallRecorder(TorchFunctionMode):
    """Reports each activation that a module's `forward` applies, before it runs.

    `record_call` gets those with a reader, and `record_nonlinearity` is called for any other.
    """

    def __init__(
        self,
        module: nn.Module,
        x: Any,
        is_active: Callable[[], bool],
        record_call: Callable[[Call], None],
        record_nonlinearity: Callable[[], None],
    ) -> None:
        super().__init__()
        self.is_active, self.record_call = is_active, record_call
        self.record_nonlinearity = record_nonlinearity
        self.finder = NonlinearityFinder(module)
        #: The module's only argument, until a call modifies it.
        self.input = x

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or getattr(func, "__name__", "") == "__get__" or not self.is_active():
            return func(*args, **kwargs)
        operands = _list_operands(args, kwargs)
        if func in _READERS:
            self.record_call(_READERS[func](*args, **kwargs))
        elif self.finder.add_call(func, operands):
            self.record_nonlinearity()
        result = func(*args, **kwargs)
        self.finder.add_result(result, operands)
        name = getattr(func, "__name__", "")
        is_in_place = name.startswith(("__i", "__set")) or name.rstrip("_") + "_" == name
        if (is_in_place or kwargs.get("inplace")) and operands and operands[0] is self.input:
            self.input = None
        return result
