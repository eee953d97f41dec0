"""Verifies that a user's function is elementwise and deterministic, once for each trace.

There are two tests. If every operator on the input is pointwise, the function is elementwise, and
may run in blocks. Otherwise its results on random inputs decide whether it is rejected. One that
passes only that test runs on the whole tensor, where its gradient is right whatever it computes.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...dispatch.generic import run_isolated
from ...dispatch.torch_private import TorchDispatchMode
from ..pointwise.catalog import TABLE
from .function import CustomFunction, get_label, mark_evaluation
from .tracing import Trace, is_repeatable

#: Elementwise operators that lack `torch.Tag.pointwise` in some release, and our pointwise kernels.
_UNTAGGED_POINTWISE = frozenset(
    {
        *TABLE,
        *("activate", "prelu_kernel", "log_sigmoid", "rrelu_with_noise", "masked_fill", "where"),
        *("alias", "clone", "copy", "detach", "to_copy", "fill", "zero", "rsub", "floor_divide"),
        *("empty_like", "full_like", "ones_like", "zeros_like"),
    }
)
_VIEWS = frozenset({"view", "expand", "unsafe_view"})
#: The size of a probe in each dimension along which no parameter varies.
_PROBE_SIZE = 3
#: The magnitudes of random inputs. Large ones expose a statistic that is clamped from below.
_PROBE_SCALES = (1.0, 1.0, 1.0, 1.0, 3.0, 3.0, 3.0, 3.0, 30.0, 30.0, 1e4, 1e4)
_MAX_CACHE_SIZE = 1024


class Properties(NamedTuple):
    #: Whether any block of the input gives the same block of the result and of the gradient.
    is_blockwise: bool
    #: Whether it writes to its input.
    is_in_place: bool
    #: Whether its value changes with grad mode, which is off in the forward of a `Function`.
    depends_on_grad_mode: bool


_cache: dict[Any, Properties] = {}


def _list_tensors(values: Any) -> list[Tensor]:
    if isinstance(values, (tuple, list)):
        return [tensor for value in values for tensor in _list_tensors(value)]
    return [values] if isinstance(values, Tensor) else []


def _get_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _OperatorChecker(TorchDispatchMode):
    """Rejects random operators, and finds whether those that depend on the input are pointwise."""

    def __init__(self, label: str, dependent: list[Tensor]) -> None:
        super().__init__()
        self.label, self.is_pointwise = label, True
        #: By address, which a view shares. Holding the tensors keeps the addresses distinct.
        self.dependent = {_get_address(tensor): tensor for tensor in dependent}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.strip("_")
        is_rrelu_in_eval = name == "rrelu_with_noise" and not any(arg is True for arg in args)
        if torch.Tag.nondeterministic_seeded in func.tags and not is_rrelu_in_eval:
            raise ValueError(
                f"activation must not draw random numbers, but {self.label} calls {name}: "
                "apply dropout or noise outside the activation"
            )
        result = func(*args, **kwargs)
        operands = _list_tensors([*args, *kwargs.values()])
        if any(tensor.numel() and _get_address(tensor) in self.dependent for tensor in operands):
            self.dependent.update({_get_address(t): t for t in _list_tensors(result)})
            self.is_pointwise &= (
                torch.Tag.pointwise in func.tags
                or name.removesuffix("_backward").removesuffix("_forward") in _UNTAGGED_POINTWISE
                or (name in _VIEWS and result.shape == args[0].shape)
            )
        return result


def _verify_function(custom: CustomFunction, trace: Trace, input_shape: Any) -> Properties:
    label, (sample, *tensors) = get_label(custom.function), trace.inputs
    generator = torch.Generator().manual_seed(0)
    shape = [_PROBE_SIZE if size == 1 else size for size in trace.shape]

    def draw_input(scale: float) -> Tensor:
        return (scale * torch.randn(shape, generator=generator, device="cpu")).to(sample)

    def evaluate(x: Tensor) -> Tensor:
        with torch.no_grad():
            return custom.evaluate(x, [tensor.clone() for tensor in tensors])

    try:
        evaluate(draw_input(1))
    except Exception:  # It does not take every batch size.
        shape = list(input_shape)
    x, dy = draw_input(1).requires_grad_(), draw_input(1)
    argument, copies = x.clone(), [tensor.clone() for tensor in tensors]
    node = argument.grad_fn
    with _OperatorChecker(label, [argument, dy]) as checker:
        y = custom.evaluate(argument, copies, copies_input=False)
        if y.shape != x.shape:
            raise ValueError(
                f"activation must be elementwise, but {label} returned shape {list(y.shape)} "
                f"for an input of shape {shape}"
            )
        # A custom backward may be non-pointwise where its forward is pointwise.
        if not trace.captures_gradient:
            torch.autograd.grad(y, x, dy, allow_unused=True)
    for copy, tensor in zip(copies, tensors, strict=True):
        if not torch.allclose(copy, tensor, rtol=0, atol=0, equal_nan=True):
            raise ValueError(f"activation must not modify its state, but {label} writes a buffer")
    if not is_repeatable(custom, trace):
        raise ValueError(
            f"activation must not draw random numbers or modify its state, but {label} "
            "computes a different function in each call"
        )
    is_blockwise = checker.is_pointwise and not trace.reads_shape
    for scale in () if is_blockwise else _PROBE_SCALES:
        first, is_kept = draw_input(min(scale, 3)), draw_input(1) > 0
        expected, actual = evaluate(first), evaluate(torch.where(is_kept, first, draw_input(scale)))
        tolerance = math.sqrt(torch.finfo(expected.dtype).eps) / 10
        if not torch.allclose(actual[is_kept], expected[is_kept], tolerance, 1e-7, equal_nan=True):
            raise ValueError(
                f"activation must be elementwise, but an element of the result of {label} depends "
                "on other elements of its input"
            )
    # A write replaces `grad_fn` even if it changes no value, unless it is hidden from autograd.
    is_in_place = argument.grad_fn is not node or not argument.equal(x)
    depends_on_grad_mode = not torch.allclose(evaluate(x.detach()), y, equal_nan=True)
    return Properties(is_blockwise, is_in_place, depends_on_grad_mode)


def verify_function(custom: CustomFunction, trace: Trace, input_shape: Any) -> Properties:
    """Raises ValueError unless the function of `trace` is elementwise, stateless and not random."""
    key = custom.definition, trace.calls, trace.captures_gradient
    if (properties := _cache.get(key)) is None:
        properties = run_isolated(mark_evaluation()(_verify_function), custom, trace, input_shape)
        if len(_cache) >= _MAX_CACHE_SIZE:
            _cache.clear()
        _cache[key] = properties
    return properties
