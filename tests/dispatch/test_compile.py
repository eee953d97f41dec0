"""torch.compile takes every function whole, with dynamic shapes."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from harness.activations import DEFAULTS
from harness.cases import CASE, FUSED, POINTWISE, ROWS
from harness.layouts import channels_last
from harness.tensors import assert_near, each, randint, randn, run
from torch.func import grad, vmap

import activations_cuda as ac
import activations_cuda.functional as AF


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def check_dynamic(function, make_inputs):
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape, stance in [((3, 7, 8), "default"), ((9, 6, 12), "fail_on_recompile")]:
        inputs = make_inputs(shape)
        upstream = randn(*function(*inputs).shape)
        with torch.compiler.set_stance(stance):
            actual = run(compiled, *inputs, upstream=upstream)
        assert_near(actual, run(function, *inputs, upstream=upstream))


def test_pointwise_functions(backend):
    functions = [case.ours for case in POINTWISE if len(case.inputs()) == 1]

    def all_of_them(x, weight):
        return torch.stack([*(function(x) for function in functions), AF.prelu(x, weight)])

    check_dynamic(all_of_them, CASE["prelu"].inputs)


@pytest.mark.slow
@each("case", ROWS + FUSED)
def test_rows_and_fusions_called_twice(case, kernel_backend):
    check_dynamic(lambda x, *rest: case.ours(x, *rest) + case.ours(-x, *rest), case.inputs)


@pytest.mark.slow
@each("name", ["masked_softmax_causal", "swiglu_gpt_oss", "linear_cross_entropy_capped"])
def test_the_reference_of_each_family(name):
    with ac.use_backend("reference"):
        check_dynamic(CASE[name].ours, CASE[name].inputs)


def test_in_place_layers(backend):
    layers = [variant.layer(inplace=True) for variant in DEFAULTS if variant.entry.inplace]

    def all_of_them(x):
        copies = [x.clone() for _ in layers]
        for layer, copy in zip(layers, copies, strict=True):
            layer(copy)
        return torch.stack(copies)

    x = randn(3, 8, scale=3)
    compiled = torch.compile(all_of_them, backend="aot_eager", fullgraph=True)
    assert_near(run(compiled, x), run(all_of_them, x))


@pytest.mark.slow
@each("chosen", [None, "native"])
def test_a_new_value_of_a_float_option_compiles_nothing(chosen):
    def function(x, a):
        y = AF.softplus(AF.swish(AF.celu(AF.elu(x, a), a), a), a, 9 * a)
        y = AF.swiglu(AF.hardtanh(AF.leaky_relu(y - 1, a), -a, 3.0), alpha=a, limit=9 * a)
        y = AF.masked_softmax(AF.bias_activation(y, y[0], activation="gelu", dropout=a), scale=a)
        loss = AF.cross_entropy(y, target, label_smoothing=a, softcap=9 * a, z_loss=a)
        return loss + AF.linear_cross_entropy(y, y.T @ y, target, logit_scale=a, options=chunks)

    def seeded(function, a):
        torch.manual_seed(0)
        return run(lambda x: function(x, a), x)

    x, target, chunks = randn(3, 8), randint(4, 3), SimpleNamespace(batch_chunk_size=2)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    with ac.use_backend(chosen) if chosen else contextlib.nullcontext():
        # Dynamo takes a number for a constant until it has seen it change.
        for a, stance in [(0.3, "default"), (0.4, "default"), (0.5, "fail_on_recompile")]:
            with torch.compiler.set_stance(stance):
                actual = seeded(compiled, a)
            assert_near(actual, seeded(function, a), scale=0.01)


def test_vmap_of_grad(backend):
    function = vmap(grad(lambda x: AF.log_softmax(AF.swiglu(AF.gelu(x)), 0)[0]))
    x = randn(3, 8)
    assert_near(torch.compile(function, backend="aot_eager", fullgraph=True)(x), function(x))


def test_a_change_of_backend_recompiles(kernel_backend):
    graphs = []

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph

    compiled, x = torch.compile(AF.gelu, backend=record, fullgraph=True), randn(8)
    compiled(x)
    with ac.use_backend("reference"):
        compiled(x)
    assert ["activations_cuda.traced_activate" in code for code in graphs] == [True, False]


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.front = torch.nn.Sequential(
            ac.LeakyReLU(), ac.GELU(), ac.Softmax(1), ac.BiasActivation(8, activation=ac.ELU(0.5))
        )
        self.block, self.head = ac.GatedMLP(8, 16), ac.LinearCrossEntropyLoss(8, 5)

    def forward(self, x, target):
        return self.head(self.block(self.front(x)), target) + AF.cross_entropy(x.mT, target)


@pytest.mark.slow
def test_inductor_around_the_kernels(kernel_backend, device):
    network = Network().to(device)
    x, target = channels_last(randn(2, 6, 8)), randint(5, 2, 6)
    actual, expected = (
        torch.autograd.grad(model(x.requires_grad_(), target), [x, *network.parameters()])
        for model in (torch.compile(network, fullgraph=True), network)
    )
    assert_near(actual, expected, scale=0.1)


@pytest.mark.slow
def test_inductor_keeps_the_accuracy_of_the_reference():
    x = randn(64) - 6
    with ac.use_backend("reference"):
        actual = run(torch.compile(AF.gelu, fullgraph=True), x)
        torch.testing.assert_close(actual, run(AF.gelu, x), rtol=1e-4, atol=0)


def test_compile_without_a_forced_backend(device):
    network, inputs = Network().to(device), (randn(2, 6, 8), randint(5, 2, 6))
    compiled = torch.compile(network, backend="aot_eager", fullgraph=True)
    assert_near(run(compiled, *inputs), run(network, *inputs), scale=0.1)
