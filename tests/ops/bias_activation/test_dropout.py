"""`bias_activation`'s dropout: a fair mask, the same on every backend and again in backward."""

import math

import pytest
import torch
from harness.layouts import LAYOUTS, contiguous
from harness.tensors import assert_near, assert_same, each, each_dtype, randn, run, tensor
from scipy import stats
from torch.utils.checkpoint import checkpoint

import activations_cuda as ac
import activations_cuda.functional as AF

pytestmark = pytest.mark.usefixtures("backend")
kernel = pytest.mark.kernel


def dropped(x, bias=None, dropout=0.3, seed=None):
    if seed is not None:
        torch.manual_seed(seed)
    return AF.bias_activation(x, bias, activation="sigmoid", dropout=dropout)


def draw(*shape, dropout=0.5, seed=None):
    return dropped(tensor(torch.zeros(shape)), dropout=dropout, seed=seed) != 0


def assert_fair(events, probability):
    """Fails for one seed in a million, if the events are independent."""
    assert stats.binomtest(int(events.sum()), events.numel(), probability).pvalue > 1e-6


@kernel
@each_dtype
@each("shape", [(1,), (5, 7), (3, 4, 64), (3, 2051)])
def test_kept_elements_are_scaled_and_backward_uses_the_same_mask(shape, dtype):
    x, bias, upstream = (randn(*s, dtype=dtype) for s in (shape, shape[-1:], shape))
    actual = run(dropped, x, bias, upstream=upstream)
    wide = [operand.double() for operand in (x, bias, upstream)]
    expected = run(
        lambda x, b: (x + b).sigmoid() * (actual[0] != 0) / 0.7, *wide[:2], upstream=wide[2]
    )
    assert_near(actual, [result.to(dtype) for result in expected])


@kernel
@each("layout", [contiguous, *LAYOUTS])
@each("dtype", [torch.float32, torch.bfloat16])
@each("shape", [(2, 3, 5, 7), (3, 2056)])
def test_kernels_draw_the_mask_of_the_reference(shape, dtype, layout, kernel_backend):
    x = layout(randn(*shape, dtype=dtype))
    actual = run(lambda x: dropped(x, seed=5), x)
    with ac.use_backend("reference"):
        expected = run(lambda x: dropped(x, seed=5), contiguous(x))
    assert_same([result == 0 for result in actual], [result == 0 for result in expected])


@kernel
@each("seed", [2**32 - 1000, 2**62 - 1000])
def test_the_counter_carries_past_32_bits(seed, kernel_backend, monkeypatch):
    monkeypatch.setattr(torch, "randint", lambda *_, **__: tensor(seed))
    actual = draw(3, 701)
    with ac.use_backend("reference"):
        assert_same(actual, draw(3, 701))


@each("dropout", [0.001, 0.1, 0.5, 0.9, 0.999])
def test_rate(dropout):
    assert_fair(draw(512, 1024, dropout=dropout), 1 - dropout)


def test_rows_and_columns_are_dropped_evenly():
    keeps = draw(512, 512).double()
    for dim in (0, 1):
        statistic = ((keeps.sum(dim) - 256).square() / 128).sum().item()
        assert 1e-6 < stats.chi2.cdf(statistic, 512) < 1 - 1e-6


def test_elements_are_independent():
    keeps = draw(2**19)
    for lag in (1, 2, 3, 7, *(2**power for power in range(2, 19))):
        assert_fair(keeps[lag:] == keeps[:-lag], 0.5)


def test_calls_and_seeds_are_independent():
    first, second, other = draw(2**17, seed=1), draw(2**17), draw(2**17, seed=2)
    assert_fair(first == second, 0.5)
    assert_fair(first == other, 0.5)
    assert_same(draw(2**17, seed=1), first)


@kernel
def test_dropout_of_one_gives_zeros_whatever_the_input():
    x = tensor([[1.0, math.inf, -2.0] * 9])
    actual = run(lambda x, b: AF.bias_activation(x, b, activation="silu", dropout=1.0), x, x[0] * 2)
    assert_same(actual, (torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(x[0])))


@each("options", [{"dropout": 0.0}, {"dropout": 0.5, "training": False}])
def test_without_dropout_no_random_number_is_drawn(options, device):
    x, bias = randn(4, 9), randn(9)
    state = torch.get_rng_state if device.type == "cpu" else torch.cuda.get_rng_state
    before = state()
    assert_near(AF.bias_activation(x, bias, activation="tanh", **options), (x + bias).tanh())
    assert_same(state(), before)


def test_the_layer_drops_only_in_training(device):
    layer, x = ac.BiasActivation(64, activation="sigmoid", dropout=0.5, device=device), randn(4, 64)
    assert_fair(layer(x) == 0, 0.5)
    assert_near(layer.eval()(x), x.sigmoid())


@each("reentrant", [False, True])
def test_checkpointing_repeats_the_mask(reentrant):
    x = randn(8, 50).requires_grad_()
    y = checkpoint(lambda x: dropped(x).square(), x, use_reentrant=reentrant)
    draw(3)
    y.sum().backward()
    assert_same(x.grad == 0, y == 0)


def test_compiled_calls_draw_anew_and_backward_follows():
    torch.compiler.reset()
    compiled, x = torch.compile(dropped, backend="aot_eager", fullgraph=True), randn(8, 500)
    (first, dx), (second, _) = run(compiled, x), run(compiled, x)
    assert_same(dx == 0, first == 0)
    assert_fair((first == 0) & (second == 0), 0.09)


@each("budget", [0.0, 0.5])
def test_a_compiled_backward_repeats_the_mask_under_a_memory_budget(budget):
    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y, dx = run(torch.compile(dropped, backend="aot_eager", fullgraph=True), randn(8, 500))
    assert_same(dx == 0, y == 0)


@each("randomness", ["same", "different"])
def test_vmap_chooses_the_randomness(randomness):
    keeps = torch.vmap(dropped, randomness=randomness)(randn(2, 200)) != 0
    assert torch.equal(keeps[0], keeps[1]) == (randomness == "same")
