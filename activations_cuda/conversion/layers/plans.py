"""Which kernel runs a layer, and which calls it can run."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import is_tracing

from ... import nn as our_layers
from ... import recognition
from ...dispatch import call_cached
from ...dispatch.backends import select_transform_backend
from ...dispatch.modes import is_transformed
from ...nn.learned import Learned
from ...ops.parametric.functional import activate_learned
from ...ops.pointwise import catalog
from ...ops.pointwise.functional import activate
from ...ops.pointwise.higher_formulas import HIGHER
from .. import policy, sigmoid_tanh
from ..report import StepStatistics
from . import elementwise, rms_norm

#: Layers of `torch.nn` that are not in the catalog. Our layer of the same name can run each.
_EQUIVALENT_LAYERS = ("PReLU", "GLU", "Softmax", "LogSoftmax")

#: When our kernel is faster than a layer's own code, even outside a scope.
_GAIN_DESCRIPTIONS = {
    "always": "in one kernel",
    "cpu": "on our kernel; in inference, only on a CPU",
    "forward": "on our forward kernel, only on a CPU",
    "training": "on our kernel in training, saving at most one bit an element",
}


def create_plan(module: nn.Module) -> dict[str, Any] | str | None:
    """How to run this layer, or why not to. None if it is not an activation or an RMS norm.

    A plan is a stored format. It has `settings`: the attributes that the layer's code reads, with
    their values. The other keys are one of:

    - `layer`, the name of one of our layers;
    - the `name` and `arguments` of an activation, `inplace`, a key of `_GAIN_DESCRIPTIONS` as
      `gain`, and whether the layer's own code `saves_input` (absent in format 2);
    - `is_recomputed` and `saves_input`, for an elementwise layer that has no kernel;
    - the result of `recognition.match_rms_norm`.
    """
    if type(module).__module__.startswith(our_layers.__name__):
        return None
    for name in _EQUIVALENT_LAYERS:
        if type(module).forward is getattr(nn, name).forward:
            return {"layer": name, "settings": {}}
    if parametric := recognition.match_parametric_layer(module):
        return {"layer": parametric[0], "settings": parametric[1]}
    if norm := recognition.match_rms_norm(module):
        return norm
    match = recognition.match_activation(module)
    if (match is None or match.activation is None) and (plan := elementwise.create_plan(module)):
        return plan
    if match is None:
        return None
    if match.activation is None:
        return "none of our activations has its values and slopes"
    entry = match.activation.entry
    if match.reads_globals:
        return "it reads a global variable, whose changes cannot be detected"
    if entry.name in sigmoid_tanh.NAMES and match.inplace:
        return "ours would save its input, which costs memory"
    if match.operation_count == 1 and entry.name in ("relu", "hardswish"):
        return None
    if (entry.saves == "output" or entry.name in sigmoid_tanh.NAMES) and not match.saves_output:
        return "ours would save its output, which its own code does not"
    gain = "always" if match.operation_count > 1 else "training" if entry.saves == "mask" else "cpu"
    return {
        "name": entry.name,
        "arguments": match.activation.arguments,
        "inplace": match.inplace,
        "settings": match.settings,
        "gain": "forward" if entry.name in sigmoid_tanh.NAMES else gain,
        "saves_input": match.saves_input,
    }


def describe_plan(plan: dict[str, Any]) -> str:
    if "is_recomputed" in plan:
        return elementwise.DESCRIPTION
    if "eps" in plan:
        return "PyTorch's fused RMS norm, only on a GPU"
    if "layer" in plan:
        return "on our kernels"
    return f"{plan['name']}, {_GAIN_DESCRIPTIONS[plan['gain']]}"


def should_use_kernel(plan: dict[str, Any], args: tuple[Any, ...], in_scope: bool) -> bool:
    """Whether our kernel would be faster than the layer's own code on these arguments.

    A scope already dispatches a layer of one function to the kernel, in less host time.
    """
    if len(args) != 1 or not isinstance(x := args[0], Tensor):
        return False
    if "is_recomputed" in plan:
        return elementwise.should_recompute(x, in_scope)
    if "eps" in plan:  # Its one launch is faster at any size.
        return rms_norm.has_fused_kernel(x) and not is_tracing()
    gain = plan.get("gain", "always")
    if gain != "always" and (in_scope or not (x.requires_grad if gain == "training" else x.is_cpu)):
        return False
    is_composite = gain == "always" and plan.get("layer") not in _EQUIVALENT_LAYERS
    thresholds = policy.COMPOSITE_LAYER if is_composite else policy.LAYER
    # A trace would record reading the size.
    return not is_tracing() and policy.reaches_threshold(x, thresholds)


def _should_use_kernel_under_transform(plan: dict[str, Any], x: Tensor) -> bool:
    """Only for a smooth activation, whose higher derivatives PyTorch composes of many operators."""
    if "name" not in plan or plan["inplace"] or plan["gain"] == "forward":
        return False
    is_smooth = catalog.bind(plan["name"], *plan["arguments"]).formula.name in HIGHER
    is_large = policy.reaches_threshold(x, policy.TRANSFORMED_LAYER)
    return is_smooth and is_large and select_transform_backend(x) != "reference"


def has_settings(module: nn.Module, settings: dict[str, Any]) -> bool:
    """Whether the attributes that a probe read still have those values."""
    for name, value in settings.items():
        current = getattr(module, name, None)
        if type(current) is not type(value) or current != value:
            return False
    return True


def run_plan(
    module: nn.Module, plan: dict[str, Any], statistics: StepStatistics, x: Tensor
) -> Tensor | None:
    """The layer's result by one kernel, or None if its own code has to run."""
    if not policy.has_kernels(x):
        return None
    if is_transformed() and not _should_use_kernel_under_transform(plan, x):
        return None
    if not has_settings(module, plan["settings"]):
        return None
    if "is_recomputed" in plan:
        return elementwise.run_layer(module, plan, x)
    if "eps" in plan:
        return rms_norm.run_rms_norm(module, plan, x, statistics)
    y = _run_our_layer(module, plan["layer"], x) if "layer" in plan else _run_activation(plan, x)
    statistics.events["layers on our kernels"] += y is not None
    return y


def _run_activation(plan: dict[str, Any], x: Tensor) -> Tensor | None:
    name = plan["name"]
    if plan["gain"] == "forward":
        return sigmoid_tanh.apply_sigmoid_or_tanh(x, name) if policy.is_builtin_tensor(x) else None
    own_code_saves_input = plan.get(
        "saves_input", plan["gain"] != "always" and name != "tanhshrink"
    )
    saves_input = catalog.TABLE[name].saves == "input" and not plan["inplace"]
    if saves_input and not own_code_saves_input and x.requires_grad and torch.is_grad_enabled():
        x = x.clone()  # The caller may modify the original.
    return call_cached(activate, x, name, plan["inplace"], *plan["arguments"])


def _run_our_layer(module: nn.Module, name: str, x: Tensor) -> Tensor | None:
    layer_class = getattr(our_layers, name)
    if not issubclass(layer_class, Learned):
        return layer_class.forward(module, x)
    state = [*module.parameters(), *module.buffers()]
    if not (policy.is_builtin_tensor(x) and all(_matches_channels(t, x) for t in state)):
        return None
    arguments = layer_class.arguments(module)
    if any(constant.requires_grad for constant in arguments[2:]):  # xIELU's `beta` and `eps`.
        return None
    # Their own code promotes the input. Snake's saves it only for the gradient of `alpha`, and
    # saves `alpha` only for the gradient of the input.
    is_snake_training = name == "Snake" and torch.is_grad_enabled()
    if is_snake_training and not x.requires_grad:
        arguments = [argument.clone() for argument in arguments]
    copy = is_snake_training and x.requires_grad and not arguments[0].requires_grad
    x = x.to(torch.result_type(x, arguments[0]), copy=copy)
    return activate_learned(x, layer_class._row, *[argument.reshape(-1) for argument in arguments])


def _matches_channels(parameter: Tensor, x: Tensor) -> bool:
    """Whether `parameter` broadcasts against `x` as it did in the probe: along dimension 1."""
    if not policy.is_builtin_tensor(parameter) or parameter.device != x.device:
        return False
    if parameter.numel() == 1:
        return parameter.dim() <= x.dim()
    return x.dim() == 3 and parameter.shape in ((x.shape[1], 1), (1, x.shape[1], 1))
