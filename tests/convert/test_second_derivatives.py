"""Converted networks with a loss on their derivatives: stock's results, in no more memory."""

import pytest
import torch
from comparison import copy_and_convert, get_last_step
from harness.memory import peak_bytes
from torch import nn
from torch.func import hessian, jacfwd, vmap

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.filterwarnings("ignore:`torch.jit.script`:FutureWarning"),
]


def create_network(*layers):
    hidden = [m for width in (1, 64, 64) for m in (nn.Linear(width, 64), *[f() for f in layers])]
    return nn.Sequential(*hidden, nn.Linear(64, 1))


def compute_second_derivative(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.sum(), x, create_graph=True)[0]


def compute_many_slopes(model, x):
    y = model(x.requires_grad_()).sum()
    return sum(torch.autograd.grad(y * n, x, create_graph=True)[0] for n in range(1, 5))


def compute_gradients(model, x, residual):
    loss = residual(model, x).square().mean()
    return torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)


@pytest.mark.parametrize("residual", [compute_second_derivative, compute_many_slopes])
@pytest.mark.parametrize(
    "layers",
    [[nn.SiLU], [nn.GELU], [nn.Tanh], [nn.Sigmoid], [lambda: nn.LayerNorm(64), nn.ReLU]],
    ids=["silu", "gelu", "tanh", "sigmoid", "norm"],
)
def test_a_step_matches_stock_within_its_peak(kernels, layers, residual):
    stock, x = create_network(*layers).double(), torch.rand(512, 1, dtype=torch.float64)
    ours = copy_and_convert(stock)
    torch.testing.assert_close(
        compute_gradients(ours, x, residual), compute_gradients(stock, x, residual)
    )
    peaks = [peak_bytes(lambda m=m: compute_gradients(m, x, residual)) for m in (ours, stock)]
    assert peaks[0] <= 1.001 * peaks[1]  # A norm's node copies its weight and bias.


@pytest.mark.parametrize("transform", [hessian, lambda f: jacfwd(jacfwd(f))])
@pytest.mark.parametrize(("points", "on_kernels"), [(8192, 3), (512, 0)])
def test_a_large_enough_layer_reaches_the_kernels_under_a_transform(transform, points, on_kernels):
    stock, x = create_network(nn.SiLU).double(), torch.rand(points, 1, dtype=torch.float64)
    ours = copy_and_convert(stock)

    def residual(model, x):
        return vmap(transform(lambda point: model(point)[0]))(x)

    torch.testing.assert_close(
        compute_gradients(ours, x, residual), compute_gradients(stock, x, residual)
    )
    assert get_last_step(ours)["layers on our kernels"] == on_kernels
