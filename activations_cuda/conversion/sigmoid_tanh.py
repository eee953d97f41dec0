"""Sigmoid and tanh that save their output, as PyTorch's do.

`functional.sigmoid` and `functional.tanh` save their input, for an accurate gradient in the tails.
That would add a saved tensor to a converted model. So conversion uses only their forward, and only
on a CPU, where PyTorch's is slow.
"""

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from ..dispatch import backends
from ..ops.pointwise.catalog import DEFAULTS
from ..ops.pointwise.operation import ActivateWithStockGradient

NAMES = ("sigmoid", "tanh")


def apply_sigmoid_or_tanh(x: Tensor, name: str) -> Tensor:
    if has_torch_function_unary(x):  # A scope records that the result is saved.
        return handle_torch_function(apply_sigmoid_or_tanh, (x,), x, name)
    use_kernel = x.is_cpu and backends.backend_for(x) != "reference"
    return (
        ActivateWithStockGradient.apply(DEFAULTS[name], x)
        if use_kernel
        else getattr(torch, name)(x)
    )
