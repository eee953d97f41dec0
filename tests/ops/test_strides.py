"""A view with any strides, overlapping ones included, gives what its contiguous copy gives."""

import hypothesis
import pytest
import torch
from harness.cases import CASE, LOOPS
from harness.layouts import contiguous
from harness.tensors import assert_near, each, run
from hypothesis import strategies as st

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("backend")]

#: A register, a vector, a warp, a staging buffer, a block, a tile.
TILES = (4, 8, 16, 32, 64, 128, 256, 512, 1024)


def restrided(x, strides, offset=0):
    """A view with `x`'s shape, onto memory that repeats `x`'s values in another order."""
    extent = offset + 1 + sum((n - 1) * step for n, step in zip(x.shape, strides, strict=True))
    picks = torch.randint(x.numel(), (extent,)).to(x.device)
    return x.flatten()[picks].as_strided(x.shape, strides, offset)


def check_against_copies(case, *operands):
    """The last operand is the upstream gradient."""
    *inputs, upstream = operands
    actual = run(case.ours, *inputs, upstream=upstream)
    expected = run(case.ours, *map(contiguous, inputs), upstream=contiguous(upstream))
    # Repeated values can cancel a gradient to the noise of its terms.
    assert_near(actual, expected, scale=1)


near_a_tile = st.builds(
    sum, st.tuples(st.sampled_from(TILES), st.sampled_from([0, 0, -2, -1, 1, 2, 16]))
)


@st.composite
def shapes(draw):
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=2))
    shape[0] = draw(st.sampled_from([shape[0], 9, 33, 40]))
    shape.insert(draw(st.integers(0, len(shape))), draw(near_a_tile))
    shape[-1] += shape[-1] % 2
    return shape


@st.composite
def views(draw, x):
    """Each stride is drawn alone, often as a number that a shortcut could mistake for density."""
    lookalikes = [*x.shape, *x.stride(), *(n % tile for n in x.shape for tile in (32, 128))]
    stride = st.just(1) | st.integers(0, 3) | st.sampled_from([1, *lookalikes]) | near_a_tile
    return restrided(x, [draw(stride) for _ in x.shape], draw(st.integers(0, 9)))


# A matmul's order of summation depends on its strides. The linear cases add no loop of their own.
@each("case", [case for case in LOOPS if "linear" not in case.name])
def test_strides_drawn_freely(case, emulated):
    examples = hypothesis.settings().max_examples // (15 if emulated else 3)

    @hypothesis.settings(max_examples=examples)
    @hypothesis.given(shapes(), st.sampled_from([torch.float32, torch.bfloat16]), st.data())
    def check(shape, dtype, data):
        torch.manual_seed(0)
        inputs = case.inputs(shape, dtype)
        operands = [*inputs, case.upstream(inputs)]
        check_against_copies(case, *(data.draw(views(x)) for x in operands))

    check()


@each("transposed", [False, True])
@each("name", ["softmax", "log_softmax_first", "cross_entropy", "cross_entropy_soft", "swiglu"])
def test_sliding_windows_of_every_width_and_hop(name, transposed, emulated):
    case = CASE[name]
    widths = (144, 256) if emulated else (*TILES, *(tile + 2 for tile in TILES), 144, 200)
    for width in widths:
        for hop in {128, width % 128} if emulated else {1, *TILES, width % 128, width - 1}:
            shape, strides = ((width, 40), (1, hop)) if transposed else ((40, width), (hop, 1))
            inputs = case.inputs(shape)
            plain = [*inputs, case.upstream(inputs)]
            windows = [restrided(x, strides) if x.shape == shape else x for x in plain]
            check_against_copies(case, *windows[:-1], plain[-1])
            check_against_copies(case, *plain[:-1], windows[-1])
