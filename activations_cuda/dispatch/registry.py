"""The registry of operators. A kernel's declaration gives its schema, its fake and its launcher."""

import functools
import importlib
import math
import typing
from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..options import is_symbolic
from .modes import is_mutable, needs_pure_operators
from .torch_private import bound_call, dispatch_modes

REFERENCE = "reference"
#: Every declared kernel, as an attribute.
kernels = SimpleNamespace()

_POSITIONAL, _NONE = Parameter.POSITIONAL_OR_KEYWORD, Parameter.empty
_TRACED_PARAMETERS = (
    Parameter("backend", _POSITIONAL, annotation=str),
    Parameter("floats", _POSITIONAL, annotation=Tensor | None),
)
LIBRARY = torch.library.Library("activations_cuda", "FRAGMENT")


def _flatten_signature(
    declaration: Callable[..., Any],
) -> tuple[Signature, Callable[..., list[Any]]]:
    """The signature with each tuple of options spread out, and a function that regroups them.

    The fields that end the signature keep their defaults, back to an infinite one, which a schema
    cannot spell.
    """
    flat: list[Parameter] = []
    groups: list[tuple[Any, int, int]] = []
    hints = typing.get_type_hints(declaration)
    returns = hints.pop("return")
    for name, kind in hints.items():
        is_group = hasattr(kind, "_fields")
        fields = typing.get_type_hints(kind) if is_group else {name: kind}
        defaults = kind._field_defaults if is_group else {}
        groups.append((kind if is_group else None, len(flat), len(flat) + len(fields)))
        flat += [
            Parameter(field, _POSITIONAL, annotation=hint, default=defaults.get(field, _NONE))
            for field, hint in fields.items()
        ]
    required = max(i for i, p in enumerate(flat) if p.default in (_NONE, math.inf)) + 1
    flat[:required] = [p.replace(default=_NONE) for p in flat[:required]]

    def regroup(values: Sequence[Any]) -> list[Any]:
        return [kind(*values[i:j]) if kind else values[i] for kind, i, j in groups]

    returns = None if returns is type(None) else returns
    return Signature(flat, return_annotation=returns), regroup


def _define_operator(name: str, signature: Signature, fake: Any, overwrites: Sequence[str]) -> Any:
    def prototype() -> None: ...

    prototype.__signature__ = signature  # type: ignore[attr-defined]
    schema = torch.library.infer_schema(prototype, mutates_args=overwrites)
    LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    # Without this, every call would pass through a boxed check for a missing derivative.
    LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"activations_cuda::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.activations_cuda, name).default


def _specialize_float(argument: Any) -> Any:
    """Keeps 0 and 1 as constants, as Dynamo does for sizes, so that defaults compile to less."""
    if isinstance(argument, float):
        return 0.0 if argument == 0 else 1.0 if argument == 1 else argument
    return argument


def _split_floats(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """A tensor of the floats if any is symbolic, or else None; and then the arguments.

    `torch.compile` compiles again for each new value of a float that an operator is given.
    """
    arguments = [_specialize_float(argument) for argument in arguments]
    floats = [argument for argument in arguments if isinstance(argument, float)]
    if not is_symbolic(*floats):
        return None, *arguments
    one = torch.ones((), dtype=torch.float64, device="cpu")
    # Each float is replaced by -1, not by its default, which the dispatcher would omit.
    placeholders = [-1.0 if isinstance(argument, float) else argument for argument in arguments]
    return torch.stack([one * number for number in floats]), *placeholders


def _join_floats(floats: Tensor | None, arguments: Sequence[Any]) -> Sequence[Any]:
    """The arguments that `_split_floats` was given."""
    if floats is None:
        return arguments
    values = iter(floats.tolist())
    return [next(values) if type(a) is float and a == -1 else a for a in arguments]


def kernel(
    *, overwrites: Sequence[str] = (), reference: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declares a kernel, and replaces the declaration by the function `(backend, *arguments)`.

    The declaration has the kernel's signature, and its body allocates the results. A `NamedTuple`
    parameter is passed as its fields. The kernel `name` of `ops/family/` is implemented:

    - in csrc/bindings, as the operator `activations_cuda::name`, which allocates its own results;
    - in `ops/family/triton.py`, as `name(results, *parameters)`, which fills allocated results;
    - optionally by `reference(*parameters)`, for the reference backend.

    Tracers see the first two as the operator `activations_cuda::traced_name`.

    Kernels know nothing of autograd, and do not advance the version of what they `overwrite`.
    Tensors may have any strides, and unless a kernel says otherwise they share one shape, dtype and
    device. Half types are computed in float32 and rounded once. A slope of zero gives a gradient of
    zero, whatever the upstream gradient holds.
    """
    return functools.partial(_register_kernel, overwrites=overwrites, reference=reference)


def _must_hide_reference(arguments: Sequence[Any]) -> bool:
    """Whether a dispatch mode would see a reference kernel overwrite its temporaries.

    Selective checkpointing caches such tensors. As one operator, the kernel also has the same
    bits with and without the mode.
    """
    if is_dynamo_compiling() or not dispatch_modes():
        return False
    return all(is_mutable(x) for x in arguments if isinstance(x, Tensor))


def _register_kernel[Result](
    declaration: Callable[..., Result], overwrites: Sequence[str], reference: Any
) -> Callable[..., Result]:
    name, family = declaration.__name__, declaration.__module__.rpartition(".")[0]
    signature, regroup = _flatten_signature(declaration)

    def allocate(*arguments: Any) -> Result:
        return declaration(*regroup(arguments))

    operator = _define_operator(name, signature, allocate, overwrites)
    native = bound_call(operator)

    @functools.cache
    def load_triton_launcher() -> Callable[..., None]:
        return getattr(importlib.import_module(f"{family}.triton"), name)

    @functools.wraps(declaration, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    def call(backend: str, *arguments: Any) -> Result:
        if backend == REFERENCE:
            if _must_hide_reference(arguments):
                return traced(backend, None, *arguments)
            return reference(*regroup(arguments))
        if is_dynamo_compiling():
            return traced(backend, *_split_floats(arguments))
        if backend == "native":
            try:
                return native(*arguments)
            except (MemoryError, RuntimeError) as error:  # Releases of torch differ.
                if str(error) != "std::bad_alloc":
                    raise
            # The stable ABI drops an error's type. Allocating again raises torch's own error.
            allocate(*arguments)
            raise torch.OutOfMemoryError(f"{name} ran out of memory")
        if dispatch_modes():  # A mode would not see a Triton launch.
            return traced(backend, None, *arguments)
        return launch(*arguments)

    def launch(*arguments: Any) -> Result:
        parameters = regroup(arguments)
        results = declaration(*parameters)
        load_triton_launcher()(results, *parameters)
        return results

    def run(backend: str, floats: Tensor | None, *arguments: Any) -> Result:
        joined = _join_floats(floats, arguments)
        if backend == REFERENCE:
            results = reference(*regroup(joined))
            return None if overwrites else results  # type: ignore[return-value]
        return call(backend, *joined) if backend == "native" else launch(*joined)

    traced = _define_operator(
        f"traced_{name}",
        signature.replace(parameters=[*_TRACED_PARAMETERS, *signature.parameters.values()]),
        lambda backend, floats, *arguments: allocate(*arguments),
        overwrites,
    )
    LIBRARY.impl(f"traced_{name}", run, "CompositeExplicitAutograd")
    setattr(kernels, name, call)
    return call


def register_opaque(function: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a loop over kernels, so that it is one pure operator for whatever needs that.

    `fake` takes the parameters of `function`, and only allocates its results.
    """
    # `torch.library.custom_op` would wrap each call of a compiled graph in twice the Python.
    name, (signature, regroup) = function.__name__, _flatten_signature(function)
    # The dispatcher would omit trailing arguments that equal their defaults.
    required = [p.replace(default=_NONE) for p in signature.parameters.values()]
    signature = signature.replace(parameters=[_TRACED_PARAMETERS[1], *required])
    operator = _define_operator(name, signature, lambda _, *flat: fake(*regroup(flat)), ())
    LIBRARY.impl(
        name,
        lambda floats, *flat: function(*regroup(_join_floats(floats, flat))),
        "CompositeExplicitAutograd",
    )

    def call(*arguments: Any) -> Any:
        if not needs_pure_operators():
            return function(*arguments)
        groups = [value if isinstance(value, tuple) else [value] for value in arguments]
        return operator(*_split_floats([value for group in groups for value in group]))

    return call
