"""Whether a module is an MLP. Its code runs in the sandbox of `recognition.py`, on expressions."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import nn

from ..ops.pointwise import catalog
from ..recognition import Match, Probe, match_activation


class _Expression:
    """A tensor, as the nested tuple of the calls that computed it. Any other use raises."""

    def __init__(self, log: list[Any], *tree: Any) -> None:
        self._log, self._tree = log, tree
        log.append(tree)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value")

    def __eq__(self, other: object) -> bool:
        raise TypeError("an expression has no value")

    def __mul__(self, other: "_Expression") -> "_Expression":
        return _Expression(self._log, "product", self._tree, other._tree)

    def chunk(self, chunks: int, dim: int) -> list["_Expression"]:
        if (chunks, dim) != (2, -1):
            raise TypeError(f"only chunk(2, -1) is allowed, got chunk({chunks}, {dim})")
        return [_Expression(self._log, "half", index, self._tree) for index in (0, 1)]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        (x,), options = args, dict(kwargs or {})
        name = func.__name__
        if func is F.gelu:
            name = catalog.get_gelu_name(options.pop("approximate", "none"))
        if func not in (F.silu, F.gelu, F.relu) or any(options.values()):
            raise TypeError(f"{name} is not allowed in an MLP")
        return _call_child("function", name, x)


def _call_child(kind: str, name: str, x: _Expression) -> _Expression:
    return _Expression(x._log, kind, name, x._tree)


def _match_tree(tree: Any) -> tuple[list[str], Any, bool, int] | None:
    """The linear layers, the activation's call, whether it is packed, and the expression count."""
    match tree:
        case "linear", down, ("product", left, right):
            activation, up = (right, left) if left[0] in ("linear", "half") else (left, right)
        case "linear", down, ("function" | "layer", _, ("linear", up, ("input",))) as activation:
            return [up, down], activation, False, 4
        case _:
            return None
    match activation, up:
        case ("function" | "layer", _, ("linear", gate, ("input",))), ("linear", up, ("input",)):
            return [gate, up, down], activation, False, 6
        case ("function" | "layer", _, ("half", 0, source)), ("half", 1, other) if source is other:
            if source[0] == "linear" and source[2] == ("input",):
                return [source[1], down], activation, True, 7
    return None


def match_mlp(module: nn.Module, linear_names: list[str]) -> dict[str, Any] | None:
    """If `module` is `down(f(up(x)))` or `down(f(gate(x)) * up(x))`: what a call must check.

    That is the names of its linear `layers`, whether the first `is_packed`, the names of the
    `identities` that it calls (dropout included), its `settings`, the activation's `name` and
    `arguments`, and the name and settings of the `activation_layer`, if it is one.
    """
    stubs: dict[str, Any] = {name: partial(_call_child, "linear", name) for name in linear_names}
    matches: dict[str, Match] = {}
    identities = []
    for name, child in module.named_children():
        if type(child) in (nn.Dropout, nn.Identity):
            stubs[name] = lambda x: x
            identities.append(name)
        elif (found := match_activation(child)) and not found.reads_globals:
            stubs[name], matches[name] = partial(_call_child, "layer", name), found
    results = []
    settings: dict[str, Any] = {}
    for training in (True, False):
        log: list[Any] = []
        probe = Probe(module, training, {"silu", "gelu", "relu"}, stubs)
        try:
            result = _match_tree(probe(_Expression(log, "input"))._tree)  # type: ignore[arg-type, attr-defined]
        except Exception:  # Arbitrary code, on an input that it may not take.
            return None
        # Any further expression is a call whose result is unused, and which may have effects.
        if result is None or result[3] != len(log) or probe.reads_globals:
            return None
        results.append(result)
        settings |= probe.settings
    layers, (kind, name, _), is_packed, _ = results[0]
    activation = matches[name].activation if kind == "layer" else catalog.default(name)
    if results[0] != results[1] or activation is None or not activation.fusable:
        return None
    return {
        "layers": layers,
        "is_packed": is_packed,
        "identities": identities,
        "settings": settings,
        "name": activation.entry.name,
        "arguments": activation.arguments,
        "activation_layer": name if kind == "layer" else None,
        "activation_settings": matches[name].settings if kind == "layer" else {},
    }
