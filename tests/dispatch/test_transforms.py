"""torch.func, forward AD, checkpointing, hooks, inference mode, meta tensors and subclasses."""

import contextlib

import pytest
import torch
from harness.activations import DEFAULTS
from harness.cases import CASE, CASES, LOOPS, Case
from harness.layouts import transposed
from harness.tensors import assert_near, assert_same, each, gradients, leaf, leaves, randn, run
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, vmap
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.usefixtures("backend")

TRANSFORMS = {
    "jacrev": jacrev,
    "hessian": hessian,
    "jacfwd_twice": lambda function: jacfwd(jacfwd(function)),
    "vmap_grad": lambda function: lambda x: vmap(grad(function))(torch.stack([x, x / 2])),
    "functionalize": torch.func.functionalize,
}


def scalar(function, others):
    return lambda x: function(x, *others).sin().sum()


@each("transform", TRANSFORMS)
@each("case", CASES)
def test_func(case, transform):
    x, *others = case.inputs((2, 2, 2), torch.float64)
    if transform == "functionalize":
        expected = scalar(case.stock, others)(x)
    elif transform == "vmap_grad":
        expected = torch.stack([run(scalar(case.stock, others), v)[1] for v in (x, x / 2)])
    else:
        autograd = torch.autograd.functional
        oracle = autograd.jacobian if transform == "jacrev" else autograd.hessian
        expected = oracle(scalar(finite_curvature(case), others), x)
    torch.testing.assert_close(TRANSFORMS[transform](scalar(case.ours, others))(x), expected)


def finite_curvature(case):
    """The stock function, spelled out where PyTorch gives it no second derivative."""
    return (lambda x: (x / 6 + 0.5).clamp(0, 1)) if case.name == "hardsigmoid" else case.stock


@each("case", LOOPS)
def test_vmap_over_every_input(case):
    batches = [case.inputs(), case.inputs()]
    actual = vmap(case.ours)(*map(torch.stack, zip(*batches, strict=True)))
    assert_near(actual, torch.stack([case.ours(*inputs) for inputs in batches]))


@each("case", LOOPS)
def test_a_dual_upstream_gradient_keeps_its_tangent(case):
    inputs = leaves(case.inputs())
    y, upstream, tangent = case.ours(*inputs), case.upstream(inputs), case.upstream(inputs)
    expected = gradients(y, inputs, tangent, retain_graph=True)
    with forward_ad.dual_level():
        actual = gradients(y, inputs, forward_ad.make_dual(upstream, tangent))
        actual = [forward_ad.unpack_dual(gradient).tangent for gradient in actual]
    assert_near(
        [torch.zeros_like(e) if f is None else f for f, e in zip(actual, expected, strict=True)],
        expected,
    )


@each("case", LOOPS)
def test_vmap_over_an_eager_backward(case):
    inputs = leaves(case.inputs())
    y, upstreams = case.ours(*inputs), torch.stack([case.upstream(inputs), case.upstream(inputs)])

    def backward(upstream):
        return gradients(y, inputs, upstream, retain_graph=True)[0]

    assert_near(vmap(backward)(upstreams), torch.stack([backward(u) for u in upstreams]))


def backward_results(function, inputs):
    inputs = leaves(inputs)
    y = function(*inputs)
    y.sin().sum().backward()
    return [y, *(x.grad for x in inputs if x.grad is not None)]


def saving_everything():
    return create_selective_checkpoint_contexts(lambda *_, **__: True)


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": saving_everything},
}


@each("kind", CHECKPOINTS)
@each("case", LOOPS)
def test_checkpointing(case, kind):
    inputs = case.inputs()
    actual = backward_results(lambda *xs: checkpoint(case.ours, *xs, **CHECKPOINTS[kind]), inputs)
    assert_same(actual, backward_results(case.ours, inputs))


@each("case", LOOPS)
def test_hooks_may_move_and_rearrange_saved_tensors(case):
    x, *others = case.inputs()
    inputs = (transposed(x), *others)

    def pack(x):
        return x.detach().to("cpu", copy=True, memory_format=torch.contiguous_format), x.device

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1])):
        actual = backward_results(case.ours, inputs)
    assert_near(actual, backward_results(case.ours, inputs))


@each("case", LOOPS)
def test_inference_mode(case):
    inputs = leaves(case.inputs())
    with torch.inference_mode():
        copies = [x.clone() for x in inputs]
        actual = [case.ours(*inputs), case.ours(*copies)]
    assert all(y.is_inference() and not y.requires_grad for y in actual)
    assert_same([*actual, case.ours(*copies)], [case.ours(*inputs)] * 3)


def described(tensors):
    return [(x.shape, x.dtype) for x in tensors]


@each("case", CASES)
def test_meta_tensors(case):
    inputs = case.inputs(dtype=torch.bfloat16)
    actual = run(case.ours, *(x.to("meta") for x in inputs))
    assert all(x.is_meta for x in actual)
    assert described(actual) == described(run(case.ours, *inputs))


@each("case", LOOPS)
def test_fake_tensors(case):
    inputs = case.inputs()
    with FakeTensorMode() as mode:
        actual = run(case.ours, *map(mode.from_tensor, inputs))
    assert described(actual) == described(run(case.ours, *inputs))


@each("case", LOOPS)
def test_a_dispatch_mode_changes_nothing(case):
    inputs = case.inputs()
    with FlopCounterMode(display=False):
        actual = backward_results(case.ours, inputs)
    assert_same(actual, backward_results(case.ours, inputs))


IN_PLACE = [
    Case(f"{v.name}_", lambda x, v=v: v(x * 1, inplace=True), None)
    for v in DEFAULTS
    if v.entry.inplace
]


@each("watched", ["forward", "backward"])
@each("case", LOOPS + IN_PLACE)
def test_a_mode_around_half_of_a_checkpointed_step(case, watched):
    def watching(part):
        return FlopCounterMode(display=False) if part == watched else contextlib.nullcontext()

    inputs = leaves(case.inputs())
    with watching("forward"):
        y = checkpoint(case.ours, *inputs, use_reentrant=False)
    with watching("backward"):
        y.sin().sum().backward()
    actual = [y, *(x.grad for x in inputs if x.grad is not None)]
    assert_same(actual, backward_results(case.ours, inputs))


@each("name", ["activation_linear", "activation_linear_gated"])
def test_the_flop_counter_sees_our_matmuls(name):
    def flops(function):
        with FlopCounterMode(display=False) as counter:
            backward_results(function, CASE[name].inputs())
        return counter.get_total_flops()

    assert flops(CASE[name].ours) == flops(CASE[name].stock) > 0


@each("case", LOOPS)
def test_defaults_of_device_and_dtype_change_nothing(case):
    inputs = case.inputs()
    expected = run(case.ours, *inputs)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            actual = run(case.ours, *inputs)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(actual, expected)


class Tagged(torch.Tensor):
    pass


@each("case", LOOPS)
def test_a_subclass_is_kept(case):
    x, *others = case.inputs()
    y = case.ours(x.as_subclass(Tagged), *others)
    assert type(y) is Tagged
    assert_near(y.as_subclass(torch.Tensor), case.ours(x, *others))


@each("case", LOOPS)
def test_a_lazily_negated_input(case):
    x, *others = case.inputs()
    negated = torch.complex(x, -x).conj().imag
    assert negated.is_neg()
    assert_near(run(case.ours, negated, *others), run(case.ours, x, *others))


@each("variant", [variant for variant in DEFAULTS if variant.entry.inplace])
def test_in_place_under_func(variant):
    x = randn(3, 5, scale=3)
    actual = vmap(grad(lambda x: variant(x * 1, inplace=True).sum()))(x)
    assert_near(actual, run(variant, x)[1])


def test_anomaly_detection_finds_no_nan_in_the_tails():
    x = leaf(randn(4, 50, scale=1000))
    with torch.autograd.set_detect_anomaly(True):
        total = sum(variant(x).sum() for variant in DEFAULTS) + CASE["log_softmax"].ours(x).sum()
        total.backward()
    assert x.grad.isfinite().all()
