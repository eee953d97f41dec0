"""Gates, and an activation or gate before a linear layer. Each saves only its inputs."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch import Backend, Operation, kernel
from ...dispatch.recompute import recompute
from ...options import widen
from ..pointwise.catalog import Activation, Formula
from ..pointwise.operation import Activate, ActivateGradient
from .reference import GateOptions, compute_gate, split_gate_and_up

type Options = tuple[Activation, GateOptions]


@kernel()
def gated(gate: Tensor, up: Tensor | None, formula: Formula, options: GateOptions) -> Tensor:
    """`f(gate) * up`. Without `up`, `gate` holds both."""
    return torch.empty_like(split_gate_and_up(gate, up, options.packing, options.dim)[0])


@kernel()
def gated_backward(
    dy: Tensor, gate: Tensor, up: Tensor | None, formula: Formula, options: GateOptions
) -> list[Tensor]:
    """The gradient of each input: two, or one that is packed as its input is."""
    return [torch.empty_like(gate) for _ in range(1 if up is None else 2)]


@kernel(overwrites=["dy"])
def gated_backward_(
    dy: Tensor, gate: Tensor, up: Tensor, up_needs_grad: bool, formula: Formula
) -> tuple[Tensor, Tensor]:
    """`f(gate) * up` again, and the gradient of `up` or an empty tensor. `dy` becomes `dgate`."""
    return torch.empty_like(dy), torch.empty_like(dy) if up_needs_grad else dy.new_empty(0)


class Gated(Operation):
    """`f(gate) * up`. If `up` is None, `gate` holds both."""

    @staticmethod
    def forward(backend: Backend, options: Options, gate: Tensor, up: Tensor | None) -> Tensor:
        return gated(backend, gate, up, *options[0].formula, *options[1])

    @staticmethod
    def backward(
        backend: Backend, options: Options, needs: Any, dy: Tensor, gate: Tensor, up: Tensor | None
    ) -> Sequence[Tensor]:
        return GatedGradient.call(backend, options, dy, gate, up)

    @staticmethod
    def has_kernel(options: Options, *inputs: Any) -> bool:
        return options[0].fusable

    @classmethod
    def has_rules(cls, options: Options, gate: Tensor, up: Tensor | None) -> bool:
        return up is not None and options[1] == GateOptions()

    @classmethod
    def composite(cls, backend: Backend, options: Options, gate: Tensor, up: Any) -> Tensor:
        return compute_gate(partial(Activate.call, backend, options[0]), options[1], gate, up)

    @staticmethod
    def reference(options: Options, gate: Tensor, up: Tensor | None) -> Tensor:
        function = partial(compute_gate, partial(Activate.reference, options[0]), options[1])
        return recompute(function, (gate, up), whole_dim=options[1].dim if up is None else None)


class GatedGradient(Operation):
    """`dy * up * f'(gate)` and `dy * f(gate)`. It is differentiated only if `Gated.has_rules`."""

    outputs, result_count, saved = ("dgate", "dup"), 2, ("dy", "gate", "up")

    @staticmethod
    def forward(backend: Backend, options: Options, dy: Tensor, gate: Tensor, up: Any) -> Any:
        return gated_backward(backend, dy, gate, up, *options[0].formula, *options[1])

    @classmethod
    def backward(
        cls, backend: Backend, options: Options, needs: Any, grads: Any, *saved: Tensor
    ) -> tuple[Tensor | None, ...]:
        (of_dgate, of_dup), (dy, gate, up) = grads, saved
        ddy, dgate, dup = None, None, None
        if of_dup is not None:  # `dup` is itself a gate, with `dy` as its `up`.
            dgate, ddy = cls.call(backend, options, of_dup, gate, dy)
        if of_dgate is not None:
            arguments = (1, options[0]), (True, True), of_dgate, dy * up, gate
            first, second = ActivateGradient.call_backward(backend, *arguments)
            dup = first * dy
            ddy = first * up if ddy is None else torch.addcmul(ddy, first, up)
            dgate = second if dgate is None else dgate + second
        return ddy, dgate, dup

    @classmethod
    def composite(
        cls, backend: Backend, options: Options, dy: Tensor, gate: Tensor, up: Tensor
    ) -> tuple[Tensor, Tensor]:
        dgate = ActivateGradient.call(backend, (1, options[0]), widen(dy) * up, widen(gate))
        dup = dy * Activate.call(backend, options[0], widen(gate))
        return dgate.to(gate.dtype), dup.to(up.dtype)


def compute_gate_gradients(
    dy: Tensor,
    gate: Tensor,
    up: Tensor,
    backend: str,
    activation: Activation,
    options: GateOptions,
    needs: Sequence[bool],
) -> Sequence[Tensor | None]:
    """The backward of `Gated`, for a gate that `convert` fused after its forward had run."""
    return Gated.run_backward(backend, (activation, options), needs, dy, gate, up)


class ActivationLinear(Operation):
    """`linear(f(x) * up, weight, bias)`, where `up` may be None.

    The weight's gradient needs the activation, so the backward kernel recomputes it. Under
    autocast, `x` and `up` may be wider than the weight.
    """

    @staticmethod
    def forward(
        backend: Backend, activation: Activation, x: Tensor, up: Any, weight: Tensor, bias: Any
    ) -> Tensor:
        hidden = _compute_hidden(backend, activation, x, up)
        # Detached, because autograd forbids changing a view that a Function returned.
        return F.linear(hidden.to(weight.dtype), weight, bias).detach()

    @staticmethod
    def backward(
        backend: Backend, activation: Activation, needs: Any, dy: Tensor, *inputs: Any
    ) -> tuple[Tensor | None, ...]:
        (x, up, weight, bias), rows, dup = inputs, _as_matrix(dy), None
        dx = torch.mm(rows, weight).to(x.dtype).view(x.shape)
        if up is None:
            dx = ActivateGradient.call(backend, (1, activation), dx, x)
            hidden = Activate.call(backend, activation, x)
        else:
            hidden, dup = gated_backward_(backend, dx, x, up, needs[1], *activation.formula)
        dweight = rows.T @ _as_matrix(hidden).to(weight.dtype)
        return dx, dup if needs[1] else None, dweight, None if bias is None else rows.sum(0)

    @staticmethod
    def has_kernel(activation: Activation, x: Tensor, up: Any, weight: Tensor, bias: Any) -> bool:
        # Unless both operands of the matmul require grad, the unfused form saves no more.
        is_trained = weight.requires_grad and torch.is_grad_enabled()
        has_input_grad = x.requires_grad or (up is not None and up.requires_grad)
        return activation.fusable and is_trained and has_input_grad

    @classmethod
    def composite(
        cls, backend: Backend, activation: Activation, x: Tensor, up: Any, weight: Tensor, bias: Any
    ) -> Tensor:
        return F.linear(_compute_hidden(backend, activation, x, up).to(weight.dtype), weight, bias)

    @staticmethod
    def reference(activation: Activation, x: Tensor, up: Any, weight: Tensor, bias: Any) -> Tensor:
        if up is None:
            return F.linear(Activate.apply(activation, x), weight, bias)
        options = GateOptions(math.inf, 0.0)  # Dynamo would make a symbol of the default limit.
        return F.linear(Gated.apply((activation, options), x, up), weight, bias)


def _compute_hidden(backend: Backend, activation: Activation, x: Tensor, up: Any) -> Tensor:
    if up is None:
        return Activate.call(backend, activation, x)
    return Gated.call(backend, (activation, GateOptions()), x, up)


def _as_matrix(x: Tensor) -> Tensor:
    return x.unsqueeze(0).flatten(0, -2)
