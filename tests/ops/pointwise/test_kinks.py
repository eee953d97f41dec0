"""Where a derivative jumps, each order takes PyTorch's value."""

import pytest
import torch
import torch.nn.functional as F
from harness.activations import DEFAULTS
from harness.tensors import each, tensor

import activations_cuda.functional as AF

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("backend")]


def compute_derivatives(function):
    x = tensor([-3, -1, -0.5, 0, 0.5, 1, 3, 6], torch.float64).requires_grad_()
    derivatives = [function(x.clone())]
    for _ in range(3):
        total = derivatives[-1].sum() + 0 * x.pow(4).sum()  # A constant has no graph.
        derivatives += torch.autograd.grad(total, x, create_graph=True)
    return derivatives


# PyTorch has no second derivative of hardsigmoid.
@each("activation", [default for default in DEFAULTS if default.name != "hardsigmoid"])
def test_derivatives_at_kinks(activation):
    actual, expected = map(compute_derivatives, (activation, activation.stock))
    torch.testing.assert_close(actual, expected)


@each("name", ["elu", "selu", "celu"])
def test_in_place_derivatives_at_kinks(name):
    actual = compute_derivatives(lambda x: getattr(AF, name)(x, inplace=True))
    torch.testing.assert_close(actual, compute_derivatives(getattr(F, name)))
