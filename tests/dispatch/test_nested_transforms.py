"""Every nesting of `torch.func`'s transforms, three deep, against stock PyTorch in float64."""

import copy
import itertools
import math
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from harness.cases import CASE, Case
from harness.tensors import each, gradients, leaf, leaves, rand, randn, run, tensor
from torch import nn
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.profiler import ProfilerActivity, profile

import activations_cuda as ac
import activations_cuda.functional as AF

pytestmark = pytest.mark.usefixtures("kernel_backend")

TRANSFORMS = {
    "vmap": lambda f: lambda x: vmap(f, in_dims=1)(torch.stack([x, x / 2], 1)),
    "grad": lambda f: grad(lambda x: f(x).sin().sum()),
    # The tangent depends on the point, so that outer levels must follow it too.
    "jvp": lambda f: lambda x: jvp(f, (x,), (x.cos(),))[1],
    "jacrev": jacrev,
    "jacfwd": jacfwd,
}


def nestings(names, depth):
    return [n for length in range(1, depth + 1) for n in itertools.product(names, repeat=length)]


def _smoothed(namespace):
    return lambda x, target, weight: namespace.cross_entropy(x, target, weight, label_smoothing=0.2)


SMOOTHED = Case(
    "cross_entropy_smoothed",
    _smoothed(AF),
    _smoothed(F),
    lambda x: (*CASE["cross_entropy"].others(x), rand(x.shape[1], dtype=x.dtype)),
)
SOFT = Case(
    "cross_entropy_probabilities", _smoothed(AF), _smoothed(F), CASE["cross_entropy_soft"].others
)


def _binary(x, y, pos_weight=None):
    return AF.binary_cross_entropy_with_logits(x, y, reduction="none", pos_weight=pos_weight)


def _binary_definition(x, y, pos_weight=1):
    """Stock's function fails under two levels of `jvp`."""
    return -pos_weight * y * x.sigmoid().log() - (1 - y) * (-x).sigmoid().log()


BINARY = Case("binary_loss", _binary, _binary_definition, lambda x: [torch.rand_like(x)])
WEIGHTED_BINARY = Case(
    "pos_weight", _binary, _binary_definition, lambda x: [torch.rand_like(x) for _ in range(2)]
)
#: Stock SiLU has no forward-mode rule for its backward, so it is spelt out.
SILU = Case("silu", AF.silu, lambda x: x * x.sigmoid())
SWIGLU = Case("swiglu", AF.swiglu, lambda x: SILU.stock(x[..., :1]) * x[..., 1:])


def check(case, names, shape=(2, 2)):
    x, *others = case.inputs(shape, torch.float64)
    results = []
    for function in (case.ours, case.stock):
        nested = lambda x, function=function: function(x, *others)  # noqa: E731
        for name in reversed(names):
            nested = TRANSFORMS[name](nested)
        results.append(nested(x))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-11, msg=lambda m: f"{names}: {m}")


@each("case", [SILU, *(CASE[name] for name in ("softmax", "log_softmax_first", "cross_entropy"))])
def test_every_nesting(case):
    for names in nestings(TRANSFORMS, 3):
        check(case, names)


@pytest.mark.slow
@each(
    "case",
    [
        *(CASE[name] for name in ("tanh", "gelu", "elu", "softplus", "squared_relu", "leaky_relu")),
        *(CASE[name] for name in ("prelu", "bias_activation", "masked_softmax_causal")),
        *(BINARY, WEIGHTED_BINARY),
        *(SWIGLU, SMOOTHED, SOFT),
    ],
)
def test_nested_transforms_of_remaining_functions(case):
    for names in [*nestings(("vmap", "grad", "jvp"), 2), ("jacfwd",) * 3, ("jacrev",) * 3]:
        check(case, names, (2, 3, 2))


def test_five_nested_transforms_fall_back_to_the_reference():
    for name in ("grad", "jvp"):
        check(SILU, (name,) * 5)


def test_ordinary_autograd_around_a_transform():
    x = randn(5, dtype=torch.float64)
    results = []
    for function in (AF.tanh, torch.tanh):
        weight = leaf(x.cos())
        curvature = vmap(jacfwd(grad(lambda x, f=function, w=weight: f(w * x).sum())))(x)
        results.append(torch.autograd.grad(curvature.square().sum(), weight))
    torch.testing.assert_close(*results)


def test_no_grad_inside_a_transform_holds():
    def function(x):
        with torch.no_grad():
            constant = AF.gelu(x)
        return (constant * x).sum()

    x = randn(5)
    assert not hessian(function)(x).tril(-1).any()
    assert not grad(lambda x: grad(function)(x).sum())(x).any()


def double_backward(function, x):
    (x,) = inputs = leaves([x])
    (dx,) = gradients(function(x).square().sum(), inputs, None, create_graph=True)
    return gradients(dx.square().sum(), inputs, None)


def forward_mode(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


def batched_gradients(function, x):
    y = function(x := leaf(x))
    return torch.autograd.grad(y, x, torch.stack([y, y]).detach(), is_grads_batched=True)


ROUTES = {
    **{name: lambda f, x, name=name: TRANSFORMS[name](f)(x) for name in TRANSFORMS},
    "hessian": lambda f, x: hessian(lambda x: f(x).sum())(x),
    "double_backward": double_backward,
    "forward_mode": forward_mode,
    "batched_gradients": batched_gradients,
}


@each("route", ROUTES)
@each("name", ["gelu", "swiglu", "softmax", "cross_entropy"])
def test_kernels_run_under_each_transform(name, route, native_backend):
    x, *others = CASE[name].inputs((2, 4))
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        ROUTES[route](lambda x: CASE[name].ours(x, *others), x)
    called = {event.name() for event in profiler.profiler.kineto_results.events()}
    kernels = called & {f"activations_cuda::{name}" for name in vars(ac.dispatch.kernels)}
    assert kernels and (route == "vmap" or len(kernels) > 1 or route == "batched_gradients")
    assert not called & {"aten::exp", "aten::erfc", "aten::sigmoid"}


@each("route", ["grad", "hessian", "double_backward"])
def test_cross_entropy_runs_its_forward_kernel_once(route, native_backend):
    x, target = CASE["cross_entropy"].inputs((2, 4))
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        ROUTES[route](lambda x: AF.cross_entropy(x, target), x)
    called = [event.name() for event in profiler.profiler.kineto_results.events()]
    forward_kernels = "activations_cuda::cross_entropy", "activations_cuda::cross_entropy_reduced"
    assert sum(map(called.count, forward_kernels)) == 1


@each("name", ["tanh", "softsign", "tanhshrink"])
def test_a_loss_on_a_hessian_stays_on_the_kernels(name, native_backend):
    def loss(x):
        return hessian(lambda x: getattr(AF, name)(x).sum())(x).square().sum()

    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        grad(loss)(randn(3))
    called = {event.name() for event in profiler.profiler.kineto_results.events()}
    assert "activations_cuda::higher_backward" in called
    assert not called & {"aten::exp", "aten::sigmoid", "aten::sign", "aten::where"}


def test_a_fourth_derivative_under_saved_tensor_hooks():
    def fourth(function):
        y = function(x := leaf(randn(5, dtype=torch.float64)))
        for _ in range(4):
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return x, y

    with torch.autograd.graph.save_on_cpu():
        x, actual = fourth(AF.tanh)
    t = x.tanh()
    torch.testing.assert_close(actual, 8 * t * (1 - t * t) * (2 - 3 * t * t))


@each("reduction", ["none", "sum", "mean"])
def test_losses_of_images_with_batched_targets(reduction):
    x, target = randn(2, 2, 3, 2, dtype=torch.float64), (rand(2, 2, 2) * 3).long()
    target[0, 0] = -100
    weight = rand(3, dtype=torch.float64)
    for names in nestings(("grad", "jvp"), 2):
        results = []
        for loss in (AF.cross_entropy, F.cross_entropy):

            def nested(x, target, loss=loss, names=names):
                function = lambda x: loss(x, target, weight, reduction=reduction)  # noqa: E731
                for name in names:
                    function = TRANSFORMS[name](function)
                return function(x)

            results.append(vmap(nested)(x, target))
        torch.testing.assert_close(*results)


@each("name", ["snake", "xielu", "dynamic_tanh", "swish"])
def test_a_learned_activation_keeps_its_limits(name):
    x = tensor([-math.inf, -3e38, -1.0, 0.0, 3e38, math.inf])
    parameters = [tensor([1.5])] * (2 if name == "xielu" else 1)

    def function(x):
        return getattr(AF, name)(x, *parameters)

    y, slope = run(function, x)
    torch.testing.assert_close(vmap(function)(x[None])[0], y)
    torch.testing.assert_close(grad(lambda x: function(x).sum())(x), slope)
    (actual,) = torch.autograd.grad(function(x := leaf(x)).sum(), x, create_graph=True)
    torch.testing.assert_close(actual, slope)


def test_a_converted_model_takes_second_derivatives_on_the_kernels(native_backend, device):
    stock = nn.Sequential(nn.Linear(2, 8), nn.SiLU(), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 1))
    stock, x = stock.to(device, torch.float64), randn(5, 2, dtype=torch.float64)
    converted = copy.deepcopy(stock)
    ac.convert(converted)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        actual = double_backward(converted, x)
    called = [event.name() for event in profiler.profiler.kineto_results.events()]
    assert called.count("activations_cuda::double_backward") == 2
    torch.testing.assert_close(actual, double_backward(stock, x))


@pytest.mark.cpu
def test_the_example_solves_its_equation(native_backend, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "solve_equation.py"))
    stock, ours = example["main"](["--points", "64", "--steps", "150"])
    assert ours < 0.1 and ours == pytest.approx(stock, abs=0.02)
    assert "ms a step" in capsys.readouterr().out
