"""The less usual routes need no more memory than stock PyTorch either."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness.activations import DEFAULTS
from harness.cases import CASE, CASES
from harness.layouts import channels_last
from harness.memory import peak_bytes, saved_bytes
from harness.tensors import assert_near, each, leaf, leaves, rand, randn, run

import activations_cuda as ac
import activations_cuda.functional as AF

each_width = each("dtype", [torch.float32, torch.bfloat16])


def assert_no_higher_peak(ours, stock, inputs, margin=0):
    upstream = torch.ones_like(ours(*inputs))
    peaks = [peak_bytes(lambda f=f: run(f, *inputs, upstream=upstream)) for f in (ours, stock)]
    assert peaks[0] <= peaks[1] + margin


class Tagged(torch.Tensor):
    pass


@each("name", ["gelu", "silu", "swiglu", "softmax", "cross_entropy"])
def test_a_plain_subclass(name, kernel_backend):
    x, *others = CASE[name].inputs((64, 512))
    assert_no_higher_peak(CASE[name].ours, CASE[name].stock, [x.as_subclass(Tagged), *others])


@each_width
@each("options", [{}, {"label_smoothing": 0.1}, {"reduction": "none"}])
def test_a_target_that_requires_grad(options, dtype, kernel_backend):
    ours, stock = (lambda x, t, m=m: m.cross_entropy(x, t, **options) for m in (AF, F))
    inputs = [randn(64, 512, dtype=dtype), rand(64, 512, dtype=dtype)]
    assert_no_higher_peak(ours, stock, inputs, margin=16 * 64)


@each_width
@each("scale", [1.0, 0.5])
@each("shape", [(2, 4, 32, 64), (4, 32, 64), (2, 1, 32, 64), (2, 1, 1, 64), (64,)])
def test_peak_memory_with_a_mask_that_requires_grad(shape, scale, dtype, kernel_backend):
    assert_no_higher_peak(
        lambda x, mask: AF.masked_softmax(x, mask, scale=scale),
        lambda x, mask: ((x if scale == 1 else x * scale) + mask).softmax(-1),
        [randn(2, 4, 32, 64, dtype=dtype), randn(*shape, dtype=dtype)],
        margin=16 * 2 * 4 * 32,
    )


@pytest.fixture
def reference():
    with ac.use_backend("reference"):
        yield


@each_width
@each("case", [case for case in CASES if not case.name.startswith("linear_cross_entropy")])
def test_the_reference_saves_no_more_than_stock(case, dtype, reference):
    inputs = leaves(case.inputs((8, 16, 32), dtype))
    ours, stock = (saved_bytes(lambda f=f: f(*inputs)) for f in (case.ours, case.stock))
    assert ours <= stock + 16 * 8


@each("variant", [variant for variant in DEFAULTS if variant.entry.inplace])
def test_the_reference_in_place_saves_no_more_than_stock(variant, reference):
    def kept(layer):
        x = leaf(randn(64)).clone()
        return saved_bytes(lambda: layer(x), [x])

    assert kept(variant.layer(inplace=True)) <= kept(variant.layer(torch.nn, inplace=True))


@pytest.mark.slow
@pytest.mark.cpu
@each(
    "name",
    [
        *("gelu", "mish", "prelu", "swiglu", "glu", "bias_activation"),
        *("softmax", "log_softmax_first", "masked_softmax_causal", "masked_softmax_additive"),
        *("cross_entropy", "cross_entropy_soft"),
    ],
)
def test_the_reference_takes_a_large_tensor_in_blocks(name):
    case = CASE[name]
    x, *others = case.inputs((63, 32, 32, 64))
    inputs = [channels_last(x), *others]
    upstream = case.upstream(inputs)
    expected = run(case.ours, *inputs, upstream=upstream)
    with ac.use_backend("reference"):
        actual = run(case.ours, *inputs, upstream=upstream)
        assert_no_higher_peak(case.ours, case.stock, inputs, margin=x.nbytes / 4)
    assert_near(actual, expected)
    assert actual[0].stride() == expected[0].stride()


@pytest.mark.cpu
@each("causal", [True, "lower_right"])
@each("sink", [None, torch.tensor(0.5)])
def test_reference_splits_causal_softmax_between_queries(causal, sink):
    x, upstream = randn(2, 300, 400)
    function = partial(AF.masked_softmax, mask=rand(400) > 0.2, causal=causal, sink=sink)
    expected = run(function, x, upstream=upstream)
    with ac.use_backend("reference"):
        actual = run(function, x, upstream=upstream)
    assert_near(actual, expected)


@pytest.mark.cpu
def test_the_reference_in_blocks_draws_the_same_mask_and_sums_in_float32():
    x = torch.ones(2, 20_000, 32, dtype=torch.bfloat16)
    results = []
    for backend in ("native", "reference"):
        torch.manual_seed(1)
        bias = leaf(torch.zeros_like(x[0, 0]))
        with ac.use_backend(backend):
            y = AF.bias_activation(x, bias, activation="relu", dropout=0.5)
        results.append((y, *torch.autograd.grad(y, bias, x)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
