"""An activation layer is recognised by what it computes, and converted where that is faster."""

import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from architectures import run_step
from comparison import copy_and_convert, count_recomputed_activations, get_node_names
from harness.memory import live_bytes
from timm.layers import activations as timm_layers
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers.activations import ACT2FN, XIELUActivation
from transformers.models.dac.modeling_dac import Snake1d

import activations_cuda as ac
from activations_cuda.conversion.layers import elementwise


class Formula(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        vars(self).update(attributes)

    def forward(self, x):
        return self.function(self, x)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return F.gelu(x)

    @staticmethod
    def backward(ctx, dy):
        return dy


def count_calls(self, x):
    self.calls += 1
    return F.silu(x)


RECORDED, CALLS, GAIN = [], 0, 1.0


def append_input(self, x):
    RECORDED.append(x)
    return F.silu(x)


def count_calls_globally(self, x):
    global CALLS
    CALLS += 1
    return F.silu(x)


def store_input(self, x):
    global LAST
    LAST = x
    return F.silu(x)


CONVERTED_LAYERS = [
    *[(ACT2FN[key], "gelu") for key in ("gelu", "gelu_python")],
    *[(ACT2FN[f"gelu_{key}"], "gelu_tanh") for key in ("new", "fast", "accurate", "pytorch_tanh")],
    *[(ACT2FN[key], key) for key in ("silu", "mish", "quick_gelu")],
    (ACT2FN["relu2"], "squared_relu"),
    (timm_layers.Swish(), "silu"),
    (timm_layers.Mish(), "mish"),
    (timm_layers.GELUTanh(), "gelu_tanh"),
    (timm_layers.QuickGELU(), "quick_gelu"),
    (timm_layers.HardSigmoid(), "hardsigmoid"),
    (nn.GELU("tanh"), "gelu_tanh"),
    (nn.SiLU(inplace=True), "silu"),
    (nn.ReLU6(inplace=True), "relu6"),
    (nn.LeakyReLU(0.2), "leaky_relu"),
    (nn.Hardtanh(-2, 3), "hardtanh"),
    (nn.ELU(0.5), "elu"),
    (nn.CELU(2.0), "celu"),
    (nn.SELU(), "selu"),
    (nn.Softplus(2.0, 10.0), "softplus"),
    (Formula(lambda self, x: x * torch.sigmoid(self.beta * x), beta=2.5), "swish"),
]

SKIPPED_LAYERS = {
    **{key: ACT2FN[key] for key in ("gelu_10", "laplace", "sqrtsoftplus", "linear")},
    **{kind.__name__: kind() for kind in (nn.ReLU, nn.Hardswish, nn.RReLU)},
    "ours": ac.GELU(),
    "scaled": Formula(lambda self, x: 1.0001 * F.silu(x)),
    "clipped far out": Formula(lambda self, x: F.silu(x).clamp(max=65504)),
    "other gradient": Formula(lambda self, x: StraightThrough.apply(x)),
    "by mode": Formula(lambda self, x: F.silu(x) if self.training else F.gelu(x)),
    "by shape": Formula(lambda self, x: F.silu(x) if x.dim() < 3 else F.gelu(x)),
    "stateful": Formula(count_calls, calls=0),
    "global list": Formula(append_input),
    "global counter": Formula(count_calls_globally),
    "global store": Formula(store_input),
    "global number": Formula(lambda self, x: GAIN * F.silu(x)),
    "list": Formula(lambda self, x: self.gains[0] * F.silu(x), gains=[1.0]),
    "random": Formula(lambda self, x: x if random.random() < 1e-9 else F.silu(x)),
    "numpy": Formula(lambda self, x: x if numpy.random.rand() < 1e-9 else F.silu(x)),
    "torch": Formula(lambda self, x: x if torch.rand(()) < 1e-9 else F.silu(x)),
    "generator": Formula(lambda self, x: self.rng.random() and F.silu(x), rng=random.Random(0)),
    "overwrites its input": Formula(lambda self, x: F.silu(x.mul_(2) / 2)),
}


def compute_value_and_gradient(layer):
    x = torch.linspace(-8, 8, 96, dtype=torch.float64).reshape(8, 12).requires_grad_()
    argument = x.clone()
    y = layer(argument)
    return y, argument, *torch.autograd.grad(y.square().sum(), x, retain_graph=True)


@pytest.mark.parametrize(("layer", "row"), CONVERTED_LAYERS, ids=lambda v: type(v).__name__)
def test_recognised_layer_runs_the_same_function(kernels, layer, row):
    ours = copy_and_convert(layer)
    assert [entry.detail.split(",")[0] for entry in ac.convert(ours).converted] == [row]
    results = compute_value_and_gradient(ours)
    torch.testing.assert_close(results, compute_value_and_gradient(layer), rtol=1e-9, atol=1e-9)
    assert results[0].grad_fn.name().startswith("Activate")


@pytest.mark.parametrize(
    "layer",
    [nn.PReLU(12), nn.GLU(), nn.Softmax(0), nn.LogSoftmax(1), nn.Tanh(), nn.Sigmoid()],
    ids=str,
)
def test_layers_outside_the_catalog_run_on_our_kernels(kernels, layer):
    results = compute_value_and_gradient(copy_and_convert(layer).double())
    torch.testing.assert_close(results, compute_value_and_gradient(layer.double()))
    operation = results[0].grad_fn.name().removesuffix("Backward")
    assert operation in ("PReLU", "Gated", "Softmax", "ActivateWithStockGradient")


@pytest.mark.parametrize("name", SKIPPED_LAYERS)
def test_different_or_unprofitable_layer_gets_no_kernel(name):
    layer = SKIPPED_LAYERS[name]

    def state():
        generators = random.getstate(), getattr(layer, "rng", random).getstate()
        draws = numpy.random.get_state()[2], torch.get_rng_state().tolist()
        return (
            generators,
            draws,
            RECORDED[:],
            CALLS,
            "LAST" in globals(),
            getattr(layer, "calls", 0),
        )

    before = state()
    details = [row.detail for row in ac.convert(nn.Sequential(layer)).converted if row.name]
    is_recomputed = name in ("laplace", "sqrtsoftplus", "scaled", "clipped far out", "by mode")
    assert details == [elementwise.DESCRIPTION] * is_recomputed
    assert state() == before


@pytest.mark.parametrize("name", ["gelu_new", "leaky_relu"])
def test_hooks_run_around_our_kernel_and_may_be_gone_when_a_checkpoint_reruns_it(kernels, name):
    def gradient(layer):
        x = torch.linspace(-3, 3, 9, requires_grad=True)
        with (
            layer.register_forward_pre_hook(lambda _, args: args[0] + 1),
            layer.register_forward_hook(lambda _, args, y: y + 2),
        ):
            hooked = layer(x)
        with FlopCounterMode(display=False):
            y = checkpoint(layer, x, use_reentrant=False)
        assert "forward" not in vars(layer)
        return hooked, torch.autograd.grad(y.sum(), x)

    actual = gradient(copy_and_convert(ACT2FN[name]))
    torch.testing.assert_close(actual, gradient(ACT2FN[name]))
    assert any(node.startswith("Activate") for node in get_node_names(actual[0]))


def test_an_attribute_changed_later_is_honoured(kernels):
    layer = copy_and_convert(nn.LeakyReLU(0.2))
    layer.negative_slope = 0.5
    assert layer(torch.tensor([-2.0])).item() == -1


class Adjustable(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.cap, self._beta = None, 1.0

    def forward(self, x):
        y = self.gain * x * torch.sigmoid(self._beta * x)
        return y if self.cap is None else y.clamp(max=self.cap)


@pytest.mark.parametrize("value", [0.5, torch.full((9,), 0.5)], ids=["number", "tensor"])
@pytest.mark.parametrize("name", ["gain", "cap", "_beta"])
def test_changed_none_private_or_class_attribute_is_honoured(kernels, name, value):
    layer, x = copy_and_convert(Adjustable()), torch.linspace(-3, 3, 9, requires_grad=True)
    assert "Activate" in get_node_names(layer(x))
    setattr(layer, name, value)
    torch.testing.assert_close(layer(x), Adjustable.forward(layer, x))


def test_small_tensors_stay_with_pytorch():
    layer = copy_and_convert(nn.SiLU())
    assert "SiluBackward0" in get_node_names(layer(torch.ones(1, 1536, requires_grad=True)))
    assert "Activate" in get_node_names(layer(torch.ones(64, 1536, requires_grad=True)))


def test_other_dtypes_and_keywords_stay_with_pytorch(kernels):
    layer = copy_and_convert(nn.ReLU6())
    assert layer(torch.tensor([-1, 3, 9])).tolist() == [0, 3, 6]
    assert layer(input=torch.tensor([9.0])).item() == 6


def test_small_step_opens_no_scope_and_is_reported():
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU6(), nn.LayerNorm(256), nn.Linear(256, 4))
    report = ac.convert(model)
    model(torch.ones(8, 64))
    assert report.last_step == {"calls too small to gain": 1}
    y = model(torch.ones(4096, 64))
    assert y.requires_grad and report.last_step["norm outputs"] == 1


def test_only_a_large_block_opens_a_scope_in_a_small_step():
    def block(width):
        return nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Linear(width, 8))

    model = nn.Sequential(nn.Linear(8, 8), block(512), block(2048))
    report = ac.convert(model)
    y = model(torch.ones(512, 8))
    assert y.requires_grad and report.last_step["calls too small to gain"] == 1
    assert report.saved_bytes == 512 * 2048 * 4


def test_deep_model_has_no_memory_cliff_at_a_size_threshold():
    def count_saved_bytes(row_count):
        return live_bytes(lambda: model(torch.ones(row_count, 8)).sum())

    blocks = [[nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8)] for _ in range(100)]
    model = copy_and_convert(nn.Sequential(*[layer for block in blocks for layer in block]))
    assert count_saved_bytes(511) <= count_saved_bytes(512)  # 512 * 512 is `policy.STEP`.


def test_logits_smaller_than_a_trainable_weight_are_computed_at_once():
    report = ac.convert(head := nn.Linear(64, 256), fuse_loss=True)
    assert type(head(torch.ones(63, 64))) is torch.Tensor
    assert report.last_step == {"logits computed at once: too few tokens to save memory": 1}
    assert type(head(torch.ones(64, 64))) is not torch.Tensor


def test_decoding_computes_its_logits_at_once():
    head = copy_and_convert(nn.Linear(8, 100), fuse_loss=True)
    with torch.no_grad():
        assert type(head(torch.ones(256, 1, 8))) is torch.Tensor
        assert type(head(torch.ones(1, 256, 8))) is not torch.Tensor


@pytest.mark.parametrize(
    "build", [lambda: XIELUActivation(dtype=torch.float64), lambda: Snake1d(8)]
)
def test_the_learned_layers_of_transformers_get_our_kernels(kernels, build):
    stock = nn.Sequential(build(), nn.Conv1d(8, 2, 1)).double()
    for parameter in stock[0].parameters():
        nn.init.uniform_(parameter, 0.5, 2)
    ours, x = copy_and_convert(stock), torch.randn(3, 8, 12, dtype=torch.float64)
    actual, expected = (
        run_step(m, lambda m: m(x.requires_grad_()).square().sum()) for m in (ours, stock)
    )
    torch.testing.assert_close(actual, expected)
    assert "ParametricActivate" in get_node_names(ours(x))
    assert count_recomputed_activations(ours) == 1
    assert ours[0](x.float()).dtype == stock[0](x.float()).dtype


def test_other_function_with_snakes_parameter_is_skipped():
    layer = Formula(lambda self, x: x + torch.sin(self.alpha * x) ** 2)
    layer.alpha = nn.Parameter(torch.ones(1, 8, 1))
    assert [row for row in ac.convert(nn.Sequential(layer)).converted if row.name] == []
