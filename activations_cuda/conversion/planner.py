"""Selects what to convert. It modifies nothing, and runs no code on the user's objects."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from torch import jit, nn

from ..linear_layers import has_known_forward, is_lora_layer
from . import causal, layers, mlp, torch_private
from .entry import Entry, get_entry
from .report import Row, StepStatistics

_SCOPE_DETAIL = "recomputes activations, products and norms in backward, in a large enough step"
_HEAD_DETAIL = (
    "lazy logits, for a cross-entropy; not for Trainer's label smoothing or TRL's own head, "
    "nor under fullgraph=True, which forbids their graph break"
)
_LORA_DETAILS = {
    True: "LoRA, with no float32 copy of its input, and the scale and sum in its matmul",
    False: "LoRA: its forward is not the one of peft's `Linear` that we reproduce",
}
#: A convolutional network's first activation is about this many times its average one.
_FIRST_TO_MEAN_ACTIVATION_RATIO = 3
#: The recomputed tensors after a linear layer or a convolution: a norm's and an activation's.
_TENSORS_PER_LAYER = 2
_OPAQUE_MODULES = (
    (nn.MultiheadAttention, "it is one opaque call, so it saves what stock saves"),
    (nn.RNNBase, "it is one opaque call, so it saves what stock saves"),
    (nn.SyncBatchNorm, "it is a custom autograd Function, so its output is saved"),
    (jit.ScriptModule, "TorchScript runs outside Python"),
)


def _has_children(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _can_open_scope(module: nn.Module, is_root: bool) -> bool:
    """A leaf module runs in its parent's scope, since every entry adds overhead to inference."""
    if type(module).forward is nn.Module.forward:
        return False
    return _has_children(module) or (is_root and not type(module).__module__.startswith("torch."))


def _estimate_growth(module: Any) -> float:
    """The ratio of activation size to input size, from the first layer that has a weight."""
    for layer in module.modules():
        if isinstance(layer, nn.Embedding):
            return layer.embedding_dim
        if isinstance(layer, nn.Linear):
            return max(layer.out_features / max(layer.in_features, 1), 1)
        if isinstance(layer, torch_private.ConvNd):
            first = layer.out_channels / max(layer.in_channels, 1) / math.prod(layer.stride)
            return max(first / _FIRST_TO_MEAN_ACTIVATION_RATIO, 1)
    return 1


def _estimate_totals(module: Any) -> dict[str, Any]:
    """`Entry.total_growth` and `Entry.tensor_count`, if the layers run in order of definition."""
    #: Tokens or pixels at the current layer, for each element of the input.
    positions, element_count, layer_count = 0.0, 0.0, 0
    for layer in module.modules():
        if isinstance(layer, nn.Embedding):
            positions = positions or 1
            continue
        if isinstance(layer, nn.Linear):
            input_width, width, stride = layer.in_features, layer.out_features, 1
        elif isinstance(layer, torch_private.ConvNd):
            input_width, width = layer.in_channels, layer.out_channels
            is_shortcut = math.prod(layer.kernel_size) == 1  # A parallel branch has its stride.
            stride = 1 if is_shortcut else math.prod(layer.stride)
        else:
            if isinstance(layer, nn.MaxPool2d) and isinstance(layer.stride, int):
                positions /= layer.stride**2
            continue
        positions = positions or 1 / max(input_width, 1)
        positions *= stride if getattr(layer, "transposed", False) else 1 / stride
        element_count, layer_count = element_count + positions * width, layer_count + 1
    return {
        "total_growth": _TENSORS_PER_LAYER * element_count,
        "tensor_count": max(_TENSORS_PER_LAYER * layer_count, 1),
    }


def _find_output_layers(model: Any) -> Iterator[nn.Module]:
    """The head of each language model in `model`. If there is none, the last linear layer."""
    owners = [m for m in model.modules() if hasattr(type(m), "get_output_embeddings")]
    yield from (head for m in owners if (head := m.get_output_embeddings()) is not None)
    linears = [m for m in model.modules() if isinstance(m, nn.Linear)]
    if linears and not owners:
        sizes = {m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)}
        head = ([m for m in linears if m.out_features in sizes] or linears)[-1]
        wrappers = [m for m in model.modules() if hasattr(m, "base_layer") and head in m.modules()]
        yield (*wrappers, head)[0]


class Planner:
    def __init__(self, model: nn.Module, fuse_loss: bool, tile_mlp: bool | int) -> None:
        self.names = {module: name for name, module in model.named_modules()}
        previous = {module: entry for module in self.names if (entry := get_entry(module))}
        self.statistics = previous[model].statistics if model in previous else StepStatistics()
        self.rows: list[Row] = []
        self.entries: dict[nn.Module, Entry] = {}
        self.causal_models: list[nn.Module] = []
        self.indices = {module: index for index, module in enumerate(self.names)}
        if torch_private.MISSING:
            self.add_row(model, False, f"this release of torch lacks {torch_private.MISSING}")
            return
        for module in self.names:
            self.plan_module(module, is_root=module is model)
        if fuse_loss or any(entry.is_head for entry in previous.values()):
            self.plan_heads(model)
        tilings = (entry.tiling["tile_size"] for entry in previous.values() if entry.tiling)
        if tile_mlp := tile_mlp or next(tilings, False):
            self.plan_tiles(model, tile_mlp)

    def add_row(self, module: nn.Module, converted: bool, detail: str) -> None:
        self.rows.append(Row(self.names[module], type(module).__name__, converted, detail))

    def update_entry(self, module: nn.Module, **fields: Any) -> None:
        span = self.indices[module], max(self.indices[m] for m in module.modules())
        entry = self.entries.get(module) or Entry(self.statistics, span)
        self.entries[module] = dataclasses.replace(entry, **fields)

    def plan_module(self, module: nn.Module, is_root: bool) -> None:
        if reasons := [reason for cls, reason in _OPAQUE_MODULES if isinstance(module, cls)]:
            self.add_row(module, False, reasons[0])
            return
        if getattr(type(module), torch_private.CALL) is not torch_private.call_module:
            self.add_row(module, False, "its class overrides `_call_impl`")
            return
        plan = layers.create_plan(module)
        if isinstance(plan, dict):
            self.update_entry(module, layer=plan)
            self.add_row(module, True, layers.describe_plan(plan))
            return
        if plan is not None:
            self.add_row(module, False, plan)
        if _can_open_scope(module, is_root):
            self.update_entry(module, growth=_estimate_growth(module), **_estimate_totals(module))
            self.update_entry(module, gate_growth=mlp.estimate_gate_growth(module))
        if is_lora_layer(module):
            if is_known := has_known_forward(module):
                self.update_entry(module, is_lora=True)
            self.add_row(module, is_known, _LORA_DETAILS[is_known])
        if is_root and plan is None and (module in self.entries or _has_children(module)):
            self.add_row(module, True, _SCOPE_DETAIL)
        if causal.has_causal_loss(module):
            self.causal_models.append(module)
            self.add_row(module, True, "loss_function on our cross-entropy, with no float32 logits")

    def plan_tiles(self, model: nn.Module, tile_size: bool | int) -> None:
        plans = {m: plan for m in self.entries if (plan := mlp.create_plan(m, tile_size))}
        for module, plan in plans.items():
            if isinstance(plan, dict):
                self.update_entry(module, tiling=plan)
                self.add_row(module, True, f"in tiles of {mlp.get_tile_size(plan)} tokens")
            else:
                self.add_row(module, False, f"tile_mlp: {plan}")
        if not plans:
            self.add_row(model, False, "tile_mlp: no module of it is an MLP")

    def plan_heads(self, model: nn.Module) -> None:
        heads = dict.fromkeys(_find_output_layers(model))
        for head in heads:
            linears = [layer for layer in head.modules() if isinstance(layer, nn.Linear)]
            if hasattr(head, "base_layer"):
                self.add_row(head, False, "fuse_loss: an adapter adds to its logits")
            elif not linears:
                self.add_row(head, False, "fuse_loss: it is not a linear layer")
            elif all(layer.out_features < 2 * layer.in_features for layer in linears):
                self.add_row(head, False, "fuse_loss: its logits are hardly larger than its input")
            else:
                class_count = max(layer.out_features for layer in linears)
                for layer in linears:
                    if layer.out_features == class_count:
                        self.update_entry(layer, is_head=True)
                self.add_row(head, True, _HEAD_DETAIL)
        if not heads:
            self.add_row(model, False, "fuse_loss: it has no output layer of classes")
