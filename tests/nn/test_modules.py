"""Layers: the same arguments, `repr` and state as PyTorch's, and copies that work."""

import copy
import inspect
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness.layers import DROP_IN, LAYERS
from harness.tensors import assert_near, assert_same, each, gradients, leaves, randn
from torch import nn
from torch.nn.utils import parametrize

import activations_cuda as ac
import activations_cuda.functional as AF

STORED = Path(__file__).parents[1] / "stored"


def results(function, layer, inputs):
    """The output, and the gradients of the inputs and of the layer's parameters."""
    inputs = leaves(inputs)
    y = function(*inputs)
    return y, *gradients(y.sin().sum(), [*inputs, *layer.parameters()], None)


def randomized(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)
    return layer


def test_every_torch_activation_has_a_drop_in_layer():
    assert set(nn.modules.activation.__all__) - set(ac.nn.__all__) == {"MultiheadAttention"}


def test_every_layer_is_sampled():
    assert {sample.name for sample in LAYERS} == set(ac.nn.__all__)
    assert all(getattr(ac, name) is getattr(ac.nn, name) for name in ac.nn.__all__)


@each("sample", DROP_IN)
def test_a_drop_in_layer_equals_its_stock_layer(sample, backend):
    ours, stock, inputs = sample.build(), randomized(sample.build(nn)), sample.inputs()
    assert isinstance(ours, type(stock))
    assert repr(ours) == repr(stock)
    ours.load_state_dict(stock.state_dict())
    assert_near(results(ours, ours, inputs), results(stock, stock, inputs))
    stock.load_state_dict(randomized(ours).state_dict())
    assert_near(ours(*inputs), stock(*inputs))


@each("sample", [sample for sample in LAYERS if sample.stock and sample not in DROP_IN])
def test_a_layer_of_our_own_equals_its_definition(sample, backend):
    layer, inputs = randomized(sample.build()), sample.inputs()
    expected = results(lambda *inputs: sample.stock(layer, *inputs), layer, inputs)
    assert_near(results(layer, layer, inputs), expected, scale=1)


@each("duplicate", [copy.deepcopy, pickle])
@each("sample", LAYERS)
def test_copies(sample, duplicate):
    layer, inputs = randomized(sample.build()), sample.inputs()
    twin = pickle.loads(pickle.dumps(layer)) if duplicate is pickle else duplicate(layer)
    assert repr(twin) == repr(layer)
    assert_same(twin(*inputs), layer(*inputs))


@each("name", sorted(path.name for path in STORED.glob("*.pt")))
def test_layers_that_a_release_stored_give_the_same_results(name, backend, device):
    """Each file holds `(layer, inputs, output)` for every layer, and for a converted model."""
    samples = torch.load(STORED / name, device, weights_only=False)
    assert samples
    for layer, inputs, output in samples:
        assert_near(layer(*inputs), output)


def assert_extends(ours, stock):
    """`ours` takes the arguments of `stock`, and any more only by keyword and with a default."""
    ours, stock = (inspect.signature(function).parameters for function in (ours, stock))
    shared = [(p.name, p.kind, p.default) for p in ours.values() if p.name in stock]
    assert shared == [(p.name, p.kind, p.default) for p in stock.values()]
    for name in ours.keys() - stock.keys():
        assert ours[name].kind is inspect.Parameter.KEYWORD_ONLY
        assert ours[name].default is not inspect.Parameter.empty


@each("name", [name for name in ac.nn.__all__ if hasattr(nn, name)])
def test_layers_take_the_arguments_of_stock(name):
    assert_extends(getattr(ac, name), getattr(nn, name))
    assert_extends(getattr(ac, name).forward, getattr(nn, name).forward)


@each("name", [name for name in AF.__all__ if inspect.isfunction(getattr(F, name, None))])
def test_functions_take_the_arguments_of_stock(name):
    assert_extends(getattr(AF, name), getattr(F, name))


def test_functions_take_the_keywords_of_builtins():
    x, weight = randn(3, 4), randn(4)
    for name, options in [
        ("gelu", {"approximate": "tanh"}),
        ("prelu", {"weight": weight}),
        ("softplus", {"beta": 2, "threshold": 1}),
    ]:
        assert_near(getattr(AF, name)(input=x, **options), getattr(F, name)(input=x, **options))


@pytest.mark.parametrize(
    ("layer", "text"),
    [
        (ac.Swish(2.0), "Swish(beta=2.0)"),
        (ac.Step("sigmoid"), "Step(surrogate='sigmoid')"),
        (ac.MaskedSoftmax(causal="lower_right"), "MaskedSoftmax(scale=1.0, causal='lower_right')"),
        (ac.SwiGLU(limit=7.0), "SwiGLU(activation='silu', limit=7.0)"),
        (ac.CrossEntropyLoss(z_loss=0.1), "CrossEntropyLoss(z_loss=0.1)"),
    ],
)
def test_repr_shows_our_options(layer, text):
    assert repr(layer) == text


def test_an_argument_changed_after_construction_is_used():
    layer, x = ac.LeakyReLU(0.1), randn(3, 8)
    gate = ac.Gated(layer)
    layer.negative_slope = 0.5
    assert_near((layer(x), gate(x, x)), (F.leaky_relu(x, 0.5), F.leaky_relu(x, 0.5) * x))


def test_an_in_place_layer_does_not_overwrite_a_fusions_input():
    x = randn(3, 8)
    before = x.clone()
    AF.bias_activation(x, activation=ac.ReLU(inplace=True))
    assert_same(x, before)


@each("dims", [1, 2, 3, 4])
def test_an_implicit_dimension_warns_and_is_that_of_stock(dims):
    x = randn(*range(2, 2 + dims))
    with pytest.warns(UserWarning, match="Implicit dimension") as caught:
        actual = [AF.softmax(x), ac.LogSoftmax()(x)]
    assert [warning.filename for warning in caught[:1]] == [__file__]
    with pytest.warns(UserWarning):
        assert_near(actual, [F.softmax(x), nn.LogSoftmax()(x)])


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


DOUBLINGS = {
    "hook": lambda mlp: mlp.down_proj.register_forward_hook(lambda _, inputs, y: 2 * y),
    "wrapper": lambda mlp: setattr(mlp, "down_proj", nn.Sequential(mlp.down_proj, Doubling())),
    "parametrization": lambda mlp: parametrize.register_parametrization(
        mlp.down_proj, "weight", Doubling()
    ),
}


@each("change", DOUBLINGS)
@each("block", [ac.MLP, ac.GatedMLP])
def test_a_block_calls_an_output_layer_that_was_changed(block, change, device):
    layer, x = block(6, 10, bias=False, device=device), randn(4, 6)
    expected = 2 * layer(x)
    DOUBLINGS[change](layer)
    assert_near(layer(x), expected)
