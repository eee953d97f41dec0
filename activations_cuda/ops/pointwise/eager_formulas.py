"""The values and gradients of formulas.py, in the fewest passes over memory.

Autograd never sees these, so they use PyTorch's own operator wherever its result is within our
bounds, and overwrite their temporaries. They take float32 or float64, and return a new tensor.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch.modes import is_known_within
from .catalog import Formula
from .formulas import _GELU_CUBIC, _GELU_LINEAR, _GELU_SATURATED, _SATURATED

aten = torch.ops.aten
#: Beyond this, softplus and Mish round to `x` even in float64.
_LINEAR_FROM = 40.0
#: Within this, none of PyTorch's activations overflows or multiplies infinity by zero.
_STOCK_LIMIT = 1e30


def compute_stock_value(x: Tensor, f: Formula) -> Tensor | None:
    """`f(x)` if one operator of PyTorch's gives it, with no temporary. `x` may be a half type."""
    name = "silu" if f.name == "swish" and f.a == 1 else f.name
    if name not in ("sigmoid", "tanh", "hardsigmoid") and not (
        name in ("silu", "hardswish", "mish") and is_known_within(x, _STOCK_LIMIT)
    ):
        return None
    # On strided memory these operators run scalar code, which rounds differently.
    return getattr(aten, name)(x) if x.is_contiguous() else getattr(aten, f"{name}_")(x.clone())


def _mirror_slope(x: Tensor, lower: Tensor) -> Tensor:
    """`lower` below zero, and `1 - lower` above. At zero, both are 1/2."""
    sign = x.sign()
    return torch.rsub(sign, 0.5, alpha=-0.5).addcmul_(sign, lower, value=-1)


def _compute_sigmoid_gradient(dy: Tensor, x: Tensor, f: Formula) -> Tensor:
    """It uses the smaller tail, where `1 - s` does not cancel."""
    return aten.sigmoid_backward(dy, x.abs().neg_().sigmoid_())


def _compute_tanh_gradient(dy: Tensor, x: Tensor, f: Formula) -> Tensor:
    return aten.sigmoid_backward(dy, x.abs().mul_(-2).sigmoid_()).mul_(4)


def _compute_elu(x: Tensor, f: Formula) -> Tensor:
    below = x.clamp(max=0) if f.c == 1 else x.clamp(max=0).mul_(f.c)
    above = x.relu() if f.a == 1 else x.relu().mul_(f.a)
    return above.add_(below.expm1_(), alpha=f.b)


def _compute_gelu(x: Tensor, f: Formula) -> Tensor:
    x = x.clamp(min=-_GELU_SATURATED)
    return torch.addcmul(x.new_zeros(()), (x * -math.sqrt(0.5)).erfc_(), x, value=0.5, out=x)


def _compute_gelu_gradient(dy: Tensor, x: Tensor, f: Formula) -> Tensor:
    z, zero = x.clamp(-_GELU_SATURATED, _GELU_SATURATED).mul_(-math.sqrt(0.5)), x.new_zeros(())
    density = torch.addcmul(zero, z, z, value=-math.log2(math.e)).exp2_()
    twice_slope = z.erfc().addcmul_(z, density, value=-2 / math.sqrt(math.pi))
    return torch.addcmul(zero, twice_slope, dy, value=0.5, out=z)


def _evaluate_cubic(x: Tensor, cubic: float) -> Tensor:
    return torch.addcmul(x.new_full((), _GELU_LINEAR), x, x, value=cubic).mul_(x)


def _compute_gelu_tanh(x: Tensor, f: Formula) -> Tensor:
    x = x.clamp(min=-_GELU_SATURATED)
    return _evaluate_cubic(x, _GELU_CUBIC).sigmoid_().mul_(x)


def _compute_gelu_tanh_gradient(dy: Tensor, x: Tensor, f: Formula) -> Tensor:
    below = x.abs().clamp_(max=_GELU_SATURATED).neg_()
    tail = _evaluate_cubic(below, _GELU_CUBIC).sigmoid_()
    term = aten.sigmoid_backward(_evaluate_cubic(below, 3 * _GELU_CUBIC), tail)
    return _mirror_slope(x, tail.add_(term)).mul_(dy)


def _compute_swish(x: Tensor, f: Formula) -> Tensor:
    if f.a == 1:
        return F.silu(x.clamp(min=-_SATURATED), inplace=True)
    if f.a == 0:
        return x / 2
    limit = -_SATURATED / f.a
    x = x.clamp(min=limit) if f.a > 0 else x.clamp(max=limit)
    return (x * f.a).sigmoid_().mul_(x)


def _compute_swish_gradient(dy: Tensor, x: Tensor, f: Formula) -> Tensor:
    """PyTorch's slope is accurate only below zero."""
    if f.a == 0:
        return dy / 2
    below = x.abs().mul_(-abs(f.a)).clamp_(min=-_SATURATED)
    lower = aten.silu_backward(x.new_ones(()).expand_as(x), below)
    return _mirror_slope(x if f.a > 0 else -x, lower).mul_(dy)


def _compute_mish_gradient(dy: Tensor, x: Tensor, f: Formula) -> Tensor:
    """With `e = exp(x)` and `n = e (e + 2)`, `tanh(softplus(x))` is `n / (n + 2)`."""
    x = x.clamp(-_SATURATED, _LINEAR_FROM)
    e = x.exp()
    n = (e + 2).mul_(e)
    denominator = n + 2
    term = e.addcmul_(e, e).div_(denominator)
    return n.addcmul_(x, term, value=4).div_(denominator).mul_(dy)


def _compute_softsign(x: Tensor, f: Formula) -> Tensor:
    x = x.clamp(-_STOCK_LIMIT, _STOCK_LIMIT)
    return x.div_(x.abs().add_(1))


def _compute_tanhshrink(x: Tensor, f: Formula) -> Tensor:
    """Below 1 the difference cancels, so it is `x u / (1 + u)`, with Lambert's continued fraction
    `u = x**2 / (3 + x**2 / (5 + ...))`."""
    near = aten.hardtanh_backward(x, x, -1, 1)  # Zero outside (-1, 1).
    square = near * near
    last = 19 if x.dtype == torch.float64 else 11
    fraction = x.new_full((), last)
    for odd in range(last - 2, 1, -2):
        fraction = torch.addcdiv(x.new_full((), odd), square, fraction)
    is_far = x.abs().clamp_(max=1).floor_()
    return (x - x.tanh()).mul_(is_far).addcdiv_(near.mul_(square), fraction.add_(square))


VALUES: dict[str, Callable[[Tensor, Formula], Tensor]] = {
    "step": lambda x, f: x.clamp(0, 1).ceil_(),
    "elu": _compute_elu,
    "gelu": _compute_gelu,
    "gelu_tanh": _compute_gelu_tanh,
    "swish": _compute_swish,
    "squared_relu": lambda x, f: x.relu().square_(),
    "hardswish": lambda x, f: torch.where(x > _STOCK_LIMIT, x, F.hardswish(x.clamp(min=-3))),
    "softplus": lambda x, f: F.softplus(x, f.a, min(f.b, _LINEAR_FROM)),
    "mish": lambda x, f: F.mish(x.clamp(min=-_SATURATED), inplace=True),
    "softsign": _compute_softsign,
    "tanhshrink": _compute_tanhshrink,
}

#: `dy * f'(x)`, for a finite `dy`.
GRADIENTS: dict[str, Callable[[Tensor, Tensor, Formula], Tensor]] = {
    "step": lambda dy, x, f: torch.zeros_like(x),
    "sigmoid": _compute_sigmoid_gradient,
    "tanh": _compute_tanh_gradient,
    "elu": lambda dy, x, f: aten.elu_backward(dy, f.b / f.a, f.a, f.c, False, x),
    "gelu": _compute_gelu_gradient,
    "gelu_tanh": _compute_gelu_tanh_gradient,
    "swish": _compute_swish_gradient,
    "squared_relu": lambda dy, x, f: x.relu().mul_(dy).mul_(2),
    "hardsigmoid": lambda dy, x, f: aten.hardtanh_backward(dy, x, -3, 3).mul_(1 / 6),
    "hardswish": lambda dy, x, f: aten.hardswish_backward(dy, x),
    "softplus": lambda dy, x, f: aten.softplus_backward(dy, x, f.a, min(f.b, _LINEAR_FROM)),
    "mish": _compute_mish_gradient,
    "softsign": lambda dy, x, f: x.abs().add_(1).reciprocal_().square_().mul_(dy),
    "tanhshrink": lambda dy, x, f: x.tanh().square_().mul_(dy),
}
