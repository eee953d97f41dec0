"""`monitor` and `plot` on activations that have no row in the table."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import activations_cuda as ac
import activations_cuda.functional as AF

each = pytest.mark.parametrize


def telu(x):
    return x * torch.tanh(torch.exp(x))


class TeLU(nn.Module):
    def forward(self, x):
        return telu(x)


class Sine(ac.SiLU):
    def forward(self, input):
        return torch.sin(input)


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self.linear(x))


class Opaque(nn.Module):
    class Function(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: torch.from_numpy(np.sin(x.detach().numpy())))
        backward = staticmethod(lambda ctx, dy: dy)

    def forward(self, x):
        return self.Function.apply(x)


def create_patched_layer():
    layer = nn.SiLU()
    layer.forward = torch.sin
    return layer


def monitor_step(layer, bias=0.0):
    """The health of `layer` after a linear layer with this bias. Results must keep their bits."""
    model, x = nn.Sequential(nn.Linear(4, 8), layer, nn.Linear(8, 2)), torch.randn(64, 4)
    nn.init.constant_(model[0].bias, bias)

    def run_step():
        torch.manual_seed(1)
        return torch.autograd.grad(model(x).square().sum(), [*model.parameters()])

    expected = run_step()
    with ac.monitor(model) as health:
        torch.testing.assert_close(run_step(), expected, rtol=0, atol=0)
    return health


@each(
    ("create_layer", "label"),
    [
        (TeLU, "TeLU"),
        (lambda: ac.CustomActivation(telu), "telu"),
        (lambda: ac.CustomActivation(TeLU()), "TeLU"),
        (lambda: ac.CustomActivation(lambda x, a: a * telu(x), a=2.0), "lambda"),
        (lambda: ac.BiasActivation(8, activation=TeLU()), "TeLU"),
        (lambda: ac.Step(telu), "step(surrogate=telu)"),
    ],
)
def test_dead_custom_layer_is_reported(create_layer, label):
    health = monitor_step(create_layer(), bias=-1000)
    assert [(row.name, row.activation, row.dead, row.examples) for row in health.layers] == [
        ("1", label, 1, 64)
    ]
    assert health.troubles == {"1": "dead"} and health.skipped == {}
    assert str(monitor_step(create_layer())).endswith("No trouble found.")


@each("create_layer", [Sine, create_patched_layer])
def test_overridden_forward_is_monitored_and_plotted(create_layer):
    (row,) = monitor_step(create_layer(), bias=-1000).layers
    assert (row.dead, row.trouble) == (0, None) and row.activation != "silu"
    left, right = ac.plot(create_layer()).axes
    z, y = left.lines[0].get_data()
    np.testing.assert_allclose([y, right.lines[0].get_ydata()], [np.sin(z), np.cos(z)], atol=1e-14)


@each(
    ("layer", "label"),
    [(ac.Snake(8), "snake"), (ac.XIELU(), "xielu"), (ac.DynamicTanh(8), "dynamic_tanh")],
)
def test_learned_layer_is_monitored(layer, label):
    z = (5 * torch.randn(64, 8)).requires_grad_()
    (slopes,) = torch.autograd.grad(layer(z).sum(), z)
    with ac.monitor(layer) as health:
        layer(z).sum().backward()
    (row,) = health.layers
    assert (row.activation, row.units) == (label, 8)
    assert row.saturated == pytest.approx((slopes.abs() < 0.01).float().mean().item())
    assert row.gradient_norm == pytest.approx(slopes.norm().item())


def test_bounded_custom_function_has_the_saturation_limit_of_tanh():
    for layer in (ac.DynamicTanh(8, alpha=1.0), ac.CustomActivation(torch.erf)):
        health = monitor_step(layer, bias=3.2)
        assert health.troubles == {"1": "saturated"} and health.layers[0].saturated < 0.995


def test_nan_derivative_is_reported():
    with torch.no_grad(), ac.monitor(layer := TeLU()) as health:
        layer(torch.full((4, 8), 100.0))
    assert health.troubles == {"TeLU": "non-finite"}


@each(
    ("create_layer", "reason"),
    [
        (lambda: Block(telu), "it calls exp, tanh"),
        (lambda: Block(F.elu), "it calls elu"),
        (lambda: Block(lambda x: x * (x > 0)), "it calls gt"),
        (lambda: Block(lambda x: x * x), "it calls square"),
        (nn.RReLU, "it calls rrelu"),
        (ac.RReLU, "it calls rrelu"),
        (lambda: nn.GRUCell(8, 8), "its activations run inside one operator"),
        (Opaque, "it runs code outside PyTorch's operators"),
    ],
)
def test_unjudged_nonlinearity_is_named(create_layer, reason):
    health = monitor_step(nn.Sequential(create_layer(), nn.ReLU()))
    assert health.skipped == {"1.0": reason}
    assert "No trouble" not in str(health) and f"Not judged: 1.0 ({reason})." in str(health)
    health.reset()
    assert health.skipped == {}


def test_compiled_part_and_transformed_call_are_named():
    compiled = torch.compile(nn.Sequential(nn.ReLU()), backend="eager")
    assert [*monitor_step(nn.Sequential(compiled, nn.ReLU())).skipped] == ["1.0"]
    with ac.monitor(model := nn.Sequential(nn.ReLU())) as health:
        torch.vmap(model)(torch.randn(2, 3))
    assert health.skipped == {"0": "it ran under a transform"}


def test_norms_and_rotary_embeddings_are_not_named():
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    model = AutoModel.from_config(AutoConfig.for_model("llama", num_hidden_layers=1, **sizes))
    with ac.monitor(model) as health:
        model(torch.randint(9, (2, 4)))
    assert len(health.layers) == 1 and health.skipped == {}


def test_plot_takes_functions_and_layers():
    channels = ac.CustomActivation(lambda x, a: torch.sin(a * x), a=torch.tensor([2.0, 3.0]))
    left, right = ac.plot(telu, AF.gelu, F.silu, channels, nn.PReLU(3), ac.Step(telu)).axes
    labels = [line.get_label() for line in left.lines[:6]]
    assert labels == ["telu", "gelu", "silu", "lambda", "PReLU", "Step"]
    z, slopes = right.lines[0].get_data()
    tanh = np.tanh(np.exp(z))
    np.testing.assert_allclose(slopes, tanh + z * np.exp(z) * (1 - tanh**2), atol=1e-13)
    np.testing.assert_allclose(left.lines[3].get_ydata(), np.sin(2 * z), atol=1e-14)
    assert channels.a.dtype == torch.float32 and channels.a.requires_grad


def test_error_plot_shows_one_rounding_against_several():
    panel = ac.plot(ac.CustomActivation(telu), error=torch.bfloat16, span=(-4, 4)).axes[1]
    ours, stock = (np.median(line.get_ydata()) for line in panel.lines[:2])
    assert ours <= 2**-8 < stock


def test_example_trains_telu():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_activation.py"))
    accuracy, health = example["train_model"](lambda: ac.CustomActivation(example["telu"]), 60)
    assert accuracy > 0.7 and [row.activation for row in health.layers] == ["telu", "telu"]
