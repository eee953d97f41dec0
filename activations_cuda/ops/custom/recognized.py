"""Finds the row of the table that another library's layer computes, so that it gets the kernel."""

import weakref
from types import MethodType
from typing import Any

from torch import nn

from ...dispatch import generic

#: For each layer: its row if it has one, its class, and the attributes that its code reads.
_matches: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def _match_layer(layer: nn.Module) -> tuple[Any, type, dict[str, Any]]:
    from ... import recognition  # It imports our layers, which import this module.

    match = recognition.match_activation(layer)
    if match is None or match.reads_globals:
        return None, type(layer), {}
    settings = {name: value for name, value in match.settings.items() if name != "forward"}
    if any(isinstance(value, MethodType) for value in settings.values()):
        return None, type(layer), {}  # A bound method would keep the key alive.
    return match.activation, type(layer), settings


def find_row(layer: nn.Module) -> Any:
    """The `Activation` with the values and derivatives of a stateless `layer`, or None."""
    if not generic.can_run_probe() or "forward" in layer.__dict__:
        return None
    activation, layer_class, settings = _matches.get(layer, (None, None, {}))
    if layer_class is not type(layer) or any(
        getattr(layer, name, None) is not value for name, value in settings.items()
    ):
        _matches[layer] = match = generic.run_isolated(_match_layer, layer)
        activation = match[0]
    return activation
