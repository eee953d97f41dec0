"""How far an activation's value and gradient fall from the truth, here and in PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .curves import ActivationFunctions

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_BINS, _INPUTS_PER_BIN = 200, 256


class Errors(NamedTuple):
    """The worst relative error around each input. Row 0 is the value, row 1 the derivative."""

    inputs: Tensor
    ours: Tensor
    stock: Tensor


def _value_and_gradient(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        y = function(x)
    dx = torch.autograd.grad(y, x, torch.ones_like(y))[0] if y.requires_grad else x * 0
    return torch.stack([y, dx]).detach().double()


def measure(
    activation: ActivationFunctions,
    dtype: torch.dtype,
    span: tuple[float, float],
    device: torch.device,
) -> Errors:
    """Errors in `dtype` against our float64 results, on the inputs as `dtype` stores them."""
    grid = torch.linspace(*span, _BINS * _INPUTS_PER_BIN, dtype=torch.float64, device="cpu")
    grid = grid.view(_BINS, _INPUTS_PER_BIN)
    x = grid.to(dtype)
    exact = _value_and_gradient(activation.value, x.double())
    # Below the smallest normal number, no result can have all its digits.
    size = exact.abs().clamp(min=torch.finfo(dtype).tiny)

    def compute_max_error(function: Callable[[Tensor], Tensor]) -> Tensor:
        return ((_value_and_gradient(function, x.to(device)).cpu() - exact).abs() / size).amax(-1)

    ours = compute_max_error(activation.value)
    stock = compute_max_error(activation.stock)
    return Errors(grid.mean(-1), ours, stock)
