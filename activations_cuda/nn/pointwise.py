"""Pointwise layers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import functional as AF
from ..ops.pointwise import catalog
from ..ops.pointwise.catalog import Activation, ActivationLike, get_gelu_name


class Pointwise(nn.Module):
    """A layer that can be passed as `activation=`, and brings its arguments along."""

    #: Its row in the table. The row's arguments are attributes of the layer.
    _row = ""

    def as_activation(self) -> Activation | None:
        names = catalog.TABLE[self._row].defaults
        return catalog.bind(self._row, *[getattr(self, name) for name in names])


class Sigmoid(Pointwise, nn.Sigmoid):
    """`torch.nn.Sigmoid` on our kernels."""

    _row = "sigmoid"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return torch.sigmoid(input)
        return AF.sigmoid(input)


class Tanh(Pointwise, nn.Tanh):
    """`torch.nn.Tanh` on our kernels."""

    _row = "tanh"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return torch.tanh(input)
        return AF.tanh(input)


class ReLU(Pointwise, nn.ReLU):
    """`torch.nn.ReLU` on our kernels."""

    _row = "relu"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.relu(input, self.inplace)
        return AF.relu(input, self.inplace)


class LeakyReLU(Pointwise, nn.LeakyReLU):
    """`torch.nn.LeakyReLU` on our kernels."""

    _row = "leaky_relu"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.leaky_relu(input, self.negative_slope, self.inplace)
        return AF.leaky_relu(input, self.negative_slope, self.inplace)


class PReLU(nn.PReLU):
    """`torch.nn.PReLU` on our kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.prelu(input, self.weight)
        return AF.prelu(input, self.weight)


class ELU(Pointwise, nn.ELU):
    """`torch.nn.ELU` on our kernels."""

    _row = "elu"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.elu(input, self.alpha, self.inplace)
        return AF.elu(input, self.alpha, self.inplace)


class GELU(Pointwise, nn.GELU):
    """`torch.nn.GELU` on our kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.gelu(input, approximate=self.approximate)
        return AF.gelu(input, self.approximate)

    def as_activation(self) -> Activation:
        return catalog.bind(get_gelu_name(self.approximate))


class SiLU(Pointwise, nn.SiLU):
    """`torch.nn.SiLU` on our kernels."""

    _row = "silu"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.silu(input, self.inplace)
        return AF.silu(input, self.inplace)


class Hardtanh(Pointwise, nn.Hardtanh):
    """`torch.nn.Hardtanh` on our kernels."""

    _row = "hardtanh"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.hardtanh(input, self.min_val, self.max_val, self.inplace)
        return AF.hardtanh(input, self.min_val, self.max_val, self.inplace)


class ReLU6(Pointwise, nn.ReLU6):
    """`torch.nn.ReLU6` on our kernels."""

    _row = "hardtanh"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.hardtanh(input, self.min_val, self.max_val, self.inplace)
        return AF.hardtanh(input, self.min_val, self.max_val, self.inplace)


class Hardsigmoid(Pointwise, nn.Hardsigmoid):
    """`torch.nn.Hardsigmoid` on our kernels."""

    _row = "hardsigmoid"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.hardsigmoid(input, self.inplace)
        return AF.hardsigmoid(input, self.inplace)


class Hardswish(Pointwise, nn.Hardswish):
    """`torch.nn.Hardswish` on our kernels."""

    _row = "hardswish"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.hardswish(input, self.inplace)
        return AF.hardswish(input, self.inplace)


class Softplus(Pointwise, nn.Softplus):
    """`torch.nn.Softplus` on our kernels."""

    _row = "softplus"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.softplus(input, self.beta, self.threshold)
        return AF.softplus(input, self.beta, self.threshold)


class Mish(Pointwise, nn.Mish):
    """`torch.nn.Mish` on our kernels."""

    _row = "mish"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.mish(input, self.inplace)
        return AF.mish(input, self.inplace)


class SELU(Pointwise, nn.SELU):
    """`torch.nn.SELU` on our kernels."""

    _row = "selu"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.selu(input, self.inplace)
        return AF.selu(input, self.inplace)


class CELU(Pointwise, nn.CELU):
    """`torch.nn.CELU` on our kernels."""

    _row = "celu"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.celu(input, self.alpha, self.inplace)
        return AF.celu(input, self.alpha, self.inplace)


class Threshold(Pointwise, nn.Threshold):
    """`torch.nn.Threshold` on our kernels."""

    _row = "threshold"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.threshold(input, self.threshold, self.value, self.inplace)
        return AF.threshold(input, self.threshold, self.value, self.inplace)


class RReLU(nn.RReLU):
    """`torch.nn.RReLU` on our kernels, except in training."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.rrelu(input, self.lower, self.upper, self.training, self.inplace)
        return AF.rrelu(input, self.lower, self.upper, self.training, self.inplace)


class Hardshrink(Pointwise, nn.Hardshrink):
    """`torch.nn.Hardshrink` on our kernels."""

    _row = "hardshrink"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.hardshrink(input, self.lambd)
        return AF.hardshrink(input, self.lambd)


class Softshrink(Pointwise, nn.Softshrink):
    """`torch.nn.Softshrink` on our kernels."""

    _row = "softshrink"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.softshrink(input, self.lambd)
        return AF.softshrink(input, self.lambd)


class Softsign(Pointwise, nn.Softsign):
    """`torch.nn.Softsign` on our kernels."""

    _row = "softsign"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.softsign(input)
        return AF.softsign(input)


class Tanhshrink(Pointwise, nn.Tanhshrink):
    """`torch.nn.Tanhshrink` on our kernels."""

    _row = "tanhshrink"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.tanhshrink(input)
        return AF.tanhshrink(input)


class LogSigmoid(Pointwise, nn.LogSigmoid):
    """`torch.nn.LogSigmoid` on our kernels."""

    _row = "logsigmoid"

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.logsigmoid(input)
        return AF.logsigmoid(input)


class Step(Pointwise):
    """1 above zero, else 0. The gradient is zero, or that of the activation `surrogate`."""

    def __init__(self, surrogate: ActivationLike | None = None) -> None:
        super().__init__()
        self.surrogate = surrogate
        self.as_activation()

    def forward(self, input: Tensor) -> Tensor:
        return AF.step(input, self.surrogate)

    def as_activation(self) -> Activation | None:
        return catalog.bind_step(self.surrogate)

    def extra_repr(self) -> str:
        return f"surrogate={self.surrogate!r}" if isinstance(self.surrogate, str) else ""


class Swish(Pointwise):
    """`x * sigmoid(beta * x)`."""

    _row = "swish"

    def __init__(self, beta: float = 1.0) -> None:
        super().__init__()
        self.beta = beta

    def forward(self, input: Tensor) -> Tensor:
        return AF.swish(input, self.beta)

    def extra_repr(self) -> str:
        return f"beta={self.beta}"


class QuickGELU(Pointwise):
    """`x * sigmoid(1.702 * x)`."""

    _row = "quick_gelu"

    def forward(self, input: Tensor) -> Tensor:
        return AF.quick_gelu(input)


class SquaredReLU(Pointwise):
    """`max(x, 0) ** 2`."""

    _row = "squared_relu"

    def forward(self, input: Tensor) -> Tensor:
        return AF.squared_relu(input)
