"""The operations that keep logits lazy: those through which a loss can fuse with the head."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_private
from ..policy import find_functions, is_builtin_tensor, set_autocast


class Expression(NamedTuple):
    """The logits are `scale * linear(x, weight, bias)`, or with a `cap`, `cap * tanh` of that."""

    #: Has the shape of the logits, with features instead of classes.
    x: Tensor
    #: Wider than `x` under autocast.
    weight: Tensor
    bias: Tensor | None
    #: The dimension of the classes, counted from the end.
    dim: int = -1
    scale: float = 1.0
    cap: float | None = None

    def detach(self) -> "Expression":
        x, weight, bias = (None if t is None else t.detach() for t in self[:3])
        return self._replace(x=x, weight=weight, bias=bias)  # type: ignore[arg-type]

    def multiply(self, factor: float) -> "Expression":
        if self.cap is None:
            return self._replace(scale=self.scale * factor)
        return self._replace(cap=self.cap * factor)

    def evaluate(self, dtype: torch.dtype) -> Tensor:
        x, weight = self.x.movedim(self.dim, -1), self.weight.to(self.x.dtype)
        with set_autocast(x, None):
            y = torch_private.builtin_linear(x, weight, self.bias).to(dtype)
        y = y if self.scale == 1 else y * self.scale
        y = y if self.cap is None else self.cap * y.tanh()
        return y if self.dim == -1 else y.movedim(-1, self.dim)


# Each rule gets the expression of `logits`, and the call `func(logits, *args, **kwargs)` before it
# runs. It returns the expression of the result, or None if the call needs the values.


def _defer_copy(
    expression: Expression, logits: Tensor, func: Any, *args: Any, **kwargs: Any
) -> Any:
    result = func(expression.x.new_empty([0] * logits.dim(), dtype=logits.dtype), *args, **kwargs)
    is_float = isinstance(result, Tensor) and result.is_floating_point() and result.itemsize > 1
    return expression if is_float and result.device == logits.device else None


def _defer_detach(expression: Expression, logits: Tensor, func: Any) -> Any:
    """Only for DeepSpeed's Function. Elsewhere the result may go where torch cannot intercept."""
    return expression if torch_private.is_in_custom_function() else None


def _defer_permute(
    expression: Expression, logits: Tensor, func: Any, *args: Any, **kwargs: Any
) -> Any:
    shape = [1] * logits.dim()
    shape[expression.dim] = 2
    dim = func(torch.empty(shape, device="meta"), *args, **kwargs).shape.index(2) - len(shape)
    return expression._replace(x=func(expression.x, *args, **kwargs), dim=dim)


def _defer_reshape(
    expression: Expression, logits: Tensor, func: Any, *args: Any, **kwargs: Any
) -> Any:
    meta = torch.empty_strided(logits.shape, logits.stride(), dtype=logits.dtype, device="meta")
    result, x = func(meta, *args, **kwargs), expression.x
    if expression.dim != -1 or (result.shape[-1:], result.dtype) != (meta.shape[-1:], meta.dtype):
        return None
    return expression._replace(x=x.reshape(*result.shape[:-1], x.shape[-1]))


def _defer_slice(expression: Expression, logits: Tensor, func: Any, index: Any) -> Any:
    parts = index if type(index) is tuple else (index,)
    if expression.dim != -1 or not all(part is ... or type(part) in (int, slice) for part in parts):
        return None
    reaches_classes = len(parts) == logits.dim() or ... in parts
    if reaches_classes and parts[-1] not in (..., slice(None)):
        return None
    return expression._replace(x=x) if (x := expression.x[index]).numel() else None


def _defer_multiply(expression: Expression, logits: Tensor, func: Any, factor: Any) -> Any:
    is_recorded = torch.is_grad_enabled() or not logits.requires_grad
    is_positive = type(factor) in (int, float) and 0 < factor < math.inf
    return expression.multiply(factor) if is_positive and is_recorded else None


def _defer_divide(expression: Expression, logits: Tensor, func: Any, divisor: Any) -> Any:
    is_number = type(divisor) in (int, float)
    return _defer_multiply(expression, logits, func, 1 / divisor) if is_number else None


def _defer_tanh(expression: Expression, logits: Tensor, func: Any) -> Any:
    # Autograd passes the result to any saved-tensor hook, which may read its memory.
    is_visible = logits.requires_grad and not torch_private.can_push_saved_tensor_hooks()
    return None if is_visible or expression.cap is not None else expression._replace(cap=1.0)


def _defer_bias(expression: Expression, logits: Tensor, func: Any, bias: Any) -> Any:
    """The matmul adds the bias, so that a sum in a wider dtype would be rounded."""
    x, class_count = expression.x, len(expression.weight)
    if expression[3:] != (-1, 1, None) or not is_builtin_tensor(bias):
        return None
    is_vector = bias.shape in ((class_count,), (1, class_count)) and bias.dim() <= x.dim()
    if not (is_vector and bias.dtype == logits.dtype == x.dtype and bias.device == x.device):
        return None
    bias = bias.reshape(class_count)
    return expression._replace(
        bias=bias.clone() if expression.bias is None else expression.bias + bias
    )


_RULES: dict[str, Callable[..., Any]] = {
    "contiguous clone to type type_as float double half bfloat16": _defer_copy,
    "detach": _defer_detach,
    "transpose permute movedim swapaxes": _defer_permute,
    "view reshape flatten unflatten squeeze unsqueeze": _defer_reshape,
    "__getitem__": _defer_slice,
    "mul mul_ __mul__ __rmul__ __imul__": _defer_multiply,
    "div div_ __truediv__ __itruediv__": _defer_divide,
    "tanh": _defer_tanh,
    "add __add__": _defer_bias,
}
LAZY_OPERATIONS = {
    func: rule for names, rule in _RULES.items() for func in find_functions(names, torch, Tensor)
}


def apply_operation(
    expression: Expression, func: Any, args: Any, kwargs: dict[str, Any]
) -> Expression | None:
    """The expression of `func(*args, **kwargs)`, given that of `args[0]`, if it can stay lazy."""
    try:
        return LAZY_OPERATIONS[func](expression, args[0], func, *args[1:], **kwargs)
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError):
        return None  # Other arguments than the rule's, or invalid ones: PyTorch handles both.
