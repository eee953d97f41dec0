"""Pointwise activations."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function_unary

from ...dispatch import call_cached
from ...dispatch.modes import needs_grad, pin_floats
from ...options import check_integer
from .. import checks
from ..arithmetic import align_channels
from ..custom import functional as custom
from ..parametric.functional import activate_learned
from . import catalog
from .catalog import Activation, ActivationLike, get_gelu_name
from .operation import Activate, Derivative


def apply_activation(x: Tensor, activation: Activation, inplace: bool = False) -> Tensor:
    """Apply an activation whose arguments are already checked."""
    return Activate.apply_in_place(activation, x) if inplace else Activate.apply(activation, x)


def activate(input: Tensor, name: str, inplace: bool = False, *arguments: float) -> Tensor:
    """Apply the named row of the table. This is the call that `torch.fx` records.

    Called directly, its `grad_fn` is the Python `Function`, which `convert` references weakly.
    """
    if has_torch_function_unary(input):
        return handle_torch_function(activate, (input,), input, name, inplace, *arguments)
    if not isinstance(input, Tensor):
        checks.check_tensor("input", input)
    if name == "softplus" and checks.autocast_widens(input):
        input = input.float()
    activation = catalog.bind(name, *arguments) if arguments else pin_floats(catalog.DEFAULTS[name])
    y = Activate.apply_in_place(activation, input) if inplace else Activate.apply(activation, input)
    # On a CPU, PyTorch's log-sigmoid is contiguous whatever its input is.
    return y.contiguous() if name == "logsigmoid" and y.is_cpu else y


def _activate_into(out: Tensor, input: Tensor, name: str, *arguments: float) -> Tensor:
    """`activate` with the `out=` that some of PyTorch's functions take."""
    checks.check_tensor("input", input)
    checks.check_device("out", out, input)
    checks.check_dtype("out", out, input.dtype)
    activation = catalog.bind(name, *arguments)
    if needs_grad(input, out):
        raise RuntimeError("out= does not support automatic differentiation, but got requires_grad")
    if out.shape != input.shape:
        out.resize_(input.shape)
    return Activate.apply_in_place(activation, out.copy_(input))


def step(x: Tensor, surrogate: ActivationLike | None = None) -> Tensor:
    """1 above zero, else 0. The gradient is zero, or that of the activation `surrogate`."""
    if has_torch_function_unary(x):
        return handle_torch_function(step, (x,), x, surrogate)
    return call_cached(_apply_step, x, surrogate)


def _apply_step(x: Tensor, surrogate: Any) -> Tensor:
    checks.check_tensor("x", x)
    resolved = catalog.bind_step(surrogate)
    return custom.apply_step(x, surrogate) if resolved is None else Activate.apply(resolved, x)


def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`. Saves its input for backward, where PyTorch saves the output."""
    return call_cached(activate, input, "sigmoid")


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent. Saves its input for backward, where PyTorch saves the output."""
    return call_cached(activate, input, "tanh")


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(x, 0)`."""
    return call_cached(activate, input, "relu", inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` above zero, else `negative_slope * x`."""
    return call_cached(activate, input, "leaky_relu", inplace, negative_slope)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` above zero, else `alpha * (exp(x) - 1)`."""
    return call_cached(activate, input, "elu", inplace, alpha)


def gelu(input: Tensor, approximate: str = "none", *, out: Tensor | None = None) -> Tensor:
    """`x` times the normal distribution function, or its `"tanh"` approximation."""
    name = get_gelu_name(approximate)
    if out is not None:
        return _activate_into(out, input, name)
    return call_cached(activate, input, name)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    return call_cached(activate, input, "silu", inplace)


def swish(x: Tensor, beta: Tensor | float = 1.0) -> Tensor:
    """`x * sigmoid(beta * x)`. A tensor holds one `beta`, or one for each channel (dimension 1)."""
    if isinstance(beta, Tensor):
        return activate_learned(x, "swish", beta)
    return call_cached(activate, x, "swish", False, beta)


def quick_gelu(x: Tensor) -> Tensor:
    """`x * sigmoid(1.702 * x)`."""
    return call_cached(activate, x, "quick_gelu")


def squared_relu(x: Tensor) -> Tensor:
    """`max(x, 0) ** 2`."""
    return call_cached(activate, x, "squared_relu")


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`clamp(x, 0, 6)`."""
    return call_cached(activate, input, "relu6", inplace)


def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """`clamp(x, min_val, max_val)`."""
    return call_cached(activate, input, "hardtanh", inplace, min_val, max_val)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`clamp(x / 6 + 1 / 2, 0, 1)`."""
    return call_cached(activate, input, "hardsigmoid", inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return call_cached(activate, input, "hardswish", inplace)


def softplus(
    input: Tensor, beta: float = 1.0, threshold: float = 20.0, *, out: Tensor | None = None
) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, and `x` where `beta * x` exceeds `threshold`."""
    if out is not None:
        return _activate_into(out, input, "softplus", beta, threshold)
    return call_cached(activate, input, "softplus", False, beta, threshold)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return call_cached(activate, input, "mish", inplace)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """ELU with the constants that make a deep network self-normalising."""
    return call_cached(activate, input, "selu", inplace)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` above zero, else `alpha * (exp(x / alpha) - 1)`."""
    return call_cached(activate, input, "celu", inplace, alpha)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`x` above `threshold`, else `value`."""
    return call_cached(activate, input, "threshold", inplace, threshold, value)


def rrelu(
    input: Tensor,
    lower: float = 1.0 / 8,
    upper: float = 1.0 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor:
    """Leaky ReLU with the slope halfway from `lower` to `upper`, or in training a random one.

    Training runs PyTorch's own operator, so that a seed gives the slopes that it gives there.
    """
    if not lower <= upper:
        raise RuntimeError(f"lower must not be greater than upper, got {lower} and {upper}")
    if training:
        return nn.functional.rrelu(input, lower, upper, True, inplace)
    return leaky_relu(input, (lower + upper) / 2, inplace)


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """0 within `lambd` of zero, else `x`."""
    return call_cached(activate, input, "hardshrink", False, lambd)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """0 within `lambd` of zero, else `x` moved that far towards it."""
    return call_cached(activate, input, "softshrink", False, lambd)


def softsign(input: Tensor) -> Tensor:
    """`x / (1 + abs(x))`."""
    return call_cached(activate, input, "softsign")


def tanhshrink(input: Tensor) -> Tensor:
    """`x - tanh(x)`, accurate near zero too."""
    return call_cached(activate, input, "tanhshrink")


def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))`."""
    return call_cached(activate, input, "logsigmoid")


def derivative(x: Tensor, activation: ActivationLike, order: int = 1) -> Tensor:
    """The derivative of this order at `x` of an activation: a name, a function or a layer.

    It is differentiable in turn.
    """
    if has_torch_function_unary(x):
        return handle_torch_function(derivative, (x,), x, activation, order)
    checks.check_floating("x", x)
    if (order := check_integer("order", order)) < 1:
        raise ValueError(f"order must be at least 1, got {order}")
    if isinstance(activation, nn.PReLU) and catalog.has_library_forward(activation):
        slopes = torch.where(x > 0, 1, align_channels(activation.weight, x.dim()))
        return (slopes if order == 1 else torch.zeros_like(slopes)).to(x.dtype)
    if (resolved := catalog.resolve(activation)) is None:
        return custom.apply_derivative(x, activation, order)
    return Derivative.apply((order, resolved.surrogate or resolved), x)


catalog.FUNCTION_ROWS.update({globals()[name]: name for name in catalog.TABLE if name in globals()})
