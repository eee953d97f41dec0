"""Functions and modules that a sample or a recomputation would not reproduce."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import activations_cuda as ac
import activations_cuda.functional as AF

USES = {
    "layer": lambda activation, x: ac.CustomActivation(activation)(x),
    "gate": lambda activation, x: AF.gated(x, torch.ones_like(x), activation=activation),
    "bias": lambda activation, x: AF.bias_activation(x, torch.zeros(4), activation=activation),
    "linear": lambda activation, x: AF.activation_linear(x, torch.eye(4), activation=activation),
}
each_use = pytest.mark.parametrize("use", USES.values(), ids=USES)


class LearnedSwish(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


def test_concurrent_calls_leave_the_parameters_in_place():
    module, x = LearnedSwish(), torch.randn(64, 8)
    parameter, layer = module.beta, ac.CustomActivation(module)
    with ThreadPoolExecutor(2) as executor:
        results = list(executor.map(layer, [x] * 200))
    assert module.beta is parameter
    expected = torch.autograd.grad(module(x).sum(), parameter)
    for y in results:
        assert_close(torch.autograd.grad(y.sum(), parameter), expected)


@each_use
@pytest.mark.parametrize("make_layer", [nn.GELU, ac.SiLU, lambda: ac.CustomActivation(torch.sin)])
def test_hook_on_an_activation_layer_runs_once_on_the_whole_input(make_layer, use):
    layer, x, shapes = make_layer(), torch.randn(3, 4, requires_grad=True), []
    expected = 2 * layer(x)
    layer.register_forward_hook(lambda module, inputs, y: shapes.append(y.shape) or 2 * y)
    actual = use(layer, x)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (actual, expected)))
    assert shapes == [x.shape]


@each_use
def test_pruned_prelu_trains(use):
    layer = prune.custom_from_mask(nn.PReLU(4), "weight", torch.tensor([1, 1, 0, 1]))
    for _ in range(2):
        use(layer, -torch.ones(1, 4)).sum().backward()
    assert layer.weight_orig.grad.tolist() == [-2, -2, 0, -2]


def test_captured_parameter_in_a_data_dependent_branch_gets_its_gradient():
    alpha = torch.tensor(0.3, requires_grad=True)
    layer = ac.CustomActivation(lambda x: torch.where(x < 0, alpha * x, x) if (x < 0).any() else x)
    layer(torch.tensor([-2.0, 1.0], requires_grad=True)).sum().backward()
    assert alpha.grad == -2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "is_training", [lambda x: torch.is_grad_enabled(), lambda x: x.requires_grad]
)
def test_function_that_depends_on_grad_mode(is_training, dtype):
    layer = ac.CustomActivation(lambda x: x.sigmoid() if is_training(x) else (x > 0).to(x.dtype))
    x = torch.tensor([-1.0, 1.0], dtype=dtype, requires_grad=True)
    assert_close(layer(x), x.sigmoid())
    with torch.no_grad():
        assert layer(x.detach()).tolist() == [0, 1]
