"""Which modules are MLPs, and the plan by which one runs in tiles."""

import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from ..linear_layers import is_hooked, is_identity, is_lora_layer
from ..ops.pointwise import catalog
from ..tiled_mlp import run_in_tiles
from . import policy, torch_private
from .layers import has_settings
from .mlp_recognition import match_mlp
from .report import StepStatistics

#: The elements of one hidden tensor in a default tile, and the fewest tokens that fill a GPU's
#: matmul. Smaller tiles spend more passes on the sum of the weights' gradients.
_TILE_ELEMENTS, _MIN_TILE_SIZE = 2**25, 1024

#: The MLPs whose latest forward pass ran their own code. A checkpoint's second run must too, even
#: if the hook that was the cause has been removed.
_UNTILED_MODULES: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _find_linear_children(module: nn.Module) -> dict[str, tuple[int, int]]:
    """The input and output width of each child that is a linear layer, adapted or not."""
    children: Any = module.named_children()
    return {
        name: (child.in_features, child.out_features)
        for name, child in children
        if isinstance(child, nn.Linear) or (is_lora_layer(child) and hasattr(child, "in_features"))
    }


def estimate_gate_growth(module: nn.Module) -> float:
    """The ratio of hidden to input width, if the children have a gated MLP's shapes. Else zero."""
    counts = Counter(_find_linear_children(module).values())
    for hidden, width in counts:
        if hidden > width > 0 and (counts[width, hidden] >= 2 or counts[width, 2 * hidden]):
            return hidden / width
    return 0.0


def create_plan(module: nn.Module, tile_size: bool | int) -> dict[str, Any] | str | None:
    """How to run `module` in tiles, or why not to. None if it is not an MLP.

    A plan is a stored format. It has the result of `match_mlp`, the `hidden_width`,
    and the `tile_size`, which is True for the default.
    """
    widths = _find_linear_children(module)
    plan = match_mlp(module, [*widths]) if len(widths) in (2, 3) else None
    if plan is not None:
        return plan | {"tile_size": tile_size, "hidden_width": widths[plan["layers"][-1]][0]}
    is_mlp = estimate_gate_growth(module) or type(module).__name__.endswith("MLP")
    return "its forward is not only linear layers around one activation" if is_mlp else None


def get_tile_size(plan: dict[str, Any]) -> int:
    if plan["tile_size"] is not True:
        return plan["tile_size"]
    return max(_TILE_ELEMENTS // max(plan["hidden_width"], 1) // 256 * 256, _MIN_TILE_SIZE)


def run_plan(
    module: nn.Module, plan: dict[str, Any], statistics: StepStatistics, x: Tensor
) -> Tensor | None:
    """The MLP's result, or None if its own code has to run."""
    is_recomputing = torch_private.is_in_backward()
    if is_recomputing and module in _UNTILED_MODULES and not policy.can_control_saved_tensors():
        return None
    y = _run_tiles(module, plan, x)
    if not is_recomputing and torch.is_grad_enabled():
        (_UNTILED_MODULES.add if isinstance(y, str) else _UNTILED_MODULES.discard)(module)
    statistics.count_forward_event(f"MLPs not tiled: {y}" if isinstance(y, str) else "tiled MLPs")
    return None if isinstance(y, str) else y


def _run_tiles(module: nn.Module, plan: dict[str, Any], x: Tensor) -> Tensor | str:
    if not has_settings(module, plan["settings"]):
        return "an attribute has changed"
    if not all(is_identity(getattr(module, name)) for name in plan["identities"]):
        return "it has dropout, or a hooked child"
    if (name := plan["activation_layer"]) is not None:
        layer = getattr(module, name)
        if is_hooked(layer) or not has_settings(layer, plan["activation_settings"]):
            return "its activation is hooked, or has changed"
    return run_in_tiles(
        x,
        [getattr(module, name) for name in plan["layers"]],
        catalog.bind(plan["name"], *plan["arguments"]),
        get_tile_size(plan),
        plan["is_packed"],
        policy.needs_private_copy(),
    )
