"""The ways to use a function. Each makes a step: one call, returning every tensor it computed."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad, grad

from .case import Case
from .inputs import Inputs, output_shape, upstream
from .operations import Function

Step = Callable[[], Sequence[Tensor]]

MODES = ("train", "inference", "consumed", "in_place", "double_backward", "vmap", "forward_ad")
#: The modes that run on the reference, and not on the kernels.
REFERENCE_MODES = ("double_backward", "vmap", "forward_ad")


def make_step(
    case: Case, function: Function, inputs: Inputs, index: Callable[[Tensor], Tensor] = lambda x: x
) -> Step:
    """`place` is applied to each activation, and to the upstream gradient."""
    rest = (*inputs.parameters, *inputs.constants)
    data = tuple(map(index, inputs.activations))
    leaves = tuple(x.detach().requires_grad_() for x in data)
    differentiable_inputs = (*leaves, *inputs.parameters)
    # The upstream gradient, or in forward mode the tangent.
    shape = data[0].shape if case.mode == "forward_ad" else output_shape(case)
    upstream_gradients = index(upstream(case, shape))

    def backward(y: Tensor, create_graph: bool = False) -> tuple[Tensor, ...]:
        if not y.requires_grad:  # Stock's step function.
            return tuple(map(torch.zeros_like, differentiable_inputs))
        return grad(y, differentiable_inputs, upstream_gradients, create_graph=create_graph)

    def train() -> Sequence[Tensor]:
        y = function(*leaves, *rest)
        return y, *backward(y)

    @torch.no_grad()
    def inference() -> Sequence[Tensor]:
        return (function(*data, *rest),)

    @torch.no_grad()
    def consumed() -> Sequence[Tensor]:
        """Forward, and then a read of the result, which shows whether it was left in the cache."""
        y = function(*data, *rest)
        return y, y.amax()

    def in_place() -> Sequence[Tensor]:
        """Forward and backward. The copy stands for the layer before, and every rival pays it."""
        y = function(leaves[0].clone())
        return y, *backward(y)

    def double_backward() -> Sequence[Tensor]:
        """A gradient penalty."""
        y = function(*leaves, *rest)
        first = backward(y, create_graph=True)[0]
        if not first.requires_grad:
            return y, first, torch.zeros_like(first)
        return y, first, *grad(first, leaves[0], first.detach(), materialize_grads=True)

    @torch.no_grad()
    def vmap() -> Sequence[Tensor]:
        mapped = torch.vmap(lambda *batch: function(*batch, *rest), randomness="different")
        return (mapped(*(x[None] for x in data)),)

    @torch.no_grad()
    def forward_mode() -> Sequence[Tensor]:
        with forward_ad.dual_level():
            duals = (forward_ad.make_dual(x, upstream_gradients) for x in data)
            y, slope = forward_ad.unpack_dual(function(*duals, *rest))
        return y, torch.zeros_like(y) if slope is None else slope

    steps = (train, inference, consumed, in_place, double_backward, vmap, forward_mode)
    return steps[MODES.index(case.mode)]
