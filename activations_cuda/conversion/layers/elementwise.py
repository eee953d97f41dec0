"""Recomputes a model's own stateless elementwise layer, which has no kernel of ours.

The layer's own code runs, in its own dtype and under the caller's autocast, so its results are
stock's. Only its input is saved, and a scope can recompute its result from that.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from ... import recognition
from ...dispatch.recompute import map_elementwise, recompute
from ...ops.pointwise import catalog
from .. import policy
from ..torch_private import get_version

#: With arithmetic, all that the layer may call. None reads a shape or draws random numbers.
_FUNCTIONS = {
    *catalog.TABLE,
    *("activate", "log_sigmoid", "clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum"),
    *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "reciprocal", "rdiv", "rpow", "erf", "erfc"),
    *("sin", "cos", "atan", "arctan", "sinh", "cosh", "asinh", "abs", "sign"),
    *("where", "gt", "ge", "lt", "le", "zeros_like", "ones_like"),
}

DESCRIPTION = "its own code, recomputed in backward from its input, in a large enough step"


def _probe_layer(module: nn.Module, training: bool) -> dict[str, Any] | None:
    """The plan for one mode, or None if recomputation is unsafe or would save no memory."""
    probe, saved = recognition.Probe(module, training, _FUNCTIONS), list[Tensor]()
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones(2, dtype=torch.float64, device="cpu", requires_grad=True).clone()
        version = get_version(x)
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0)):
            y = probe(x)
    saves_input = any(tensor is x for tensor in saved)
    # The next layer usually saves the output too, so that one costs stock nothing.
    saves_other = any(t is not y and t.shape == x.shape and t.is_floating_point() for t in saved)
    saved.clear()  # The graph references this list.
    # Another method of the layer would read the layer's attributes, and not those of its snapshot.
    has_method = any(type(v) is MethodType for k, v in probe.settings.items() if k in vars(module))
    is_pure = y is not x and get_version(x) == version and not (probe.reads_globals or has_method)
    if is_pure and saves_other and y.requires_grad and (y.shape, y.dtype) == (x.shape, x.dtype):
        return {"settings": probe.settings, "saves_input": saves_input}
    return None


def create_plan(module: nn.Module) -> dict[str, Any] | None:
    """The plan of `layers.create_plan` for a layer that this module can recompute."""
    if catalog.has_library_forward(module):
        return None
    if any(True for _ in (*module.children(), *module.parameters(), *module.buffers())):
        return None
    try:
        first, second = (_probe_layer(module, training) for training in (True, False))
    except Exception:  # Arbitrary code, on an input that it may not take.
        return None
    if first is None or second is None:
        return None
    return {
        "is_recomputed": True,
        "settings": first["settings"] | second["settings"],
        "saves_input": first["saves_input"] and second["saves_input"],
    }


@dataclass(frozen=True)
class LayerSnapshot:
    """A layer's function as it was in forward, whatever changes before backward."""

    layer: nn.Module
    autocast_dtype: torch.dtype | None

    def __call__(self, x: Tensor) -> Tensor:
        with policy.set_autocast(x, self.autocast_dtype):
            return self.layer.forward(x)


def apply_recomputed(x: Tensor, snapshot: LayerSnapshot) -> Tensor:
    """This is the call that a scope intercepts."""
    if has_torch_function_unary(x):
        return handle_torch_function(apply_recomputed, (x,), x, snapshot)
    return recompute(snapshot, (x,))


def should_recompute(x: Tensor, in_scope: bool) -> bool:
    if not (in_scope and policy.is_builtin_tensor(x) and x.requires_grad):
        return False
    return policy.reaches_threshold(x, policy.RECOMPUTED_TENSOR)


def run_layer(module: nn.Module, plan: dict[str, Any], x: Tensor) -> Tensor:
    layer = object.__new__(type(module))
    vars(layer).update(vars(module))
    # If stock does not save the input, the caller may modify it.
    argument = x if plan["saves_input"] else x.clone()
    return apply_recomputed(argument, LayerSnapshot(layer, policy.get_autocast_dtype(x)))


def _compute_result(x: Tensor, snapshot: Callable[[Tensor], Tensor]) -> Tensor:
    return map_elementwise(snapshot, x)


def run_rule(recorder: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """The scope's rule for `apply_recomputed`. The layer may have jumps, so inputs are exact."""
    y = recorder.run_with_hooks(func, args, kwargs, exact=True)
    operands = recorder.resolve_operands(y, *args) if recorder.is_candidate(y) else None
    if operands and (operands[0].node is None or operands[0].node.is_exact):
        recorder.record_result(y, "activations", _compute_result, *operands)
    return y
