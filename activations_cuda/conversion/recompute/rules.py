"""For each kind of cheap operation: which kernel runs it, and how to recompute its result.

A rule is called with the recorder, then the function and arguments that user code called.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import handle_torch_function, has_torch_function_unary

from ... import functional as AF
from ...dispatch import backends, kernels
from ...ops.gated.reference import GateOptions
from ...ops.pointwise import catalog
from ...ops.pointwise import functional as pointwise
from ...ops.pointwise.catalog import Activation, get_gelu_name
from ...ops.pointwise.operation import ActivateInPlaceWithCopy
from .. import torch_private
from ..policy import get_autocast_dtype, is_builtin_tensor, needs_private_copy, set_autocast
from ..sigmoid_tanh import apply_sigmoid_or_tanh
from . import dropout
from .batch_norm import IDENTITY, apply_affine, compute_coefficients, match_batch_norm
from .gate import Gate, GateProduct
from .nodes import Operand, ResidualSumNode, get_geometry
from .recorder import MAX_DEPTH, MAX_STREAM_DEPTH, MAX_SUM_DEPTH, Recorder

Keywords = dict[str, Any]

_RELU, _RELU6 = catalog.default("relu"), catalog.default("relu6")
#: ReLU that saves one bit instead of its output, and ReLU6 that saves its output and no bit.
_MASKED_RELU = catalog.bind("leaky_relu", 0.0)
_RELU6_FROM_OUTPUT = _RELU6._replace(entry=_RELU.entry)


def _compute_activation(x: Tensor, backend: str, activation: Activation) -> Tensor:
    if backend == "reference":
        return activation.entry.stock(x, *activation.arguments)
    return kernels.activate(backend, x, *activation.formula)


def _compute_gate(gate: Tensor, up: Tensor, backend: str, activation: Activation) -> Tensor:
    return kernels.gated(backend, gate, up, *activation.formula, *GateOptions())


def _replay_call(
    func: Any, keywords: list[str], autocast: Any, dtype: torch.dtype, x: Tensor, *values: Any
) -> Tensor:
    first = len(values) - len(keywords)
    x = x if autocast else x.to(dtype)  # The call's own widened copy may be the operand.
    with set_autocast(x, autocast):
        return func(x, *values[:first], **dict(zip(keywords, values[first:], strict=True)))


def _run_activation(
    recorder: Recorder, x: Tensor, activation: Activation, inplace: bool, stock: Any
) -> Any:
    """`stock` is the call that user code made. It runs if we have no better kernel."""
    saves, source = activation.entry.saves, recorder.capture_argument(x)
    backend = backends.select_backend(x) if activation.has_kernel else "reference"
    node, (norm, residual) = source and source.node, match_batch_norm(source)
    # A batch norm is recomputed to float32's rounding, so a recomputed ReLU has forward's slope.
    # After a sum or a product in a half type, it might not.
    is_normalized = norm is not None and residual is None
    needs_mask = node and not (node.is_exact or is_normalized) and node.depth < MAX_DEPTH
    can_write = torch_private.get_view_base(x) is None and not x.is_leaf

    if backend == "reference" or (saves == "output" and not needs_mask):
        func, args, kwargs = stock
        y = recorder.run_with_hooks(
            func, args, kwargs, exact=saves == "output" and not is_normalized
        )
    elif is_normalized and activation.formula == _RELU6.formula and (can_write or not inplace):
        y = recorder.run_with_hooks(
            pointwise.apply_activation, (x, _RELU6_FROM_OUTPUT, inplace), {}, exact=False
        )
        recorder.record_result(
            y, "activations", apply_affine, *norm, None, activation.formula, exact=False
        )
        recorder.saved_tensors[0].make_private()
        recorder.statistics.add_saving("activation inputs", x.nbytes)
        return y
    elif saves == "output":
        y = pointwise.apply_activation(x, _MASKED_RELU, inplace)
        recorder.statistics.bytes["activations"] -= x.numel() // 8
    elif saves == "input" and inplace and can_write and node:
        # The input's node replaces a copy of it. This alias has a version counter of its own.
        (alias,) = x.unsafe_chunk(1)
        y = recorder.run_with_hooks(
            ActivateInPlaceWithCopy.record, (backend, activation, x, alias), {}, exact=False
        )
        recorder.saved_tensors[0].replace_with(node)
    else:
        name = activation.entry.name
        y = recorder.run_with_hooks(
            pointwise.activate, (x, name, inplace, *activation.arguments), {}, False
        )
        if saves == "mask" and not (inplace and name in ("leaky_relu", "threshold")):
            recorder.statistics.add_saving("activation inputs", x.nbytes - x.numel() // 8)

    if y.dtype != x.dtype or (operands := recorder.resolve_operands(y, x)) is None:
        return y
    if norm and backend != "reference" and (residual is None or saves == "output"):
        recorder.record_result(
            y, "activations", apply_affine, *norm, residual, activation.formula, exact=False
        )
    else:
        recorder.record_result(
            y, "activations", _compute_activation, *operands, backend, activation
        )
    if (
        saves == "input"
        and not inplace
        and isinstance(y.grad_fn, BackwardCFunction)
        and backend != "reference"
    ):
        recorder.get_metadata(y).gate = Gate(x, y, backend, activation), x
    return y


def create_activation_rule(name: str, inplace: bool = False) -> Callable[..., Any]:
    """The rule of a function of torch's that computes the activation `name`."""
    defaults = catalog.TABLE[name].defaults

    def rule(recorder: Recorder, func: Any, args: Any, kwargs: Keywords) -> Any:
        options = {
            **defaults,
            **dict(zip([*defaults, "inplace"], args[1:], strict=False)),
            **kwargs,
        }
        activation_name = (
            get_gelu_name(options.pop("approximate", "none")) if name == "gelu" else name
        )
        is_in_place, numbers = options.pop("inplace", inplace), options.values()
        if options.keys() != defaults.keys() or not all(
            isinstance(n, int | float) for n in numbers
        ):
            return run_consumer(recorder, func, args, kwargs)
        y = _run_activation(
            recorder,
            args[0],
            catalog.bind(activation_name, *numbers),
            is_in_place,
            (func, args, kwargs),
        )
        if isinstance(y.grad_fn, BackwardCFunction):
            recorder.statistics.events["functions on our kernels"] += 1
        return y

    return rule


def run_our_activation(recorder: Recorder, func: Any, args: Any, kwargs: Keywords) -> Any:
    x, name, inplace, *arguments = args
    activation = catalog.bind(name, *arguments)
    if backends.select_backend(x) == "reference" or not activation.has_kernel:
        return run_consumer(recorder, func, args, kwargs)
    return _run_activation(recorder, x, activation, inplace, (func, args, kwargs))


def run_consumer(
    recorder: Recorder, func: Any, args: Any, kwargs: Keywords, exact: bool = True
) -> Any:
    """Any other operation. Hooks are pushed only if an argument has a node or is saved."""
    for x in (*args, *kwargs.values()):
        metadata = recorder.find_metadata(x)
        # Autocast's copy of a saved tensor gets a node inside the call.
        if metadata and (metadata.node or metadata.widened_from or metadata.references):
            return recorder.run_with_hooks(func, args, kwargs, exact)
    return func(*args, **kwargs)


def run_saving_output(recorder: Recorder, func: Any, args: Any, kwargs: Keywords) -> Any:
    """An operation that saves its result, which can then be an operand."""
    return recorder.run_with_hooks(func, args, kwargs, exact=True)


def run_sigmoid_or_tanh(recorder: Recorder, func: Any, args: Any, kwargs: Keywords) -> Any:
    if kwargs:
        return run_saving_output(recorder, func, args, kwargs)
    return run_saving_output(recorder, apply_sigmoid_or_tanh, (*args, func.__name__), {})


def create_replay_rule(event: str, function: Any = None, exact: bool = True) -> Callable[..., Any]:
    """The rule of a deterministic operation whose backward is smooth in what it saves.

    Its result is recomputed by `function` of the same arguments, or by default by the same call.
    """

    def rule(recorder: Recorder, func: Any, args: Any, kwargs: Keywords) -> Any:
        recorder.capture_argument(args[0])
        y = recorder.run_with_hooks(func, args, kwargs, exact=False)
        if not recorder.is_candidate(y) or (function and kwargs):
            return y
        if operands := recorder.resolve_operands(y, *args, *kwargs.values()):
            call: Any = _replay_call, func, [*kwargs], get_autocast_dtype(y), args[0].dtype
            call = (function,) if function else call
            recorder.record_result(y, event, *call, *operands, exact=exact)
        return y

    return rule


run_product = create_replay_rule("products", torch.mul)
_run_gather = create_replay_rule("gathered rows", Tensor.__getitem__)


def run_product_or_gate(recorder: Recorder, func: Any, args: Any, kwargs: Keywords) -> Any:
    if kwargs or len(args) != 2:
        return run_consumer(recorder, func, args, kwargs)
    all_metadata = [*map(recorder.find_metadata, args)]
    if not (any(all_metadata) or all(getattr(x, "requires_grad", False) for x in args)):
        return func(*args)  # It saves only a constant, as rotary embeddings do.
    for metadata, (activated, up) in zip(all_metadata, (args, args[::-1]), strict=True):
        if metadata is None or metadata.gate is None:
            continue
        gate, x = metadata.gate
        if recorder.is_candidate(up) and gate.matches_operands(x, activated, up):
            y = recorder.run_with_hooks(GateProduct.apply, (activated, up, x), {}, exact=False)
            gate.products.append((weakref.ref(y.grad_fn), weakref.ref(recorder.saved_tensors[0])))
            recorder.gates.add(gate)
            if operands := recorder.resolve_operands(
                y, x, up
            ):  # Half types are now rounded once, not twice.
                recorder.record_result(
                    y, "products", _compute_gate, *operands, *gate.kernel, exact=y.itemsize > 2
                )
            return y
    return run_product(recorder, func, args, kwargs)


def run_sum(recorder: Recorder, func: Any, args: Any, kwargs: Keywords) -> Any:
    """A sum saves nothing, so it is recomputable only if other operations save its terms."""
    terms = [*map(recorder.capture_argument, args)]
    y = func(*args, **kwargs)
    if kwargs or len(args) != 2 or not any(terms) or not recorder.is_candidate(y):
        return y
    if (depth := max(t.node.depth if t and t.node else 0 for t in terms)) >= MAX_STREAM_DEPTH:
        return y
    if (operands := recorder.resolve_operands(y, *args)) is None:
        # Under autocast a float32 residual stream gains half-type terms, which are half its size.
        for stream, other in zip(terms, args[::-1], strict=True):
            if (
                stream
                and stream.is_saved()
                and is_builtin_tensor(other)
                and other.itemsize < y.itemsize
            ):
                term = other.detach().clone()
                recorder.add_node(
                    y, "sums", ResidualSumNode(y, torch.add, (stream, term), True), term.nbytes
                )
        return y
    if depth >= MAX_SUM_DEPTH:
        return y
    if all(terms) and all((x.shape, x.dtype) == (y.shape, y.dtype) for x in args):
        for term, other in (operands, operands[::-1]):
            norm, residual = match_batch_norm(term)
            if norm and residual is None:
                recorder.record_result(y, "sums", apply_affine, *norm, other, IDENTITY, exact=False)
                return y
    recorder.record_result(y, "sums", torch.add, *operands)
    return y


def run_indexing(recorder: Recorder, func: Any, args: Any, kwargs: Keywords) -> Any:
    """Rows selected by an index tensor, as a mixture of experts selects each expert's tokens."""
    x, rows = args
    is_gather = is_builtin_tensor(rows) and rows.dim() > 0 and rows.is_cuda == x.is_cuda
    return (
        _run_gather(recorder, func, args, kwargs)
        if is_gather and recorder.find_metadata(x)
        else func(x, rows)
    )


def run_copy(recorder: Recorder, func: Any, args: Any, kwargs: Keywords) -> Any:
    x, y = args[0], func(*args, **kwargs)
    if y is not x and recorder.is_candidate(y) and y.device == x.device:
        recorder.record_copy(y, x)
    return y


def call_consumer(x: Tensor, function: Callable[[Tensor], Tensor], copy: bool) -> Tensor:
    """`function(x)`, which saves `x` and is smooth in it. A scope treats it as one operation.

    With `copy`, the caller may modify `x` afterwards.
    """
    if has_torch_function_unary(x):
        return handle_torch_function(call_consumer, (x,), x, function, copy)
    return function(x.clone() if copy and needs_private_copy() else x)


def run_consumer_call(recorder: Recorder, func: Any, args: Any, kwargs: Keywords) -> Any:
    """A node replaces the copy, since it gives the same value after `x` is modified."""
    x, function, copy = args
    metadata = recorder.find_metadata(x)
    node = metadata and not x.is_leaf and metadata.get_current_node(x)
    if copy and not node:
        x = run_copy(recorder, Tensor.clone, (x,), {})
    y = run_consumer(recorder, function, (x,), {}, exact=False)
    for saved in recorder.saved_tensors if copy and node else ():
        if saved.node is node:
            saved.make_private()
    return y


def run_batch_norm(recorder: Recorder, func: Any, args: Any, kwargs: Keywords) -> Any:
    """Recomputed from the statistics that it used, so that the running ones are updated once."""
    y = run_consumer(
        recorder, func, args, kwargs, exact=False
    )  # Hooks would cost more than a small norm.
    x = recorder.create_operand(args[0], is_saved=True) if recorder.is_candidate(y) else None
    if x and (coefficients := compute_coefficients(y, args[1:3], kwargs)) is not None:
        rest = coefficients, backends.select_backend(y), None, IDENTITY
        recorder.record_result(y, "norm outputs", apply_affine, x, *rest, exact=False)
    return y


def run_cross_entropy(recorder: Recorder, func: Any, args: Any, kwargs: Keywords) -> Any:
    """Ours saves the logits, where torch's saves their log-softmax and needs a third tensor."""
    if backends.select_backend(*args) == "reference":
        return recorder.run_with_hooks(func, args, kwargs, exact=True)
    logits = args[0].clone()  # Stock does not save them, so the caller may modify them.
    return recorder.run_with_hooks(AF.cross_entropy, (logits, *args[1:]), kwargs, exact=True)


def run_dropout(recorder: Recorder, func: Any, args: Any, kwargs: Keywords) -> Any:
    """torch draws the mask, so that a checkpointed block draws the same one in both its runs."""
    x, p = args[0], kwargs["p"]
    if not (kwargs["training"] and 0 < p < 1):
        return func(*args, **kwargs)
    recorder.capture_argument(x)
    y = recorder.run_with_hooks(func, args, kwargs, exact=True)
    if (
        len(recorder.saved_tensors) != 1
        or (mask := recorder.saved_tensors[0].tensor.detach()).shape != x.shape
    ):
        return y
    backend = backends.select_backend(mask)
    bits, layout = dropout.pack_mask(mask, backend), (backend, p, mask.dtype, get_geometry(mask))
    recorder.record_result(
        mask, "dropout masks, as bits", dropout.unpack_mask, bits, *layout, cost=len(bits)
    )
    mask_node = recorder.get_metadata(mask).node
    if mask_node and (operands := recorder.resolve_operands(y, x)):
        operands.append(Operand(mask, mask_node))
        recorder.record_result(
            y, "dropout outputs", dropout.apply_mask, *operands, p, exact=mask.dtype == y.dtype
        )
    return y
