"""The base class of operations, and the route that a call takes in each mode."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..options import FLOATS
from . import eager, modes, torch_private, transforms
from .backends import (
    REFERENCE,
    is_backend_forced,
    select_backend,
    select_eager_backend,
    select_transform_backend,
)
from .modes import is_first_order, needs_grad
from .recompute import compute_gradients


class Differentiable(NamedTuple):
    """Replaces a backend's name in a computation that is itself differentiated or batched."""

    name: str


#: An operation passes this on to kernels and to `Operation.call`, and never inspects it.
type Backend = str | Differentiable


class Operation:
    """One differentiable function of a constant, `options`, and some tensors, its inputs.

    A subclass defines static methods, of which the first three are required:

    - `forward(backend, options, *inputs)` runs kernels. It returns its results, and then any
      intermediate tensors that only `backward` needs.
    - `backward(backend, options, needs, gradient, *saved)` returns the gradients of the first
      inputs. `needs` says which inputs require one. With several results, `gradient` is a tuple,
      in which None stands for zeros.
    - `reference(options, *inputs)` is the same function in differentiable PyTorch.
    - `jvp(backend, options, tangents, *saved)` returns the tangent of the result. With it, kernels
      run under `torch.func` and forward AD too.
    - `fused_backward`, with the parameters of `backward`, replaces it in a first-order backward,
      unless it returns None.
    - `batched_gradient`, with the parameters of `forward`, replaces `reference` where the first
      input is a gradient of `is_grads_batched`.

    Users' calls enter by `apply`. One operation calls another by `call`.
    """

    #: The names of the tensors that `forward` returns.
    outputs: ClassVar[tuple[str, ...]] = ("y",)
    #: How many of `outputs` are results. The others are intermediates.
    result_count: ClassVar[int] = 1
    #: The inputs and outputs that `backward` takes, by name. None is all but the results.
    saved: ClassVar[tuple[str, ...] | None] = None
    #: Whether `forward` overwrites and returns its first input.
    is_in_place: ClassVar[bool] = False
    #: Whether its kernels run on the reference backend too. See `registry.kernel`.
    has_reference_kernels: ClassVar[bool] = False
    #: The inputs that `vmap` passes on without a batch dimension, by index.
    unbatched_inputs: ClassVar[tuple[int, ...]] = ()

    forward: ClassVar[Callable[..., Any]]
    backward: ClassVar[Callable[..., Any]]
    reference: ClassVar[Callable[..., Any]]
    jvp: ClassVar[Any] = None
    fused_backward: ClassVar[Any] = None
    batched_gradient: ClassVar[Any] = None
    #: `specialize(options, *inputs)` returns an operation that saves less in an eager call on
    #: kernels, and its options.
    specialize: ClassVar[Any] = None
    #: `count_results(options)` overrides `result_count`, and gives how many have gradients too.
    count_results: ClassVar[Any] = None
    #: `apply_sharded(options, *inputs)` takes DTensors. distributed/ sets it.
    apply_sharded: ClassVar[Any] = None

    #: Derived: `saved` as indices into `(*inputs, *outputs)`, whether `has_kernel` is always true,
    #: and the autograd nodes.
    saved_indices: ClassVar[tuple[int, ...] | None]
    accepts_all: ClassVar[bool]
    function: ClassVar[Any]
    apply_function: ClassVar[Any]
    transform_node: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        names = [*inspect.signature(cls.forward).parameters, *cls.outputs][2:]
        cls.saved_indices = None if cls.saved is None else tuple(map(names.index, cls.saved))
        cls.accepts_all = cls.has_kernel is Operation.has_kernel
        cls.function = _derive_function(cls)
        cls.apply_function = torch_private.get_direct_apply(cls.function)
        cls.transform_node = type(cls.__name__, (transforms.TransformNode,), {})

    @staticmethod
    def has_kernel(options: Any, *inputs: Any) -> bool:
        """Whether the kernels accept these arguments. Otherwise the reference runs."""
        return True

    @classmethod
    def has_rules(cls, options: Any, *inputs: Any) -> bool:
        """Whether `backward` and any `jvp` are differentiable in turn, for these arguments.

        They then run kernels only through `call`. Otherwise `composite` is differentiated.
        """
        return cls.jvp is not None

    @staticmethod
    def is_inlined(options: Any, *inputs: Any) -> bool:
        """Whether a compiler that fuses the reference with its neighbours beats the kernel."""
        return False

    @staticmethod
    def is_stock_exact(options: Any, *inputs: Any) -> bool:
        """Whether `reference` is one PyTorch operator, which needs no rule or recomputation."""
        return False

    @classmethod
    def composite(cls, backend: Backend, options: Any, *inputs: Any) -> Any:
        """The function in terms of `call` and PyTorch's operators, for use without rules."""
        return cls.reference(options, *inputs)

    @staticmethod
    def vmap(run: Callable[..., Any], options: Any, *inputs: Any) -> Sequence[Tensor]:
        """All outputs for inputs with a leading batch dimension. `run(options, *inputs)` gives
        those of one call."""
        return run(options, *inputs)

    @classmethod
    def select_backend(cls, options: Any, *inputs: Any) -> str:
        """The backend of an untransformed call, or else the reference."""
        backend = select_backend(*inputs)
        if backend == REFERENCE or not cls.has_kernel(options, *inputs):
            return REFERENCE
        if is_dynamo_compiling() and not is_backend_forced() and cls.is_inlined(options, *inputs):
            return REFERENCE
        return backend

    @classmethod
    def apply(cls, options: Any, *inputs: Any) -> Any:
        """Selects the backend and the mode, and returns the results."""
        backend, requires_grad = select_eager_backend(inputs)
        if backend is None or not (cls.accepts_all or cls.has_kernel(options, *inputs)):
            return cls._apply_in_any_mode(options, *inputs)
        operation = cls
        if requires_grad and cls.specialize is not None:
            operation, options = cls.specialize(options, *inputs)
        if eager.is_recording(backend):
            results = eager.record_operation(operation, options, inputs)
        elif requires_grad:
            results = operation.apply_function(backend, options, *inputs)
        else:
            outputs = cls.forward(backend, options, *inputs)
            return outputs if type(outputs) is Tensor else _get_results(cls, options, outputs)
        return results if operation.result_count == cls.result_count else results[0]

    @classmethod
    def _apply_in_any_mode(cls, options: Any, *inputs: Any) -> Any:
        backend, x = cls.select_backend(options, *inputs), inputs[0]
        if backend != REFERENCE:
            return cls.record(backend, options, *inputs)
        if cls.apply_sharded is not None and modes.is_dtensor(x):
            return cls.apply_sharded(options, *inputs)
        if not cls.is_stock_exact(options, *inputs):
            if modes.is_transformed() and x.dtype in FLOATS and modes.can_transform(*inputs):
                return cls.call(Differentiable(select_transform_backend(x)), options, *inputs)
            if cls.has_reference_kernels and modes.is_eager(x):
                return cls.record(REFERENCE, options, *inputs)
        return cls.reference(options, *inputs)

    @classmethod
    def apply_in_place(cls, options: Any, x: Tensor) -> Tensor:
        """`apply`, with the result written to `x`.

        The subclass defines `overwrite(backend, options, x)`, and `inplace=True` for a reference
        that `is_stock_exact`.
        """
        backend = cls.select_backend(options, x)
        if backend == REFERENCE and cls.is_stock_exact(options, x) and not modes.is_dtensor(x):
            return cls.reference(options, x, inplace=True)
        if not modes.can_overwrite(x) or (backend == REFERENCE and not modes.is_eager(x)):
            # `copy_` raises PyTorch's own errors, before it writes.
            return x.copy_(cls.apply(options, x.clone()))
        return cls.overwrite(backend, options, x)  # type: ignore[attr-defined]

    @classmethod
    def supports(cls, backend: Backend) -> bool:
        """Whether `backend` implements the operation's kernels."""
        return cls.has_reference_kernels or backend != REFERENCE

    @classmethod
    def record(cls, backend: Backend, options: Any, *inputs: Any) -> Any:
        """Runs `forward` on a backend that is already selected, under autograd if necessary."""
        if eager.is_recording(backend):
            return eager.record_operation(cls, options, inputs)
        if needs_grad(*inputs):
            distinct = _alias_duplicates(inputs) if is_dynamo_compiling() else inputs
            return cls.function.apply(backend, options, *distinct)
        outputs = cls.forward(backend, options, *inputs)
        if cls.is_in_place:
            torch.autograd.graph.increment_version(inputs[0])
        return _get_results(cls, options, outputs)

    @classmethod
    def call(cls, backend: Backend, options: Any, *inputs: Any) -> Any:
        """Runs the operation inside another's `backward`, `jvp` or `composite`."""
        if isinstance(backend, str):
            return cls.forward(backend, options, *inputs)
        name = backend.name if cls.has_kernel(options, *inputs) else REFERENCE
        if not cls.supports(name) or cls.is_stock_exact(options, *inputs):
            return cls.reference(options, *inputs)
        if modes.is_untransformed(inputs[0]):
            return cls.record(name, options, *inputs)
        if cls.jvp is None or not cls.has_rules(options, *inputs):
            return cls.composite(backend, options, *inputs)
        return cls.call_rule(Differentiable(name), options, *inputs)

    @classmethod
    def call_rule(cls, backend: Backend, options: Any, *inputs: Any) -> Any:
        """`call` inside a `composite`, for arguments that are known to have kernels and rules."""
        if modes.can_transform(*inputs):
            return transforms.apply_rule(cls, backend, options, *inputs)[0]
        if cls.batched_gradient is not None and modes.can_transform(*inputs[1:]):
            return cls.batched_gradient(backend, options, *inputs)
        return cls.reference(options, *inputs)

    @classmethod
    def call_backward(cls, backend: Backend, *arguments: Any) -> Any:
        """`backward`, or in a first-order backward `fused_backward` if that applies."""
        if cls.fused_backward is not None and isinstance(backend, str):
            gradients = cls.fused_backward(backend, *arguments)
            if gradients is not None:
                return gradients
        return cls.backward(backend, *arguments)

    @classmethod
    def call_per_sample(cls, backend: Any, options: Any, dy: Tensor, y: Tensor) -> Tensor:
        """A `batched_gradient` of two inputs that runs the kernel once for each gradient."""
        if torch_private.functorch_active() or torch_private.has_storage(dy):
            return cls.reference(options, dy, y)
        return transforms.apply_rule_per_sample(cls, backend, options, dy, y)

    @classmethod
    def call_as_constant(cls, backend: Any, options: Any, create_inputs: Callable[[], Any]) -> Any:
        """`forward` on new inputs, hidden from autograd and from every transform."""
        with torch_private.disable_functorch(), torch.no_grad():
            return cls.forward(backend.name, options, *create_inputs())

    @classmethod
    def get_saved(cls, inputs: Any, outputs: Any, result_count: int) -> Sequence[Tensor | None]:
        if cls.saved_indices is None:
            return (*inputs, *outputs[result_count:])
        tensors = (*inputs, *outputs)
        return [tensors[index] for index in cls.saved_indices]

    @classmethod
    def run_backward(
        cls, backend: str, options: Any, needs: Sequence[bool], gradient: Any, *saved: Any
    ) -> Sequence[Tensor | None]:
        """Selects the mode of a backward, and returns the gradients of the first inputs."""
        if isinstance(gradient, tuple):
            first_order = True
            for part in gradient:
                first_order = first_order and (part is None or is_first_order(part))
        else:
            first_order = is_first_order(gradient)
        if first_order:
            backward = cls.backward if cls.fused_backward is None else cls.call_backward
            return backward(backend, options, needs, gradient, *saved)
        differentiable, inputs = Differentiable(backend), saved[: len(needs)]
        if cls.saved is not None or cls.has_rules(options, *inputs):
            return cls.backward(differentiable, options, needs, gradient, *saved)
        return compute_gradients(
            lambda *inputs: cls.composite(differentiable, options, *inputs), inputs, needs, gradient
        )


def _count_results(operation: type[Operation], options: Any) -> tuple[int, int]:
    if operation.count_results is None:
        return operation.result_count, operation.result_count
    return operation.count_results(options)


def _get_results(operation: type[Operation], options: Any, outputs: Any) -> Any:
    if isinstance(outputs, Tensor):
        return outputs
    if operation.result_count == 1:
        return outputs[0]
    return tuple(outputs[: _count_results(operation, options)[0]])


def _alias_duplicates(inputs: Sequence[Any]) -> list[Any]:
    """Dynamo rejects a `Function` that is given one tensor twice."""
    distinct: list[Any] = []
    for tensor in inputs:
        is_duplicate = tensor is not None and True in [tensor is other for other in distinct]
        distinct.append(tensor.view_as(tensor) if is_duplicate else tensor)
    return distinct


def _derive_function(operation: type[Operation]) -> type[torch.autograd.Function]:
    """The `autograd.Function` for eager and compiled calls, named after `operation`.

    It has the `forward(ctx, ...)` form, which is several times cheaper to call than the one with
    `setup_context`. It has no `jvp`, which Dynamo would reject.
    """
    has_one_result, saves_inputs = operation.result_count == 1, operation.saved is None
    saves_result = operation.saved == operation.outputs[:1]
    has_plain_backward = has_one_result and operation.fused_backward is None

    def forward(ctx: Any, backend: str, options: Any, *inputs: Any) -> Any:
        outputs = operation.forward(backend, options, *inputs)
        ctx.backend, ctx.options = backend, options
        if operation.is_in_place:
            ctx.mark_dirty(inputs[0])
        if isinstance(outputs, Tensor):
            if saves_inputs:
                ctx.save_for_backward(*inputs)
            elif saves_result:
                ctx.save_for_backward(outputs)
            else:
                ctx.save_for_backward(*operation.get_saved(inputs, (outputs,), 1))
            return outputs
        if has_one_result:
            ctx.save_for_backward(*operation.get_saved(inputs, outputs, 1))
            return outputs[0]
        result_count, differentiable_count = _count_results(operation, options)
        ctx.save_for_backward(*operation.get_saved(inputs, outputs, result_count))
        if operation.count_results is None:
            ctx.set_materialize_grads(False)
        else:
            ctx.mark_non_differentiable(*outputs[differentiable_count:result_count])
        return tuple(outputs[:result_count])

    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        options, needs = ctx.options, ctx.needs_input_grad[2:]
        gradient: Any = upstream[0] if has_one_result else upstream
        if operation.count_results is not None:
            gradient = upstream[: operation.count_results(options)[1]]
        gradients: Sequence[Tensor | None]
        if gradient is None:  # `convert` makes autograd skip the node of a fused gate.
            gradients = ()
        elif has_plain_backward and is_first_order(gradient):
            gradients = operation.backward(
                ctx.backend, options, needs, gradient, *ctx.saved_tensors
            )
        else:
            saved = ctx.saved_tensors
            gradients = operation.run_backward(ctx.backend, options, needs, gradient, *saved)
        return (None, None, *gradients) + (None,) * (len(needs) - len(gradients))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(operation.__name__, (torch.autograd.Function,), methods)
