"""Seeded random shapes, strides, offsets, dtypes, options and special values, against the oracle.

`HYPOTHESIS_PROFILE=long` draws fifty times as many.
"""

import math

import pytest
import torch
from harness import checks
from harness.activations import VARIANTS
from harness.tensors import FLOATS, rand, randint, randn
from hypothesis import given
from hypothesis import strategies as st

pytestmark = pytest.mark.usefixtures("backend")

dtypes = st.sampled_from(FLOATS)
fusable = st.sampled_from([variant for variant in VARIANTS if not variant.entry.learned])
beside_a_power_of_two = st.builds(
    lambda p, step: 2**p + step, st.integers(3, 13), st.integers(-1, 1)
)


@st.composite
def shapes(draw, min_dims):
    """Small sizes, one of which may be long."""
    shape = draw(st.lists(st.integers(1, 5), min_size=min_dims, max_size=4))
    if shape:
        longest = max(2**16 // math.prod(shape), 1)
        size = draw(st.integers(1, 300) | beside_a_power_of_two)
        shape[draw(st.integers(0, len(shape) - 1))] = min(size, longest)
    torch.manual_seed(draw(st.integers(0, 2**16)))
    return shape


@st.composite
def laid_out(draw, x):
    """`x` in any order of dimensions, with gaps, at any offset."""
    strides, span = [0] * x.dim(), draw(st.sampled_from([1, 1, 1, 2, 3]))
    for dim in reversed(draw(st.permutations(range(x.dim())))):
        strides[dim] = span
        span = span * x.shape[dim] + draw(st.sampled_from([0, 0, 0, 1, 8]))
    offset = draw(st.integers(0, 9))
    memory = x.new_full((offset + span,), math.nan if x.is_floating_point() else 1)
    return memory.as_strided(x.shape, strides, offset).copy_(x)


@st.composite
def operands(draw, shape, dtype, specials=()):
    x = randn(*shape, dtype=dtype, scale=draw(st.sampled_from([1, 1e-3, 5, 40])))
    for value in draw(st.lists(st.sampled_from(specials), max_size=3)) if specials else ():
        x[rand(*shape) < 0.2] = value
    return draw(laid_out(x))


KINKS = (0.0, -0.0, 1.0, -1.0, 3.0, -3.0, 6.0, 20.0)


@given(st.sampled_from(VARIANTS), shapes(0), dtypes, st.data())
def test_pointwise(variant, shape, dtype, data):
    largest = torch.finfo(dtype).max
    x = data.draw(operands(shape, dtype, (*KINKS, largest, -largest)))
    checks.check_pointwise(variant, x, data.draw(laid_out(rand(*shape, dtype=dtype) + 1)))


@given(fusable, shapes(0), dtypes, st.data())
def test_gated(variant, shape, dtype, data):
    gate, up = data.draw(operands(shape, dtype, KINKS)), data.draw(operands(shape, dtype, KINKS))
    checks.check_gated(variant, gate, up)


@given(fusable, shapes(1), dtypes, st.data())
def test_bias_activation(variant, shape, dtype, data):
    x, bias = (
        data.draw(operands(shape, dtype, KINKS)),
        data.draw(operands(shape[-1:], dtype, KINKS)),
    )
    checks.check_bias_activation(variant, x, bias)


def draw_logits(data, shape, dtype, dim):
    x = data.draw(operands(shape, dtype, (0.0, -1e4, -math.inf)))
    x.select(dim, -1).clamp_(min=-100)
    return x


@given(shapes(1), dtypes, st.booleans(), st.data())
def test_softmax(shape, dtype, log, data):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    checks.check_softmax(draw_logits(data, shape, dtype, dim), dim, log)


@given(
    shapes(2),
    dtypes,
    st.sampled_from([1.0, 0.125]),
    st.sampled_from([False, True, "lower_right"]),
    st.data(),
)
def test_masked_softmax(shape, dtype, scale, causal, data):
    sizes = [data.draw(st.sampled_from([size, 1])) for size in shape]
    masks = st.none() | laid_out(rand(*sizes) < 0.6) | operands(sizes, dtype, (-math.inf,))
    checks.check_masked_softmax(
        draw_logits(data, shape, dtype, -1), data.draw(masks), scale, causal
    )


loss_options = st.fixed_dictionaries(
    {"reduction": st.sampled_from(["none", "mean", "sum"])},
    optional={
        "label_smoothing": st.sampled_from([0.1, 1.0]),
        "softcap": st.sampled_from([2.0, 50.0]),
        "z_loss": st.sampled_from([1e-4, 0.5]),
    },
)


@given(shapes(2), dtypes, loss_options, st.booleans(), st.booleans(), st.data())
def test_cross_entropy(shape, dtype, options, soft, weighted, data):
    x = draw_logits(data, shape, dtype, 1)
    if soft:
        target = (rand(*shape, dtype=dtype) * x.isfinite()) / shape[1]
    else:
        target = randint(shape[1], shape[0], *shape[2:])
        target[rand(*target.shape) < data.draw(st.sampled_from([0, 0.3]))] = -100
    weight = data.draw(laid_out(rand(shape[1], dtype=dtype) + 0.1)) if weighted else None
    checks.check_cross_entropy(x, data.draw(laid_out(target)), weight=weight, **options)
