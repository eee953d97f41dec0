"""What a call of a linear layer or of peft's LoRA layer computes, from its attributes alone."""

from types import BuiltinFunctionType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn, strided

from .dispatch.torch_private import has_hooks

#: The names that `Linear.forward` of peft 0.22 reads. Other code may compute something else.
_FORWARD_NAMES = {
    *("_check_forward_args", "pop", "VARIANT_KWARG_KEYS", "disable_adapters", "merged", "unmerge"),
    *("base_layer", "_mixed_batch_forward", "dtype", "lora_A", "keys", "active_adapters", "lora_B"),
    *("lora_dropout", "scaling", "_cast_input_dtype", "weight", "lora_variant", "forward", "to"),
}


class Adapter(NamedTuple):
    """The update `scale * linear(linear(dropout(x), down), up)`."""

    down: Tensor
    up: Tensor
    scale: float
    #: None if it drops nothing in this call.
    dropout: nn.Module | None


def is_hooked(module: nn.Module) -> bool:
    """Whether calling this module does more than run its class's `forward`."""
    return has_hooks(module) or "forward" in module.__dict__


def is_builtin_linear(module: nn.Module) -> bool:
    """Whether a call of `module` is only torch's `F.linear` of parameters that are not sharded."""
    return (
        type(module) is nn.Linear
        and type(module.weight) is nn.Parameter
        and module.weight.layout is strided
        and not is_hooked(module)
        and isinstance(F.linear, BuiltinFunctionType)
    )


def is_lora_layer(module: nn.Module) -> bool:
    is_peft = any(cls.__module__.startswith("peft.tuners.lora.") for cls in type(module).__mro__)
    return is_peft and hasattr(module, "base_layer")


def has_known_forward(module: nn.Module) -> bool:
    """Whether the class of `module` has the `forward` that `find_adapter` describes."""
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and set(code.co_names) == _FORWARD_NAMES


def find_adapter(layer: Any) -> Adapter | str:
    """The one adapter that peft's code would apply in this call, or why there is none."""
    if not has_known_forward(layer):
        return "its class has another forward"
    if layer.disable_adapters or layer.merged:
        return "the adapter is disabled or merged"
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1:
        return "several adapters are active, or none"
    if (name := names[0]) in layer.lora_variant:
        return "the adapter is a variant, such as DoRA"
    down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    if not (is_builtin_linear(down) and is_builtin_linear(up)):
        return "the adapter's layers are hooked, wrapped or sharded"
    scale = layer.scaling[name]
    if down.bias is not None or up.bias is not None or type(scale) not in (int, float) or not scale:
        return "the adapter has a bias, or its scale is not a nonzero number"
    return Adapter(down.weight, up.weight, scale, None if is_identity(dropout) else dropout)


def is_identity(module: nn.Module) -> bool:
    """Whether a call of `module` only returns its input."""
    is_inactive = type(module) is nn.Dropout and not (module.training and module.p)
    return (is_inactive or type(module) is nn.Identity) and not is_hooked(module)
