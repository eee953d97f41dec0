"""Records the torch calls that a user's function makes, on a sample of about one element.

Each eager call takes a trace, since Python state such as `training` may have changed. Equal traces
share one verification. Backward takes another, to confirm that it recomputes the same function.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...dispatch.generic import hide_saved_tensors
from ...options import compute_dtype
from .function import CustomFunction, get_label, mark_evaluation

_SHAPE_READERS = frozenset({"shape", "size", "numel", "nelement", "stride", "__len__"})
_VALUE_READERS = frozenset(
    {"__bool__", "__float__", "__int__", "__index__", "item", "tolist", "numpy", "equal"}
    | {"is_nonzero", "allclose"}
)


class Trace(NamedTuple):
    #: Each torch function and its arguments. A tensor appears as its index in order of first use.
    calls: tuple[Any, ...]
    #: The tensors that the function reads from a closure, a global or a plain attribute.
    captured: list[Tensor]
    #: Whether the result depends on a captured tensor that requires grad.
    captures_gradient: bool
    #: Whether the function reads the size of its input, or of a tensor computed from it.
    reads_shape: bool
    #: Whether it converts such a tensor to a Python value, so other inputs may take other branches.
    reads_values: bool
    #: The input's shape, with 1 in each dimension along which no parameter varies.
    shape: tuple[int, ...]
    #: The sample and the function's tensors, detached.
    inputs: list[Tensor]


class _CallRecorder(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.calls: list[Any] = [tuple((x.shape, x.dtype, x.device) for x in inputs)]
        #: Holding the tensors keeps their ids distinct.
        self.tensors = list(inputs)
        self.indices = {id(x): index for index, x in enumerate(inputs)}
        self.dependent_ids = {id(inputs[0])}
        self.captured: list[Tensor] = []
        self.reads_shape = self.reads_values = self.has_dependent_argument = False

    def add_tensor(self, tensor: Tensor) -> None:
        self.indices.setdefault(id(tensor), len(self.tensors))
        self.tensors.append(tensor)

    def describe_argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self.indices:
                self.add_tensor(value)
                self.captured.append(value)
                self.calls.append((value.shape, value.dtype))
            self.has_dependent_argument |= id(value) in self.dependent_ids
            return self.indices[id(value)]
        if isinstance(value, (tuple, list)):
            return tuple(map(self.describe_argument, value))
        return get_label(value) if callable(value) else repr(value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        self.has_dependent_argument = False
        self.calls.append((name, self.describe_argument((*args, *kwargs.items()))))
        self.reads_shape |= self.has_dependent_argument and name in _SHAPE_READERS
        self.reads_values |= self.has_dependent_argument and name in _VALUE_READERS
        result = func(*args, **kwargs)
        for output in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(output, Tensor):
                self.add_tensor(output)
                if self.has_dependent_argument:
                    self.dependent_ids.add(id(output))
        return result


def _list_nodes(y: Tensor) -> list[Any]:
    """The nodes of the autograd graph of `y`."""
    nodes: dict[Any, None] = {}
    pending: list[Any] = [y.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes[node] = None
            pending += [parent for parent, _ in node.next_functions]
    return list(nodes)


def _record_trace(custom: CustomFunction, inputs: list[Tensor]) -> Trace:
    with mark_evaluation(), torch.enable_grad(), hide_saved_tensors():
        sample = inputs[0].detach().requires_grad_()
        copies = [x.clone() for x in (sample, *inputs[1:])]
        with _CallRecorder(copies) as recorder:
            y = custom.call(*copies)
    if not isinstance(y, Tensor):
        label = get_label(custom.function)
        raise TypeError(f"activation must return a Tensor, but {label} returned {y!r:.80}")
    nodes = _list_nodes(y)
    # The types tell apart two `autograd.Function`s that differ only in their backward.
    calls = (*recorder.calls, *[type(node).__name__ for node in nodes])
    captures_gradient = any(getattr(node, "variable", sample) is not sample for node in nodes)
    reads = recorder.reads_shape, recorder.reads_values
    return Trace(calls, recorder.captured, captures_gradient, *reads, tuple(y.shape), inputs)


def _iterate_sample_shapes(shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """From one element to all but the batch. `F.prelu` rejects a sample without its channels."""
    dim_count = len(shape)
    for kept in ((), (1,), (dim_count - 1,), range(1, dim_count)):
        yield tuple(size if dim in kept else 1 for dim, size in enumerate(shape))


def trace_function(
    custom: CustomFunction, tensors: Sequence[Tensor], x: Tensor, shape: Sequence[int]
) -> Trace:
    """The trace for an input of `shape`, with the dtype and device of `x`."""
    dtype, constants = compute_dtype(x.dtype), [tensor.detach() for tensor in tensors]

    def record_sample(sample_shape: Sequence[int]) -> Trace:
        sample = torch.full(sample_shape, 0.5, dtype=dtype, device=x.device)
        trace = _record_trace(custom, [sample, *constants])
        result_shape = () if not shape and trace.shape == (1,) else trace.shape
        if len(result_shape) != len(shape) or any(
            size not in sizes
            for size, *sizes in zip(result_shape, sample_shape, shape, strict=True)
        ):
            raise ValueError(
                f"activation must be elementwise, but {get_label(custom.function)} returned shape "
                f"{list(trace.shape)} for an input of shape {list(sample_shape)}"
            )
        return trace._replace(shape=result_shape)

    for sample_shape in _iterate_sample_shapes(shape):
        try:
            return record_sample(sample_shape)
        except Exception:  # Arbitrary code. If the shape is not the cause, it raises again below.
            continue
    return record_sample(shape)


def is_repeatable(custom: CustomFunction, trace: Trace) -> bool:
    """Whether the function still makes the calls of `trace`, on the same captured values."""
    with torch.inference_mode(trace.inputs[0].is_inference()):
        current = _record_trace(custom, trace.inputs)
    return current.calls == trace.calls and all(
        new is old or torch.equal(new, old)
        for new, old in zip(current.captured, trace.captured, strict=True)
    )
