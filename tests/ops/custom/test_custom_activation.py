"""A user's function as an activation, against plain autograd on the same formula."""

import copy
import io
import random
from functools import partial, wraps

import pytest
import torch
import torch.nn.functional as F
from harness.memory import peak_bytes, saved_bytes
from harness.tensors import randn
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import activations_cuda as ac
import activations_cuda.functional as AF
from activations_cuda.dispatch import recompute
from activations_cuda.ops.custom.fast_tanh import compute_tanh
from activations_cuda.ops.pointwise import catalog

each = pytest.mark.parametrize


def telu(x):
    return x * torch.tanh(torch.exp(x))


class ChannelSine(nn.Module):
    """It has a parameter for each element of the last dimension, and a buffer."""

    def __init__(self, width=6):
        super().__init__()
        self.frequency = nn.Parameter(torch.linspace(0.5, 1.5, width))
        self.register_buffer("scale", torch.tensor(0.7))

    def forward(self, x):
        return x + self.scale * torch.sin(self.frequency * x)


class Rational(nn.Module):
    """It is elementwise, although it reduces a dimension of its own."""

    def __init__(self):
        super().__init__()
        self.coefficients = nn.Parameter(torch.tensor([0.1, 1.0, 0.3]))

    def forward(self, x):
        powers = torch.stack([torch.ones_like(x), x, x * x], -1)
        return (powers * self.coefficients).sum(-1) / (1 + x * x)


class Sine(ac.SiLU):
    def forward(self, input):
        return torch.sin(input)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, dy):
        return dy * ctx.saved_tensors[0].cos()


class NormalizedGradient(StraightThrough):
    @staticmethod
    def backward(ctx, dy):
        return dy / dy.norm()


FUNCTIONS = {
    "telu": lambda: telu,
    "channels": ChannelSine,
    "rational": Rational,
    "subclass": Sine,
    "prelu": lambda: nn.PReLU(1),
    "dynamic_tanh": lambda: ac.DynamicTanh(6),
    "in_place": lambda: lambda x: x.mul_(2).sin_(),
    "autograd_function": lambda: StraightThrough.apply,
    "reads_shape": lambda: lambda x: x.sin() / len(x),
}

#: Each use of an activation `f`, and the same in plain PyTorch. `w` is a square matrix.
USES = {
    "layer": (lambda f, x, u, w: ac.CustomActivation(f)(x), lambda f, x, u, w: f(x)),
    "gated": (lambda f, x, u, w: AF.gated(x, u, activation=f), lambda f, x, u, w: f(x) * u),
    "packed": (
        lambda f, x, u, w: AF.gated(torch.cat([x, u], -1), activation=f, limit=1.0, up_offset=1),
        lambda f, x, u, w: f(x.clamp(max=1)) * (u.clamp(-1, 1) + 1),
    ),
    "bias": (
        lambda f, x, u, w: AF.bias_activation(x, w[0], activation=f),
        lambda f, x, u, w: f(x + w[0]),
    ),
    "linear": (
        lambda f, x, u, w: AF.activation_linear(x, w, w[0], activation=f),
        lambda f, x, u, w: F.linear(f(x), w, w[0]),
    ),
    "gated_linear": (
        lambda f, x, u, w: AF.activation_linear(x, w, activation=f, up=u),
        lambda f, x, u, w: F.linear(f(x) * u, w),
    ),
    "surrogate": (
        lambda f, x, u, w: AF.step(x, f),
        lambda f, x, u, w: (x > 0) + f(x) - f(x).detach(),
    ),
    "derivative": (
        lambda f, x, u, w: AF.derivative(x, f),
        lambda f, x, u, w: torch.autograd.grad(f(x).sum(), x, create_graph=True)[0],
    ),
}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(recompute, "_CPU_BLOCK", 12)


def create_inputs(rows=(5, 2)):
    shapes = (*rows, 6), (*rows, 6), (6, 6)
    return [randn(*shape, dtype=torch.float64).requires_grad_() for shape in shapes]


def compute_results(call, variables, order=1):
    """The result and its gradients, and for order 2 those of the gradients' squared norm."""
    y = call()
    options = {"materialize_grads": True, "create_graph": order == 2}
    gradients = torch.autograd.grad(y.sin().sum(), variables, **options) if y.requires_grad else ()
    if order == 2:
        total = sum(gradient.square().sum() for gradient in gradients)
        gradients = torch.autograd.grad(total, variables, materialize_grads=True)
    return y, *gradients


def compare_use(use, function, order=1, activation=None, rows=(5, 2)):
    inputs, (ours, stock) = create_inputs(rows), USES[use]
    parameters = []
    if isinstance(function, nn.Module):
        parameters = [*function.to(inputs[0]).parameters()]
    variables = [*inputs, *parameters]
    actual = compute_results(lambda: ours(activation or function, *inputs), variables, order)
    expected = compute_results(
        lambda: stock(lambda x: function(x.clone()), *inputs), variables, order
    )
    assert_close(actual, expected)


@each("use", USES)
@each("name", FUNCTIONS)
def test_value_and_gradients_match_autograd(name, use, small_blocks):
    compare_use(use, FUNCTIONS[name]())


@each("use", USES)
@each("name", ["telu", "channels"])
def test_second_derivatives_match_autograd(name, use, small_blocks):
    compare_use(use, FUNCTIONS[name](), order=2)


@each("layer", [nn.PReLU(2), ac.PReLU(2), ac.Snake(2), ac.XIELU()], ids=repr)
def test_layer_with_channels_in_dimension_1(layer, small_blocks):
    compare_use("gated", layer)


def test_non_pointwise_backward_is_not_divided_into_blocks(small_blocks):
    for function in (StraightThrough, NormalizedGradient):
        compare_use("layer", function.apply)


@each(
    ("activation", "name", "arguments"),
    [
        (AF.gelu, "gelu", ()),
        (F.gelu, "gelu", ()),
        (nn.GELU("tanh"), "gelu_tanh", ()),
        (partial(F.gelu, approximate="tanh"), "gelu_tanh", ()),
        (partial(AF.leaky_relu, negative_slope=0.2), "leaky_relu", (0.2,)),
        (nn.Softplus(2, 10), "softplus", (2, 10)),
        (nn.ReLU6(), "hardtanh", (0, 6)),
        (nn.RReLU(0.25, 0.75).eval(), "leaky_relu", (0.5,)),
        (torch.sigmoid, "sigmoid", ()),
        (ac.CustomActivation(F.silu), "silu", ()),
    ],
)
def test_known_activation_resolves_to_its_kernel(activation, name, arguments):
    assert catalog.resolve(activation) == catalog.bind(name, *arguments)


@each("name", sorted(catalog.TABLE.keys() - {"prelu", "threshold", "gelu_tanh"}))
def test_every_function_and_layer_resolves_to_its_formula(name):
    layer = catalog.TABLE[name].layer
    functions = [getattr(module, name) for module in (AF, F) if hasattr(module, name)]
    layers = [getattr(module, layer)() for module in (ac, nn) if hasattr(module, layer)]
    for activation in (*functions, *layers):
        assert catalog.resolve(activation).formula == catalog.DEFAULTS[name].formula


def test_wrapper_of_a_known_activation_is_called():
    class Wrapped(nn.SiLU):
        @wraps(nn.SiLU.forward)
        def forward(self, input):
            return input.sin()

    x = randn(4)
    for activation in (Wrapped(), wraps(AF.gelu)(lambda x: x.sin())):
        assert_close(AF.derivative(x, activation), x.cos())


def test_keyword_parameters_are_learned(small_blocks):
    layer = ac.CustomActivation(lambda x, a, b: a * torch.sin(b * x), a=2, b=torch.ones(6))
    assert [*layer.state_dict()] == ["a", "b"]
    x = create_inputs()[0]
    variables = [x, *layer.to(x).parameters()]
    expected = compute_results(lambda: layer.a * torch.sin(layer.b * x), variables)
    assert_close(compute_results(lambda: layer(x), variables), expected)


def test_parameter_in_a_closure_gets_its_gradient(small_blocks):
    x, beta, _ = create_inputs()

    def function(x):
        return x * torch.sigmoid(beta[0] * x)

    expected = compute_results(lambda: function(x), [x, beta])
    assert_close(compute_results(lambda: ac.CustomActivation(function)(x), [x, beta]), expected)


def test_derivative_of_any_order():
    x = randn(5, dtype=torch.float64)
    for order, expected in enumerate([3 * x**2, 6 * x, 6 + 0 * x, 0 * x, 0 * x], 1):
        assert_close(AF.derivative(x, lambda x: x * x * x, order), expected)
    assert not AF.derivative(x, telu).requires_grad
    with torch.inference_mode():
        assert_close(AF.derivative(x.clone(), torch.sin, 2), -x.sin())


def test_function_without_a_gradient_has_a_zero_one():
    x = randn(5).requires_grad_()
    y = ac.CustomActivation(lambda x: x > 0)(x)
    assert_close((y, *torch.autograd.grad(y.sum(), x)), ((x > 0).float(), torch.zeros_like(x)))


@each("shape", [(), (0, 3), (1,), (2, 1, 3)])
def test_scalar_and_empty_inputs(shape):
    x = randn(*shape).requires_grad_()
    actual = compute_results(lambda: ac.CustomActivation(telu)(x), [x])
    assert_close(actual, compute_results(lambda: telu(x), [x]))


def test_dropout_has_the_mask_of_the_built_in_kernel(small_blocks):
    x, _, weight = create_inputs()

    def run_seeded(activation):
        torch.manual_seed(0)
        call = partial(AF.bias_activation, x, weight[0], activation=activation, dropout=0.4)
        return compute_results(call, [x, weight])

    assert_close(run_seeded(lambda x: x * torch.sigmoid(x)), run_seeded("silu"))


@each(
    "function",
    [
        partial(torch.softmax, dim=-1),
        partial(torch.cumsum, dim=0),
        lambda x: x - x.mean(),
        lambda x: x.flip(-1),
        lambda x: x / x.abs().max().clamp(min=100),
        lambda x: x / x.abs().max().item(),
        lambda x: x.sum(-1),
        nn.GLU(),
        nn.LayerNorm(6),
        nn.Linear(6, 6),
    ],
)
@each("use", ["layer", "gated", "derivative"])
def test_function_that_is_not_elementwise_raises(function, use):
    inputs = create_inputs()
    function = function.to(inputs[0]) if isinstance(function, nn.Module) else function
    with pytest.raises(ValueError, match="must be elementwise"):
        USES[use][0](function, *inputs)


@each(
    "function",
    [
        nn.RReLU(),
        nn.Dropout(0.1),
        lambda x: x + torch.randn_like(x),
        lambda x: x * torch.rand(()).item(),
        lambda x: x * random.random(),
    ],
)
def test_function_that_draws_random_numbers_raises(function):
    with pytest.raises(ValueError, match="must not draw random numbers"):
        AF.gated(randn(3, 4), activation=function)
    with pytest.raises(ValueError, match="must not draw random numbers"):
        ac.MLP(2, 2, activation=function)


def test_function_that_becomes_random_in_training_raises():
    layer = ac.CustomActivation(nn.Sequential(nn.Tanh(), nn.Dropout()).eval())
    layer(randn(3))
    with pytest.raises(ValueError, match="must not draw random numbers"):
        layer.train()(randn(3))


@each("update", [lambda m: m.scale.add_(1), lambda m: setattr(m, "scale", m.scale + 1)])
def test_function_that_modifies_a_buffer_raises(update, device):
    class Stateful(ChannelSine):
        def forward(self, x):
            update(self)
            return super().forward(x)

    layer = Stateful().to(device)
    with pytest.raises(ValueError, match="must not modify its state"):
        ac.CustomActivation(layer)(randn(3, 6))
    assert layer.scale.item() == pytest.approx(0.7)


def test_change_between_forward_and_backward_raises():
    x, settings = randn(3).requires_grad_(), {"beta": 1.0, "scale": randn()}
    layer = ac.CustomActivation(lambda x: settings["scale"] * torch.sin(settings["beta"] * x))
    for change, message in [
        (lambda: settings.update(beta=2.0), "changed since forward"),
        (lambda: settings.update(scale=settings["scale"] + 1), "changed since forward"),
        (lambda: settings["scale"].add_(1), "inplace operation"),
    ]:
        y = layer(x)
        change()
        with pytest.raises(RuntimeError, match=message):
            y.sum().backward()


@each("transform", [torch.vmap, partial(torch.compile, backend="eager")], ids=["vmap", "compile"])
@each("function", [lambda x: x.cumsum(-1), nn.LayerNorm(6)], ids=["cumsum", "layer_norm"])
def test_derivative_under_a_transform_rejects_a_reduction(function, transform):
    with pytest.raises((ValueError, RuntimeError), match="must be elementwise"):
        transform(lambda x: AF.derivative(x, function))(randn(2, 6))


@pytest.mark.slow
def test_derivative_under_compile(device):
    layer, x = ChannelSine().to(device), randn(2, 6)

    def compute_derivatives(x):
        return AF.derivative(x, telu), AF.derivative(x, layer), AF.derivative(x, lambda z: z.sin())

    fullgraph = torch.__version__ >= "2.16"
    compiled = torch.compile(compute_derivatives, backend="aot_eager", fullgraph=fullgraph)
    assert_close(compiled(x), compute_derivatives(x))


@each("use", USES)
def test_only_inputs_are_saved(use):
    inputs = create_inputs()
    packed_bytes = 2 * inputs[0].nbytes if use == "packed" else 0
    assert saved_bytes(lambda: USES[use][0](telu, *inputs), inputs) == packed_bytes


def test_network_of_telu_peaks_within_a_tenth_of_silu(device):
    x = randn(2**15, 4)

    def measure_peak(create_layer):
        layers = [nn.Linear(4, 32), create_layer()]
        for _ in range(3):
            layers += [nn.Linear(32, 32), create_layer()]
        model = nn.Sequential(*layers).to(device)
        return peak_bytes(lambda: model(x).sum().backward())

    assert measure_peak(lambda: ac.CustomActivation(telu)) < 1.1 * measure_peak(ac.SiLU)


def test_transforms(device):
    layer, x = ac.CustomActivation(ChannelSine()).to(device), randn(3, 6)
    for transform in (torch.vmap, torch.func.jacrev, torch.func.jacfwd, torch.func.hessian):
        assert_close(transform(layer)(x), transform(layer.function)(x))

    def compute_loss(module, name, frequency):
        return torch.func.functional_call(module, {name: frequency}, x).square().sum()

    frequency = randn(6).requires_grad_()
    expected = torch.func.grad(compute_loss, 2)(layer.function, "frequency", frequency)
    arguments = layer, "function.frequency", frequency
    assert_close(torch.func.grad(compute_loss, 2)(*arguments), expected)
    assert_close(torch.autograd.grad(compute_loss(*arguments), frequency)[0], expected)


def test_gradcheck_with_forward_ad_and_batched_gradients():
    x, up, _ = create_inputs((2,))
    options = {"check_forward_ad": True, "check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(partial(AF.gated, activation=telu), (x, up), **options)


def test_checkpoint_around_the_first_call(device):
    model = ac.GatedMLP(6, 6, activation=ChannelSine()).to(device)
    variables = [x := randn(4, 6).requires_grad_(), *model.parameters()]
    actual = compute_results(lambda: checkpoint(model, x, use_reentrant=False), variables)
    assert_close(actual, compute_results(lambda: model(x), variables))


@each("dtype", [torch.bfloat16, torch.float16])
def test_half_type_is_rounded_once(dtype):
    x = (randn(64) * 8).to(dtype).requires_grad_()  # In float16, `exp` overflows from 11.1.
    y, wide = ac.CustomActivation(telu)(x), x.detach().float().requires_grad_()
    expected = telu(wide), torch.autograd.grad(telu(wide).sum(), wide)[0]
    actual = y, torch.autograd.grad(y.sum(), x)[0]
    assert_close(actual, [tensor.to(dtype) for tensor in expected], rtol=0, atol=0)


def test_autocast(device):
    model, x = ac.MLP(6, 6, activation=ChannelSine()).to(device), randn(16, 6)
    parameters = [*model.parameters()]
    expected = torch.autograd.grad(model(x).sum(), parameters)
    with torch.autocast(x.device.type, torch.bfloat16):
        y = model(x)
    assert y.dtype == torch.bfloat16
    assert_close(torch.autograd.grad(y.sum(), parameters), expected, rtol=0.03, atol=0.05)


def test_deepcopy_and_pickle_have_their_own_parameters(device):
    layer, x, file = ac.CustomActivation(ChannelSine()).to(device), randn(3, 6), io.BytesIO()
    expected = layer(x)
    torch.save(layer, file)
    copies = copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    nn.init.zeros_(layer.function.frequency)
    for duplicate in copies:
        assert_close(duplicate(x), expected)


def test_subclass_may_call_the_base_forward():
    class Shifted(ac.CustomActivation):
        def forward(self, input):
            return super().forward(input) + 1

    x = randn(3, 4)
    assert_close(AF.gated(x, x, activation=Shifted(telu)), (telu(x) + 1) * x)


def test_fx_and_export():
    model, x = nn.Sequential(ac.CustomActivation(telu)), randn(3, 4)
    assert_close(torch.fx.symbolic_trace(model)(x), telu(x))
    assert_close(torch.export.export(model, (x,)).module()(x), telu(x))


@pytest.mark.slow
def test_outer_compile_has_no_graph_break(device):
    model = nn.Sequential(
        ac.CustomActivation(telu, compile=True),
        ac.GatedMLP(6, 6, activation=ChannelSine()),
        ac.BiasActivation(6, activation=nn.GELU()),
        ac.MLP(6, 6, activation=partial(F.leaky_relu, negative_slope=0.2)),
        ac.MLP(6, 6, activation=telu),
    ).to(device)
    variables = [x := randn(4, 6).requires_grad_(), *model.parameters()]
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    expected = compute_results(lambda: model(x), variables)
    assert_close(compute_results(lambda: compiled(x), variables), expected)


@pytest.mark.slow
@each("use", ["layer", "gated", "bias", "packed"])
def test_generated_kernels_are_compiled_once_for_all_shapes(use):
    layer = ac.CustomActivation(telu, compile=True)
    compare_use(use, telu, activation=layer)
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in [(7,), (3, 4, 5)]:
            compare_use(use, telu, activation=ac.CustomActivation(telu, compile=True), rows=rows)
    compare_use(use, telu, order=2, activation=layer)
    with torch.autograd.graph.save_on_cpu():
        compare_use(use, telu, activation=layer)


@pytest.mark.slow
@each("name", ["channels", "autograd_function"])
def test_generated_kernels_of_modules_and_autograd_functions(name):
    function = FUNCTIONS[name]()
    compare_use("gated_linear", function, activation=ac.CustomActivation(function, compile=True))


def test_other_librarys_layer_gets_the_kernel_of_its_formula():
    class Swish(nn.Module):
        beta = 1.0

        def forward(self, x):
            return x * torch.sigmoid(self.beta * x)

    layer = Swish()
    assert catalog.resolve(layer) == catalog.DEFAULTS["silu"]
    layer.beta = 2.0
    assert catalog.resolve(layer) == catalog.bind("swish", 2.0)


def test_fast_tanh_is_within_three_epsilons_and_saturates_exactly():
    x = torch.cat([torch.linspace(-11, 11, 200_001), torch.logspace(-36, 38, 10_000)])
    assert_close(compute_tanh(x).double(), x.double().tanh(), rtol=3 * 2**-23, atol=0)
    x = torch.tensor([10, torch.inf, -torch.inf, torch.nan, 0])
    assert_close(compute_tanh(x), x.tanh(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@each("dtype", [torch.float32, torch.bfloat16])
def test_generated_kernels_are_as_accurate_as_eager(dtype, device):
    x = torch.linspace(-80, 80, 4001, device=device).to(dtype).requires_grad_()
    y, exact = ac.CustomActivation(telu, compile=True)(x), x.detach().double().requires_grad_()
    actual = y, torch.autograd.grad(y, x, torch.ones_like(y))[0]
    expected = telu(exact), torch.autograd.grad(telu(exact).sum(), exact)[0]
    eps = torch.finfo(dtype).eps
    assert_close(actual[0].double(), expected[0], rtol=4 * eps, atol=0)
    # `1 - tanh**2` cancels in float32, and `x * exp(x)` multiplies its error by up to 20.
    assert_close(actual[1].double(), expected[1], rtol=4 * eps, atol=20 * 2**-23)
