"""Which modules of a model apply an activation."""

from typing import Any

import torch
from torch import nn

from .. import recognition
from ..ops.pointwise import catalog
from ..ops.pointwise.catalog import Activation

#: These usually hold their activation as a function.
_TRANSFORMER_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


def get_activation(module: nn.Module) -> Activation | None:
    """The row of the table that a layer computes, whether it is ours or another library's."""
    if "forward" in vars(module):
        return None
    if hasattr(module, "as_activation") and catalog.has_library_forward(module):
        return module.as_activation()  # type: ignore[operator]
    # `RReLU` is a different function in each mode.
    return None if isinstance(module, nn.RReLU) else recognition.find_activation(module)


def get_monitored_activation(module: nn.Module) -> Any:
    """What `derivative` takes for a layer that is known to be an activation, or else None."""
    is_prelu = isinstance(module, nn.PReLU) and catalog.has_library_forward(module)
    return module if is_prelu else get_activation(module)


def may_call_functions(module: nn.Module) -> bool:
    """Whether the module's own `forward` could apply an activation without a layer for it."""
    if not catalog.has_library_forward(module):
        return True
    if isinstance(module, _TRANSFORMER_LAYERS):
        return not isinstance(module.activation, nn.Module)
    is_activation = isinstance(module, (nn.GLU, nn.RReLU)) or catalog.resolve(module) is not None
    return is_activation or not type(module).forward.__module__.startswith("torch.nn.")


def is_recurrent(module: nn.Module) -> bool:
    return isinstance(module, (nn.RNNBase, nn.RNNCellBase))


def is_script(module: nn.Module) -> bool:
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def has_fast_path(module: nn.Module) -> bool:
    """Whether it holds PyTorch's attention, which in evaluation runs other code under a mode."""
    return any(isinstance(part, nn.MultiheadAttention) for part in module.modules())
