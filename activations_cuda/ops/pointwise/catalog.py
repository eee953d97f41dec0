"""The table of activations. Layers, fusions, tests, benchmarks and plots all read it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...dispatch.modes import pin_floats
from ...dispatch.torch_private import has_user_hooks
from ...options import check_number, memoized
from ..custom.recognized import find_row

SELU_SCALE = 1.0507009873554804934193349852946
SELU_ALPHA = 1.6732632423543772848170429916717
QUICK_GELU_BETA = 1.702
_LEAST_CONSTANT = {"swish": 1e-4, "softplus": 1e-4, "leaky_relu": 1e-30}


class Formula(NamedTuple):
    """A functor of csrc/math/formulas.h and its constants: all that a kernel is told."""

    name: str
    a: float = 0.0
    b: float = 0.0
    c: float = 0.0

    @property
    def is_extreme(self) -> bool:
        """Whether a constant would overflow float32, or magnify a term that underflowed in it."""
        if self.name == "elu":
            return abs(self.b) > 128 or abs(self.c) > 1e30
        least = _LEAST_CONSTANT.get(self.name)
        return least is not None and self.a != 0 and not least <= abs(self.a) <= 1e30


@dataclass(frozen=True)
class Entry:
    """One row of the table."""

    name: str
    layer: str
    #: From the arguments to the formula that computes this activation.
    formula: Callable[..., Formula]
    #: The same function in stock PyTorch, called with the input and the arguments.
    stock: Callable[..., Tensor]
    #: The arguments, in order, with their defaults.
    defaults: dict[str, float] = field(default_factory=dict)
    #: What backward needs. A mask is one bit an element.
    saves: Literal["input", "output", "mask", "nothing"] = "input"
    #: Whether the function and the layer take `inplace`.
    inplace: bool = False
    #: Whether the layer learns its argument, which rules it out of the fusions.
    learned: bool = False
    #: Whether the kernels' formula holds for these arguments. If not, the reference runs.
    in_domain: Callable[..., bool] = lambda *arguments: True

    def bind(self, *arguments: float) -> Activation:
        """This activation with its arguments chosen."""
        formula = self.formula(*arguments)
        has_kernel = self.in_domain(*arguments) and not formula.is_extreme
        return Activation(self, arguments, formula, has_kernel)


class Activation(NamedTuple):
    """A row of the table with its arguments."""

    entry: Entry
    arguments: tuple[float, ...]
    formula: Formula
    has_kernel: bool
    #: For `step`: the activation whose derivative replaces its own.
    surrogate: Activation | None = None

    @property
    def fusable(self) -> bool:
        """Whether one kernel formula gives both the value and the derivative."""
        return self.has_kernel and self.surrogate is None


def _celu(alpha: float) -> Formula:
    if alpha == 0:
        raise RuntimeError(f"ZeroDivisionError: alpha cannot be 0 for CELU, got {alpha}")
    return Formula("elu", 1.0, alpha, 1 / alpha)


def _hardtanh(min_val: float, max_val: float) -> Formula:
    if min_val > max_val:
        raise ValueError(f"min_val cannot be greater than max_val, got {min_val} and {max_val}")
    return Formula("hardtanh", min_val, max_val, 0.0)


def _softplus(beta: float, threshold: float) -> Formula:
    if beta == 0:
        raise ValueError(f"beta cannot be 0 for softplus, got {beta}")
    return Formula("softplus", beta, threshold, 1 / beta)


def _softshrink(lambd: float) -> Formula:
    if not lambd >= 0:
        raise RuntimeError(f"lambda must not be negative for softshrink, got {lambd}")
    return Formula("shrink", lambd, lambd, 0.0)


def _fixed(name: str, *constants: float) -> Callable[[], Formula]:
    return lambda: Formula(name, *constants)


_ENTRIES = (
    Entry("step", "Step", _fixed("step"), lambda x: (x > 0).to(x.dtype), saves="nothing"),
    Entry("sigmoid", "Sigmoid", _fixed("sigmoid"), torch.sigmoid),
    Entry("tanh", "Tanh", _fixed("tanh"), torch.tanh),
    Entry("relu", "ReLU", _fixed("relu"), F.relu, saves="output", inplace=True),
    Entry(
        "leaky_relu",
        "LeakyReLU",
        lambda negative_slope: Formula("leaky_relu", negative_slope, 0.0, 0.0),
        F.leaky_relu,
        {"negative_slope": 0.01},
        saves="mask",
        inplace=True,
    ),
    Entry(
        "prelu",
        "PReLU",
        lambda init: Formula("leaky_relu", init, 0.0, 0.0),
        lambda x, init: F.prelu(x, x.new_full((1,), init)),
        {"init": 0.25},
        learned=True,
    ),
    Entry(
        "elu",
        "ELU",
        lambda alpha: Formula("elu", 1.0, alpha, 1.0),
        F.elu,
        {"alpha": 1.0},
        inplace=True,
    ),
    Entry("gelu", "GELU", _fixed("gelu"), F.gelu),
    Entry("gelu_tanh", "GELU", _fixed("gelu_tanh"), lambda x: F.gelu(x, approximate="tanh")),
    Entry("silu", "SiLU", _fixed("swish", 1.0), F.silu, inplace=True),
    Entry(
        "swish",
        "Swish",
        lambda beta: Formula("swish", beta, 0.0, 0.0),
        lambda x, beta: x * torch.sigmoid(beta * x),
        {"beta": 1.0},
        in_domain=lambda beta: beta != 0,
    ),
    Entry(
        "quick_gelu",
        "QuickGELU",
        _fixed("swish", QUICK_GELU_BETA),
        lambda x: x * torch.sigmoid(QUICK_GELU_BETA * x),
    ),
    Entry("squared_relu", "SquaredReLU", _fixed("squared_relu"), lambda x: F.relu(x).square()),
    Entry("relu6", "ReLU6", _fixed("hardtanh", 0.0, 6.0), F.relu6, saves="mask", inplace=True),
    Entry(
        "hardtanh",
        "Hardtanh",
        _hardtanh,
        F.hardtanh,
        {"min_val": -1.0, "max_val": 1.0},
        saves="mask",
        inplace=True,
    ),
    Entry(
        "hardsigmoid",
        "Hardsigmoid",
        _fixed("hardsigmoid"),
        F.hardsigmoid,
        saves="mask",
        inplace=True,
    ),
    Entry("hardswish", "Hardswish", _fixed("hardswish"), F.hardswish, inplace=True),
    Entry("softplus", "Softplus", _softplus, F.softplus, {"beta": 1.0, "threshold": 20.0}),
    Entry("mish", "Mish", _fixed("mish"), F.mish, inplace=True),
    Entry(
        "selu",
        "SELU",
        _fixed("elu", SELU_SCALE, SELU_SCALE * SELU_ALPHA, 1.0),
        F.selu,
        inplace=True,
    ),
    Entry(
        "celu",
        "CELU",
        _celu,
        F.celu,
        {"alpha": 1.0},
        inplace=True,
        in_domain=lambda alpha: alpha > 0,
    ),
    Entry(
        "threshold",
        "Threshold",
        lambda threshold, value: Formula("threshold", threshold, value, 0.0),
        F.threshold,
        {"threshold": 1.0, "value": 0.0},  # The function and the layer have none of their own.
        saves="mask",
        inplace=True,
    ),
    Entry(
        "hardshrink",
        "Hardshrink",
        lambda lambd: Formula("shrink", lambd, 0.0, 0.0),
        F.hardshrink,
        {"lambd": 0.5},
        saves="mask",
    ),
    Entry("softshrink", "Softshrink", _softshrink, F.softshrink, {"lambd": 0.5}, saves="mask"),
    Entry("softsign", "Softsign", _fixed("softsign"), F.softsign),
    Entry("tanhshrink", "Tanhshrink", _fixed("tanhshrink"), F.tanhshrink),
    # Softplus with a beta of -1, and a threshold past which it is `x` in every type.
    Entry("logsigmoid", "LogSigmoid", _fixed("softplus", -1.0, 1e3, -1.0), F.logsigmoid),
)

#: What `activation=` takes: a name, or any elementwise function or layer.
type ActivationLike = str | Callable[..., Tensor]

TABLE: dict[str, Entry] = {entry.name: entry for entry in _ENTRIES}

#: Each activation with its default arguments.
DEFAULTS: dict[str, Activation] = {
    entry.name: entry.bind(*entry.defaults.values()) for entry in _ENTRIES
}


#: PyTorch's functions that compute a row: its name, and whether the function is always in place.
STOCK_FUNCTIONS: dict[Callable[..., Any], tuple[str, bool]] = {
    **{e.stock: (e.name, False) for e in _ENTRIES if e.stock is getattr(F, e.name, None)},
    **dict.fromkeys([torch.relu, Tensor.relu], ("relu", False)),
    **dict.fromkeys([torch.relu_, Tensor.relu_], ("relu", True)),
}

#: The row of each function that may be passed as an activation. functional.py adds our own.
FUNCTION_ROWS: dict[Callable[..., Any], str] = {
    **{function: name for function, (name, _) in STOCK_FUNCTIONS.items()},
    **{getattr(m, name): name for m in (torch, Tensor, F) for name in ("sigmoid", "tanh")},
    torch.special.expit: "sigmoid",
    torch.selu: "selu",
    torch.celu: "celu",
}

#: The row of each of PyTorch's layers, by its `forward`. `ReLU6` inherits that of `Hardtanh`.
_LAYER_ROWS: dict[Callable[..., Any], str] = {
    getattr(nn, entry.layer).forward: entry.name
    for entry in _ENTRIES
    if hasattr(nn, entry.layer) and entry.name not in ("prelu", "gelu_tanh", "relu6")
}


def default(name: str) -> Activation:
    """The named activation with its default arguments."""
    return pin_floats(DEFAULTS[name])


@memoized
def bind(name: str, *arguments: float) -> Activation:
    """The named activation with these arguments, or with its defaults if none are given."""
    if not arguments:
        return default(name)
    entry = TABLE[name]
    return entry.bind(
        *[check_number(*pair) for pair in zip(entry.defaults, arguments, strict=True)]
    )


def resolve(activation: Any, argument: str = "activation") -> Activation | None:
    """The row that a user's `activation=` computes, or None for a callable that must be called.

    It may be a name, one of our or PyTorch's functions and layers, a `partial` of such a
    function, or another library's layer that computes a row.
    """
    if isinstance(activation, str):
        if activation not in DEFAULTS:
            raise ValueError(f"{argument} must be one of {', '.join(TABLE)}; got {activation!r}")
        if activation == "threshold":
            raise ValueError(f"{argument} needs its arguments: pass Threshold(threshold, value)")
        return default(activation)
    if isinstance(activation, Activation):
        return activation
    if isinstance(activation, nn.Module):
        return (
            _resolve_layer(activation) if has_library_forward(activation) else find_row(activation)
        )
    check_callable(activation, argument)
    if isinstance(activation, partial) and not activation.args:
        return _resolve_function(activation.func, activation.keywords, argument)
    return _resolve_function(activation, {}, argument)


def check_callable(activation: Any, argument: str) -> None:
    if isinstance(activation, type):
        raise TypeError(f"{argument} must be a layer, not a class: pass {activation.__name__}()")
    if not callable(activation):
        raise TypeError(f"{argument} must be a function or a layer, got {activation!r:.80}")


def is_hooked_layer(activation: Any) -> bool:
    """Whether `activation` must be called once on the whole input, so that its hooks run."""
    return isinstance(activation, nn.Module) and has_user_hooks(activation)


def has_library_forward(layer: nn.Module) -> bool:
    """Whether calling `layer` runs a `forward` of ours or PyTorch's, and not an override."""
    forward = type(layer).forward
    return (
        "forward" not in layer.__dict__
        and forward.__module__.startswith(("activations_cuda.", "torch.nn."))
        and not hasattr(forward, "__wrapped__")  # `functools.wraps` copies `__module__`.
    )


def _resolve_layer(layer: Any) -> Activation | None:
    if hasattr(layer, "as_activation"):
        return layer.as_activation()
    if isinstance(layer, nn.RReLU) and not layer.training:
        return bind("leaky_relu", (layer.lower + layer.upper) / 2)
    if (name := _LAYER_ROWS.get(type(layer).forward)) is None:
        return None
    if name == "gelu":
        return default(get_gelu_name(layer.approximate))
    return bind(name, *[getattr(layer, key) for key in TABLE[name].defaults])


def _resolve_function(function: Any, keywords: dict[str, Any], argument: str) -> Activation | None:
    is_hashable = isinstance(function, Hashable)
    name = FUNCTION_ROWS.get(function) if is_hashable else None
    if name is None:
        return None
    arguments = {key: value for key, value in keywords.items() if key != "inplace"}
    if name == "gelu":
        name = get_gelu_name(arguments.pop("approximate", "none"))
    if not arguments:
        return resolve(name, argument)
    defaults = TABLE[name].defaults
    for key, value in arguments.items():
        if key not in defaults or not isinstance(value, (int, float)):
            return None
    if name == "threshold" and len(arguments) < len(defaults):
        return None
    return bind(name, *[arguments.get(key, value) for key, value in defaults.items()])


def bind_step(surrogate: Any) -> Activation | None:
    """`step`, with the derivative of any `surrogate`. None if that has no row."""
    step = default("step")
    if surrogate is None:
        return step
    if (source := resolve(surrogate, "surrogate")) is None:
        return None
    source = source.surrogate or source
    return Activation(step.entry, (), step.formula, source.has_kernel, source)


def resolve_fusable(activation: Any) -> Activation | None:
    """`resolve`, for a fusion. A name cannot hold a learned parameter."""
    resolved = None if is_hooked_layer(activation) else resolve(activation)
    if resolved is not None and resolved.entry.learned:
        raise ValueError(
            f"an activation with a learned parameter must be a layer: pass "
            f"{resolved.entry.layer}(), not {activation!r}"
        )
    return resolved


def get_gelu_name(approximate: str) -> str:
    """The row of the table for this form of GELU."""
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"approximate must be 'none' or 'tanh', got {approximate!r}")
    return "gelu" if approximate == "none" else "gelu_tanh"
