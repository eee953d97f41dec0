"""`convert` recomputes a model's own elementwise layers, and their results stay stock's."""

import pytest
import torch
from comparison import copy_and_convert, count_recomputed_activations, get_node_names
from harness.memory import peak_bytes
from torch import nn
from torch.testing import assert_close

import activations_cuda as ac
from activations_cuda.dispatch import recompute

pytestmark = pytest.mark.usefixtures("kernels")
GLOBAL_SCALE = 2.0


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.beta = function, 1.5

    def forward(self, x):
        return self.function(self, x)


def telu(self, x):
    return x * torch.tanh(torch.exp(x))


RECOMPUTED = {
    "telu": telu,
    "sine": lambda self, x: torch.sin(self.beta * x),
    "jump": lambda self, x: torch.where(x > 0.1, x * x + 1, torch.expm1(x)),
    "mode": lambda self, x: x * x.cos() if self.training else x * x.sin(),
}
UNCHANGED = {
    "random": lambda self, x: x.sin() * torch.rand_like(x),
    "reduction": lambda self, x: x.sin() / x.std(),
    "shape": lambda self, x: x.sin() / len(x),
    "global": lambda self, x: torch.sin(GLOBAL_SCALE * x),
    "in_place": lambda self, x: x.mul_(2).sin(),
    "saves_only_output": lambda self, x: torch.exp(-x),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(recompute, "_CPU_BLOCK", 1024)


def create_network(create_layer, depth=2):
    layers = [part for _ in range(depth) for part in (nn.Linear(32, 32), create_layer())]
    return nn.Sequential(*layers, nn.Linear(32, 1))


def run_step(model, x, before_backward=lambda model: None, order=1):
    torch.manual_seed(1)
    y, parameters = model(x), [*model.parameters()]
    before_backward(model)
    gradients = torch.autograd.grad(y.square().sum(), parameters, create_graph=order == 2)
    if order == 2:
        gradients = torch.autograd.grad(sum(g.square().sum() for g in gradients), parameters)
    return y, gradients


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, "autocast"])
@pytest.mark.parametrize("name", RECOMPUTED)
def test_recomputed_layer_has_the_bits_of_stock(name, dtype):
    stock, x = create_network(lambda: Layer(RECOMPUTED[name])), torch.randn(128, 32)
    if dtype != "autocast":
        stock, x = stock.to(dtype), x.to(dtype)
    ours = copy_and_convert(stock)
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        assert_close(run_step(ours, x), run_step(stock, x), rtol=0, atol=0)
    assert count_recomputed_activations(ours) == 2


@pytest.mark.parametrize("name", UNCHANGED)
def test_unsafe_or_cheap_layer_runs_as_in_stock(name):
    stock, x = create_network(lambda: Layer(UNCHANGED[name])), torch.randn(128, 32)
    ours = copy_and_convert(stock)
    assert "Recompute" not in get_node_names(ours(x))
    assert_close(run_step(ours, x), run_step(stock, x), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["sine", "mode"])
def test_change_before_backward_does_not_change_gradients(name):
    def change_layers(model):
        model.eval()[1].beta = 3.0

    stock, x = create_network(lambda: Layer(RECOMPUTED[name])), torch.randn(128, 32)
    ours = copy_and_convert(stock)
    for _ in range(2):
        assert_close(run_step(ours, x, change_layers), run_step(stock, x, change_layers))


def test_second_derivatives_match_stock():
    stock, x = create_network(lambda: Layer(telu)).double(), torch.randn(128, 32).double()
    assert_close(run_step(copy_and_convert(stock), x, order=2), run_step(stock, x, order=2))


def test_input_that_stock_does_not_save_may_be_modified():
    class Residual(nn.Sequential):
        def forward(self, x):
            z = self[0](x)
            return z.add_(self[1](z))

    stock, x = Residual(nn.Linear(32, 32), Layer(RECOMPUTED["sine"])), torch.randn(128, 32)
    assert_close(run_step(copy_and_convert(stock), x), run_step(stock, x), rtol=0, atol=0)


def test_telu_network_peaks_within_a_tenth_of_silu():
    x = torch.randn(1024, 32)
    models = [copy_and_convert(create_network(f, 4)) for f in (lambda: Layer(telu), nn.SiLU)]
    telu_peak, silu_peak = (peak_bytes(lambda m=m: run_step(m, x)) for m in models)
    assert telu_peak < 1.1 * silu_peak


def test_monitor_reports_the_rows_of_stock():
    stock, x, rows = create_network(lambda: Layer(telu)), torch.randn(128, 32), []
    for model in (stock, copy_and_convert(stock)):
        with ac.monitor(model) as health:
            run_step(model, x)
        rows.append((health.layers, health.skipped))
    assert rows[0] == rows[1] and len(rows[0][0]) == 2
