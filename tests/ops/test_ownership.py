"""Nothing is overwritten unless `inplace=True`, and then as PyTorch would."""

import pytest
import torch
from harness import oracle
from harness.activations import BY_NAME, DEFAULTS, IN_PLACE
from harness.bounds import Exact, assert_within, widen
from harness.cases import CASES, LOOPS
from harness.layouts import WRITABLE, contiguous
from harness.tensors import (
    assert_near,
    assert_same,
    each,
    each_dtype,
    gradients,
    leaf,
    leaves,
    randn,
    run,
    tensor,
)

import activations_cuda.functional as AF

pytestmark = pytest.mark.usefixtures("backend")
kernel = pytest.mark.kernel
#: One for each thing that an in-place call can keep: its output, a mask, or a copy of its input.
each_way_of_saving = each("variant", [BY_NAME[n] for n in ("relu", "elu", "leaky_relu", "silu")])


@kernel
@each("dtype", [torch.float32, torch.float16])
@each("case", LOOPS)
def test_nothing_is_overwritten_and_two_backward_passes_agree(case, dtype):
    inputs = leaves(case.inputs((3, 4, 10), dtype))
    upstream = case.upstream(inputs)
    before = [x.clone() for x in (*inputs, upstream)]
    y = case.ours(*inputs)
    before.append(y.clone())
    first = gradients(y, inputs, upstream, retain_graph=True)
    kept = [gradient.clone() for gradient in first]
    for gradient in first:
        gradient.zero_()
    assert_same(gradients(y, inputs, upstream), kept)
    assert_same([*inputs, upstream, y], before)


def outcome(call):
    try:
        return call()
    except RuntimeError as error:
        assert "inplace" in str(error) or "in-place" in str(error)
        return None


@each("case", CASES)
def test_adding_to_the_result_works_wherever_it_does_after_stock(case):
    inputs = case.inputs(dtype=torch.float32)
    actual, expected = (
        outcome(lambda function=function: run(lambda *xs: function(*xs).add_(1), *inputs))
        for function in (case.ours, case.stock)
    )
    if expected is not None:
        assert actual is not None
    if actual is not None:
        assert_near(actual[1:], run(case.ours, *inputs)[1:])


@each("case", CASES)
def test_changing_the_input_afterwards_raises_or_is_harmless(case):
    def meddle(x, *others):
        x = x.clone()
        y = case.ours(x, *others)
        x.detach().neg_()
        return y

    inputs = case.inputs()
    upstream = case.upstream(inputs)
    expected = run(case.ours, *inputs, upstream=upstream)
    assert_same(outcome(lambda: run(meddle, *inputs, upstream=upstream)) or expected, expected)


@each("name", ["sigmoid", "tanh"])
def test_sigmoid_and_tanh_need_their_input(name, kernel_backend):
    x = leaf(randn(5)).clone()
    y = BY_NAME[name](x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@kernel
@each_dtype
@each("variant", IN_PLACE)
def test_in_place_equals_out_of_place(variant, dtype, backend):
    x = randn(301, dtype=dtype, scale=4)
    x[:8] = tensor([-30, -3, -1, -0.0, 0, 1, 3, 6])
    y, dx = run(lambda x: variant(x.clone(), inplace=True), x)
    assert_same(y, variant(x))
    slope = oracle.pointwise(variant, x)[1]
    if variant.name in ("elu", "selu", "celu"):  # Backward may take the rounded output as exact.
        rate = 1 / variant.arguments[0] if variant.name == "celu" else 1
        rounding = 4 if dtype.itemsize > 2 else torch.finfo(dtype).eps * 2**23
        depth = abs(oracle.pointwise(variant, x.new_full((1,), -1e4))[0].value)
        slope = Exact(slope.value, slope.slack + (widen(x) <= 0) * rounding * rate * depth)
    assert_within(dx, slope, "gradient", x)


@kernel
@each("layout", WRITABLE)
@each("dtype", [torch.float32, torch.bfloat16])
@each_way_of_saving
def test_in_place_on_a_view_writes_only_its_elements(variant, dtype, layout):
    x, upstream = randn(2, 3, 5, 14, dtype=dtype), randn(2, 3, 5, 14, dtype=dtype)

    def through_a_view(function):
        def call(x):
            view = layout(x)
            function(view)
            whole = view if view._base is None else view._base
            memory.append(whole.detach())
            return view

        return run(call, x, upstream=upstream)

    memory = []
    actual = through_a_view(lambda view: variant(view, inplace=True))
    assert_near(actual, through_a_view(lambda view: view.copy_(variant(view.clone()))))
    assert_same(*memory)


@each("learning", [False, True])
@each("variant", [variant for variant in DEFAULTS if variant.entry.inplace])
def test_in_place_returns_its_input_and_bumps_the_version(variant, learning):
    x = randn(9).requires_grad_(learning).clone()
    expected, version = variant(x), x._version
    assert variant.layer(inplace=True)(x) is x
    assert x._version > version
    assert_same(x, expected)


def view_made_without_grad():
    base = leaf(randn(8)).clone()
    with torch.no_grad():
        return base[:4]


REFUSED = {
    "leaf": (lambda: leaf(randn(8)), "a leaf Variable"),
    "view_of_leaf": (lambda: leaf(randn(8))[:4], "a view of a leaf"),
    "chunk": (lambda: leaf(randn(8)).clone().chunk(2)[0], "returns multiple views"),
    "view_made_without_grad": (view_made_without_grad, "created in no_grad mode"),
    "expanded": (lambda: randn(8).expand(3, 8), "single memory location"),
    "expanded_learning": (lambda: leaf(randn(8)).clone().expand(3, 8), "single memory location"),
}


@each("kind", REFUSED)
@each_way_of_saving
def test_in_place_is_rejected_before_anything_is_written(variant, kind):
    make, message = REFUSED[kind]
    with pytest.raises(RuntimeError, match=message):
        variant.layer(torch.nn, inplace=True)(make())
    x = make()
    before = contiguous(x.detach())
    with pytest.raises(RuntimeError, match=message):
        variant(x, inplace=True)
    assert_same(x.detach(), before)


@each_way_of_saving
def test_an_inference_tensor_is_rejected_outside_inference_mode(variant):
    with torch.inference_mode():
        x = randn(8)
    with pytest.raises(RuntimeError, match="inference tensor"):
        variant(x, inplace=True)


@each("mode", [torch.no_grad, torch.inference_mode])
@each_way_of_saving
def test_a_leaf_may_be_overwritten_without_grad(variant, mode):
    x = torch.nn.Parameter(randn(8))
    expected = variant(x)
    with mode():
        variant(x, inplace=True)
    assert x.is_leaf
    assert_same(x, expected)


@each_way_of_saving
@each("needs_grad", [False, True])
def test_in_place_on_a_lazily_negated_view(variant, needs_grad):
    x = randn(9).requires_grad_(needs_grad)
    negated = torch.complex(x, -x).conj().imag
    assert variant(negated, inplace=True) is negated and negated.is_neg()
    assert_same(negated, variant(x))
    if needs_grad:
        assert_near(*(torch.autograd.grad(y.sum(), x) for y in (negated, variant(x))))


@each("function", [AF.gelu, AF.softplus])
def test_out_is_filled_as_in_pytorch(function):
    x = randn(3, 5)
    expected = function(x)
    for out in (x.new_empty(0), torch.empty_like(x), x.new_empty(5, 3).T, x):
        assert function(x, out=out) is out
        assert_same(out, expected)
    with pytest.raises(RuntimeError, match="out must have dtype"):
        function(x, out=x.double())
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        function(leaf(x), out=torch.empty_like(x))
