"""Pointwise activations: what each saves for backward, and its derivatives of every order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...dispatch import Backend, Operation
from ...dispatch.modes import needs_grad
from ...dispatch.torch_private import view_base
from ...options import compute_dtype, widen
from ..arithmetic import add_terms, apply_slopes
from . import kernels, reference
from .catalog import Activation, Formula
from .higher_formulas import HIGHER, PIECEWISE_LINEAR

#: The order of a derivative, and its activation.
type DerivativeOptions = tuple[int, Activation]
#: The formula, the shape of `x`, and dense strides in the order of the mask's bits.
type MaskOptions = tuple[Formula, torch.Size, tuple[int, ...]]


def _create_mask_options(activation: Activation, x: Tensor) -> MaskOptions:
    dense = x if x.is_contiguous() else torch.empty_like(x, device="meta")
    return activation.formula, x.shape, dense.stride()


class Activate(Operation):
    """`f(x)`. It saves `x`, unless the table names something smaller."""

    has_reference_kernels = True

    @staticmethod
    def forward(backend: Backend, activation: Activation, x: Tensor) -> Tensor:
        return kernels.activate(backend, x, *activation.formula)

    @staticmethod
    def backward(
        backend: Backend, activation: Activation, needs: Any, dy: Tensor, x: Tensor
    ) -> tuple[Tensor]:
        return (ActivateGradient.call(backend, (1, activation.surrogate or activation), dy, x),)

    @classmethod
    def jvp(cls, backend: Backend, activation: Activation, tangents: Any, x: Tensor) -> Tensor:
        return cls.backward(backend, activation, None, tangents[0], x)[0]  # A diagonal Jacobian.

    @staticmethod
    def reference(activation: Activation, x: Tensor, inplace: bool = False) -> Tensor:
        if inplace:
            return activation.entry.stock(x, *activation.arguments, inplace=True)
        return reference.compute_activation(x, activation)

    @staticmethod
    def has_kernel(activation: Activation, x: Tensor) -> bool:
        return activation.has_kernel

    @staticmethod
    def is_stock_exact(activation: Activation, x: Tensor) -> bool:
        return reference.is_stock_exact(x, activation)

    @staticmethod
    def is_inlined(activation: Activation, x: Tensor) -> bool:
        # Fusion beats a separate kernel on a GPU, and on a CPU for functions that only compare.
        return not (x.is_cpu and activation.entry.saves == "input")

    @staticmethod
    def specialize(activation: Activation, x: Tensor) -> tuple[type[Operation], Any]:
        saves = activation.entry.saves
        if saves == "input" or activation.surrogate is not None:
            return Activate, activation
        if saves == "mask":
            return ActivateMasked, _create_mask_options(activation, x)
        return (ActivateSavingOutput if saves == "output" else ActivateFlat), activation

    @staticmethod
    def overwrite(backend: Backend, activation: Activation, x: Tensor) -> Tensor:
        formula, saves = activation.formula, activation.entry.saves
        if saves == "output" or not needs_grad(x):
            return ActivateInPlace.record(backend, activation, x)
        if saves == "mask" and ActivateMasked.supports(backend):
            options = _create_mask_options(activation, x)
            if view_base(x) is None:
                return ActivateMaskedInPlace.record(backend, options, x)[0]
            # A Function that overwrites a view may have only one result.
            return x.copy_(ActivateMasked.record(backend, options, x)[0])
        if formula.name == "elu" and formula.b >= 0 and activation.has_kernel:
            return ActivateInPlace.record(backend, activation, x)
        return ActivateInPlaceWithCopy.record(backend, activation, x, x.clone())


class ActivateSavingOutput(Activate):
    """For ReLU, whose output has its input's slope, and is usually saved by the next layer too."""

    saved = ("y",)


class ActivateWithStockGradient(Activate):
    """Sigmoid or tanh that saves its output, and has PyTorch's gradient.

    `convert` uses it, because saving the input would cost a converted model memory.
    """

    saved = ("y",)

    @staticmethod
    def specialize(activation: Activation, x: Tensor) -> tuple[type[Operation], Any]:
        return ActivateWithStockGradient, activation

    @staticmethod
    def backward(
        backend: Backend, activation: Activation, needs: Any, dy: Tensor, y: Tensor
    ) -> tuple[Tensor]:
        return (getattr(torch.ops.aten, f"{activation.formula.name}_backward")(dy, y),)


class ActivateFlat(Operation):
    """For `step`, whose gradient is zero."""

    saved = ()
    forward = staticmethod(Activate.forward)

    @staticmethod
    def backward(backend: Backend, activation: Activation, needs: Any, dy: Tensor) -> tuple[Tensor]:
        return (torch.zeros_like(dy),)


class ActivateInPlace(Operation):
    """For ReLU and ELU, whose slopes follow from their outputs."""

    is_in_place = has_reference_kernels = True
    saved = ("y",)

    @staticmethod
    def forward(backend: Backend, activation: Activation, x: Tensor) -> Tensor:
        kernels.activate_(backend, x, *activation.formula)
        return x

    @staticmethod
    def backward(
        backend: Backend, activation: Activation, needs: Any, dy: Tensor, y: Tensor
    ) -> tuple[Tensor]:
        if activation.formula.name == "elu":
            formula = activation.formula._replace(name="elu_from_output")
            activation = activation._replace(formula=formula)
        return Activate.backward(backend, activation, needs, dy, y)


class ActivateInPlaceWithCopy(Operation):
    """Saves `original`, a copy of `x` that is in the graph, as second derivatives require."""

    is_in_place = has_reference_kernels = True
    saved = ("original",)
    backward = staticmethod(Activate.backward)

    @staticmethod
    def forward(backend: Backend, activation: Activation, x: Tensor, original: Tensor) -> Tensor:
        return ActivateInPlace.forward(backend, activation, x)


class ActivateMasked(Operation):
    """Saves one bit for each element, which says which of two slopes applies.

    The result `link` is empty. Through it a gradient stays a function of `x`, so that a second
    derivative is zero, as in PyTorch, and not an error.
    """

    outputs, result_count, saved = ("y", "link", "mask"), 2, ("mask", "link")

    @staticmethod
    def forward(backend: Backend, options: MaskOptions, x: Tensor) -> tuple[Tensor, ...]:
        y, mask = kernels.activate_masked(backend, x, *options[0])
        return y, x.new_empty(0), mask

    @staticmethod
    def backward(
        backend: Backend, options: MaskOptions, needs: Any, dy: Any, mask: Tensor, link: Tensor
    ) -> tuple[Tensor]:
        if dy[0] is None:  # Only `link` was differentiated.
            return (link.new_zeros(options[1]),)
        return (MaskGradient.call(backend, options, dy[0], mask, link),)


class ActivateMaskedInPlace(ActivateMasked):
    is_in_place = True

    @staticmethod
    def forward(backend: Backend, options: MaskOptions, x: Tensor) -> tuple[Tensor, ...]:
        return x, x.new_empty(0), kernels.activate_masked_(backend, x, *options[0])


class MaskGradient(Operation):
    """`dy` times the slopes that `mask` records."""

    saved = ("mask", "link")

    @staticmethod
    def forward(
        backend: Backend, options: MaskOptions, dy: Tensor, mask: Tensor, link: Tensor
    ) -> Tensor:
        formula, _, strides = options
        return kernels.mask_backward(backend, dy, mask, strides, *formula)

    @staticmethod
    def backward(
        backend: Backend, options: MaskOptions, needs: Any, grad: Tensor, mask: Tensor, link: Tensor
    ) -> tuple[Tensor | None, ...]:
        return MaskGradient.call(backend, options, grad, mask, link), None, torch.zeros_like(link)

    @classmethod
    def composite(
        cls, backend: Backend, options: MaskOptions, dy: Tensor, mask: Tensor, link: Tensor
    ) -> Tensor:
        def create_inputs() -> tuple[Tensor, ...]:
            return mask.new_ones((), dtype=compute_dtype(dy.dtype)).expand(dy.shape), mask, link

        return apply_slopes(dy, cls.call_as_constant(backend, options, create_inputs) + link.sum())


class ActivateGradient(Operation):
    """`dy` times a derivative at `x`. Its own derivatives are the same operation."""

    has_reference_kernels = True

    @staticmethod
    def forward(backend: Backend, options: DerivativeOptions, dy: Tensor, x: Tensor) -> Tensor:
        order, activation = options
        if order == 1:
            return kernels.activate_backward(backend, dy, x, *activation.formula)
        if ActivateGradient.has_kernel(options):
            return kernels.higher_backward(backend, dy, x, order, *activation.formula)
        return reference.compute_gradient_in_blocks(dy, x, order, activation.formula)

    @classmethod
    def backward(
        cls, backend: Backend, options: Any, needs: Any, grad: Tensor, dy: Tensor, x: Tensor
    ) -> tuple[Tensor | None, ...]:
        order, activation = options
        ddy = cls.call(backend, options, grad, x) if needs[0] else None
        if not needs[1]:
            return (ddy,)
        if activation.formula.name in PIECEWISE_LINEAR:
            return ddy, torch.zeros_like(x)
        return ddy, cls.call(backend, (order + 1, activation), grad * dy, x)

    @classmethod
    def fused_backward(
        cls, backend: Backend, options: Any, needs: Any, grad: Tensor, dy: Tensor, x: Tensor
    ) -> Sequence[Tensor] | None:
        order, activation = options
        if not (needs[1] and cls.has_kernel((order + 1, activation))):
            return None
        return kernels.double_backward(backend, grad, dy, x, order, *activation.formula)

    @classmethod
    def jvp(cls, backend: Backend, options: Any, tangents: Any, dy: Tensor, x: Tensor) -> Tensor:
        order, activation = options
        terms = [] if tangents[0] is None else [cls.call(backend, options, tangents[0], x)]
        if tangents[1] is not None and activation.formula.name not in PIECEWISE_LINEAR:
            terms.append(cls.call(backend, (order + 1, activation), tangents[1] * dy, x))
        return add_terms(terms) if terms else torch.zeros_like(x)

    @staticmethod
    def batched_gradient(backend: Backend, options: Any, dy: Tensor, x: Tensor) -> Tensor:
        return (dy * Derivative.call(backend, options, widen(x))).to(dy.dtype)

    @staticmethod
    def reference(options: DerivativeOptions, dy: Tensor, x: Tensor) -> Tensor:
        order, activation = options
        return apply_slopes(dy, reference.compute_derivative(x, activation.formula, order))

    @staticmethod
    def has_kernel(options: DerivativeOptions, *inputs: Tensor) -> bool:
        order, activation = options
        has_formula = order == 1 or (order <= 3 and activation.formula.name in HIGHER)
        return has_formula and activation.has_kernel


class Derivative(Operation):
    """A derivative at `x`."""

    has_reference_kernels = True
    has_kernel = staticmethod(ActivateGradient.has_kernel)

    @staticmethod
    def forward(backend: Backend, options: DerivativeOptions, x: Tensor) -> Tensor:
        return ActivateGradient.forward(backend, options, x.new_ones(()).expand_as(x), x)

    @staticmethod
    def backward(
        backend: Backend, options: DerivativeOptions, needs: Any, dy: Tensor, x: Tensor
    ) -> tuple[Tensor]:
        return (Derivative.jvp(backend, options, [dy], x),)

    @staticmethod
    def jvp(backend: Backend, options: DerivativeOptions, tangents: Any, x: Tensor) -> Tensor:
        order, activation = options
        return ActivateGradient.call(backend, (order + 1, activation), tangents[0], x)

    @staticmethod
    def reference(options: DerivativeOptions, x: Tensor) -> Tensor:
        order, activation = options
        return reference.compute_derivative(x, activation.formula, order).to(x.dtype)

    @staticmethod
    def is_inlined(options: DerivativeOptions, x: Tensor) -> bool:
        return True
