"""`convert` and `revert`: our kernels, and less memory, in an existing model.

The model's code runs once, unmodified. `planner.py` selects what each module gets, and `entry.py`
dispatches its calls to one of these parts:

- `recompute/` saves a cheap operation for backward instead of its result.
- `layers/` runs a recognised activation or norm layer as one kernel.
- `lazy_logits/` defers the output layer, so that a loss can fuse with it.
- `lora.py` runs peft's LoRA layers in fewer passes over memory.
- `mlp.py` runs a recognised MLP in tiles of tokens.
"""

from torch import nn

from ..tiled_mlp import check_tile_size
from . import causal, entry
from .planner import Planner
from .report import Report, Row

__all__ = ["Report", "Row", "convert", "revert"]


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def convert(model: nn.Module, *, fuse_loss: bool = False, tile_mlp: bool | int = False) -> Report:
    """Make `model` save less for backward, in place, and report what was converted and skipped.

    Activations run on our kernels. Their outputs, gate products and the outputs of norms are
    recomputed in backward. Modules, parameters and hooks remain the same objects. Converting twice
    changes nothing, and a failure leaves the model unmodified. Print the report again after a step
    to see what ran.

    Args:
        model: Any module. It may be on the meta device.
        fuse_loss: Also make the output layer's logits lazy. A cross-entropy then never allocates
            them, and any other use computes them from the weight of the forward pass.
        tile_mlp: Also run each MLP in tiles of tokens, and compute it again in backward. An integer
            sets the tokens in a tile.
    """
    _check_model(model)
    if type(tile_mlp) is not bool:
        check_tile_size("tile_mlp", tile_mlp)
    planner = Planner(model, fuse_loss, tile_mlp)
    for module, module_entry in planner.entries.items():
        entry.install_entry(module, module_entry)
    for module in planner.causal_models:
        causal.install_loss(module)
    return Report(planner.rows, planner.statistics)


def revert(model: nn.Module) -> None:
    """Undo `convert`, in place. A model that was never converted is not modified."""
    _check_model(model)
    for module in model.modules():
        entry.remove_entry(module)
        causal.remove_loss(module)
