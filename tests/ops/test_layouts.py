"""Any strides and any shape give the same answer, laid out as PyTorch lays it out."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from harness.activations import DEFAULTS
from harness.cases import CASE, CASES, LOOPS, POINTWISE
from harness.layouts import DENSE, LAYOUTS, contiguous, transposed
from harness.tensors import HALVES, assert_near, assert_same, each, each_dtype, randn, run

import activations_cuda.functional as AF

pytestmark = pytest.mark.usefixtures("backend")
kernel = pytest.mark.kernel


def check_layout(case, operands, backend):
    """`operands` are the inputs, then the upstream gradient."""
    actual = run(case.ours, *operands[:-1], upstream=operands[-1])
    *inputs, upstream = map(contiguous, operands)
    expected = run(case.ours, *inputs, upstream=upstream)
    # An expanded weight or upstream gradient can cancel a gradient to the noise of its terms.
    cancels = not case.elementwise and any(0 in x.stride() for x in operands)
    assert_near(actual, expected, scale=0.5 if cancels else 0)
    if case.elementwise and backend != "reference":
        assert_same(actual[:2], expected[:2])


def operands_of(case, shape, dtype):
    inputs = case.inputs(shape, dtype)
    return [*inputs, case.upstream(inputs)]


@kernel
@each("layout", LAYOUTS)
@each("dtype", [torch.float32, torch.bfloat16])
@each("case", LOOPS)
def test_every_operand_in_one_layout(case, dtype, layout, backend):
    check_layout(case, [layout(x) for x in operands_of(case, (2, 3, 2, 38), dtype)], backend)


@kernel
@each("turn", range(0, len(LAYOUTS), 2))
@each("case", LOOPS)
def test_each_operand_in_a_layout_of_its_own(case, turn, backend):
    operands = operands_of(case, (3, 2, 3, 22), torch.float32)
    layouts = [contiguous, *LAYOUTS][turn:] + LAYOUTS
    check_layout(case, [layout(x) for layout, x in zip(layouts, operands, strict=False)], backend)


@each("layout", LAYOUTS)
@each("shape", [(37, 4102), (3, 70, 5, 66)])
@each("case", [case for case in LOOPS if "linear" not in case.name])
def test_layouts_that_span_many_tiles(case, shape, layout, backend):
    *inputs, upstream = operands_of(case, shape, torch.float32)
    check_layout(case, [*map(layout, inputs), transposed(upstream)], backend)


@kernel
@each("case", LOOPS)
def test_ten_dimensions_that_do_not_merge(case, backend):
    *inputs, upstream = operands_of(case, (2, 2, 1, 2, 1, 2, 2, 1, 2, 2), torch.float32)
    check_layout(case, [*map(transposed, inputs), upstream], backend)


@each("layout", [contiguous, *LAYOUTS])
@each("case", [case for case in CASES if case.drop_in])
def test_results_have_the_strides_of_stock(case, layout):
    inputs = [layout(x) for x in case.inputs((2, 3, 4, 6))]
    assert case.ours(*inputs).stride() == case.stock(*inputs).stride()


@each("layout", DENSE)
@each("case", [case for case in POINTWISE if case.name != "step"])
def test_a_gradient_is_laid_out_like_its_input_and_upstream(case, layout):
    *inputs, upstream = map(layout, operands_of(case, (2, 3, 4, 6), torch.float32))
    assert run(case.ours, *inputs, upstream=upstream)[1].stride() == inputs[0].stride()


LENGTHS = [1, 2, 3, *(edge + step for edge in (8, 16, 32, 64, 2048) for step in (-1, 0, 1)), 4099]


@kernel
@each_dtype
@each("name", ["gelu", "leaky_relu"])
def test_any_length_and_offset(name, dtype, kernel_backend):
    x, upstream = randn(4200, dtype=dtype, scale=3), randn(4200, dtype=dtype)
    whole = run(CASE[name].ours, x, upstream=upstream)
    for index, length in enumerate(LENGTHS):
        for start in (0, 1 + index % 7):
            part = slice(start, start + length)
            actual = run(CASE[name].ours, x[part], upstream=upstream[part])
            assert_same(actual, [result[part] for result in whole])


@kernel
@each_dtype
@each("variant", DEFAULTS)
def test_a_result_does_not_depend_on_the_size_of_its_tensor(
    variant, dtype, kernel_backend, emulated
):
    x, copies = randn(67, dtype=dtype, scale=4), 70 if emulated else 4000
    assert_same(run(variant, x.repeat(copies)), [part.repeat(copies) for part in run(variant, x)])


@kernel
@each("dtype", HALVES)
@each("limit", [None, 2.0])
def test_gate_result_does_not_depend_on_tensor_size(limit, dtype, kernel_backend):
    """From some size on, a CPU may look a half type's activation up in a table."""
    small = randn(3, 134, dtype=dtype, scale=4)
    gate = functools.partial(AF.swiglu, alpha=1.702, limit=limit, up_offset=1.0)
    actual = run(gate, small.repeat(100, 1))
    assert_same(actual, [part.repeat(100, 1) for part in run(gate, small)])


@kernel
@each("shape", [(0, 3, 4), (2, 3, 0), (2, 0, 4), (0, 4), (1, 2), (1, 1, 2)])
@each("case", LOOPS)
def test_empty_and_single_dimensions(case, shape):
    if shape[1] == 0 and case.name.startswith("cross_entropy"):
        shape = (0, 1, 0)  # No label is valid without a class.
    if shape[-1] == 0 and case.name in ("token_log_probs", "distillation_loss"):
        shape = (0, 1)  # Their classes lie along the last dimension.
    inputs = case.inputs(shape, torch.float64)
    actual, expected = run(case.ours, *inputs), run(case.stock, *inputs)
    torch.testing.assert_close(actual, expected, equal_nan=True)


@kernel
@each("variant", [variant for variant in DEFAULTS if variant.name != "step"])
def test_a_pointwise_scalar(variant):
    x = randn() - 2
    assert_near(run(variant, x), run(variant.stock, x))


@kernel
@each("dim", [0, -1])
@each("name", ["softmax", "log_softmax"])
def test_the_softmax_of_a_scalar(name, dim):
    x = randn()
    assert_same(*(run(lambda x, m=module: getattr(m, name)(x, dim), x) for module in (AF, F)))


@kernel
def test_fusions_of_scalars():
    x, other = randn(), randn()
    assert_near(run(AF.swiglu, x, other), run(lambda x, up: F.silu(x) * up, x, other))
    assert_near(
        run(lambda x, bias: AF.bias_activation(x, bias, activation="tanh"), x, other),
        run(lambda x, bias: torch.tanh(x + bias), x, other),
    )
    assert AF.masked_softmax(x) == 1
    assert AF.masked_softmax(x, x > math.inf) == 0


@each("case", LOOPS)
def test_more_rows_than_a_grid_dimension_holds(case):
    inputs = case.inputs((66_000, 2, 2), torch.float64)
    torch.testing.assert_close(run(case.ours, *inputs), run(case.stock, *inputs))
