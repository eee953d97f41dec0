"""What each kernel keeps for backward, and what it allocates on the way."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness.activations import DEFAULTS, FUSABLE
from harness.cases import CASE, CASES, LOOPS
from harness.layouts import DENSE, second_chunk
from harness.memory import peak_bytes, saved_bytes
from harness.tensors import each, leaf, leaves, rand, randint, randn, run

import activations_cuda as ac
import activations_cuda.functional as AF

pytestmark = pytest.mark.usefixtures("kernel_backend")

ONE_BIT = (
    "leaky_relu",
    "relu6",
    "hardtanh",
    "hardsigmoid",
    "threshold",
    "hardshrink",
    "softshrink",
)


@each("variant", [variant for variant in DEFAULTS if variant.name != "prelu"])
def test_a_pointwise_function_saves_one_tensor_or_one_bit_an_element(variant):
    x, results = leaf(randn(1001)), []
    kept = saved_bytes(lambda: results.append(variant(x)))
    if variant.name in ONE_BIT:
        assert kept == 126
    elif variant.name == "step":
        assert kept == 0
    else:
        assert kept == x.nbytes
        beyond = results if variant.name == "relu" else [x]
        assert saved_bytes(lambda: results.append(variant(x)), beyond) == 0


@each("variant", [variant for variant in DEFAULTS if variant.entry.inplace])
def test_in_place_copies_only_an_input_that_it_cannot_recover(variant):
    x = leaf(randn(1001)).clone()
    copied = x.nbytes if variant.name in ("silu", "mish", "hardswish") else 0
    kept = saved_bytes(lambda: variant(x, inplace=True), [x])
    assert kept == (126 if variant.name in ONE_BIT else copied)


@each("case", CASES)
def test_nothing_is_saved_without_requires_grad(case):
    inputs = case.inputs()
    assert saved_bytes(lambda: case.ours(*inputs)) == 0
    with torch.no_grad():
        assert saved_bytes(lambda: case.ours(*leaves(inputs))) == 0


@each("case", [case for case in LOOPS if case.elementwise and case.name[-4:] != "relu"])
def test_an_elementwise_fusion_saves_only_its_inputs(case):
    inputs = leaves(case.inputs())
    assert saved_bytes(lambda: case.ours(*inputs), inputs) == 0


def test_dropout_saves_a_seed_and_no_mask():
    inputs = leaves([randn(64, 64), randn(64)])
    kept = saved_bytes(lambda: AF.bias_activation(*inputs, activation="gelu", dropout=0.1), inputs)
    assert kept == 8


@each("name", ["softmax", "log_softmax", "masked_softmax_causal", "masked_softmax_additive"])
def test_a_softmax_saves_only_its_output(name):
    inputs, results = leaves(CASE[name].inputs()), []
    assert saved_bytes(lambda: results.append(CASE[name].ours(*inputs)), results) == 0


@each("case", LOOPS)
def test_no_reference_cycle_holds_a_result(case):
    gc.disable()
    try:
        result = weakref.ref(case.ours(*leaves(case.inputs())))
        assert result() is None
    finally:
        gc.enable()


@each("layout", [*DENSE, second_chunk])
@each("name", ["gelu", "prelu", "swiglu", "bias_activation", "softmax", "softmax_inner"])
def test_dense_layouts_and_chunks_are_not_copied(name, layout):
    inputs = [layout(x) for x in CASE[name].inputs((8, 16, 16, 64))]
    assert peak_bytes(lambda: CASE[name].ours(*inputs)) <= 1.2 * inputs[0].nbytes


def test_a_packed_gate_gets_a_packed_gradient():
    x, upstream = randn(256, 512), randn(256, 256)
    assert peak_bytes(lambda: run(AF.swiglu, x, upstream=upstream)) <= upstream.nbytes + x.nbytes


def test_a_wider_softmax_converts_nothing():
    x = randn(128, 1024, dtype=torch.bfloat16)
    assert peak_bytes(lambda: AF.softmax(x, 1, dtype=torch.float32)) <= 2.02 * x.nbytes


def test_a_mask_is_not_expanded():
    x, mask = randn(4, 32, 1024), rand(1024) < 0.5
    assert peak_bytes(lambda: AF.masked_softmax(x, mask, causal=True)) <= 1.02 * x.nbytes


@each("dtype", [torch.float32, torch.bfloat16])
@each("shape", [(20_000, 10), (64, 5000), (4, 21, 4000)])
def test_cross_entropy_needs_its_gradient_and_16_bytes_a_row(shape, dtype):
    x, target = randn(*shape, dtype=dtype), randint(shape[1], shape[0], *shape[2:])

    def loss(x):
        return AF.cross_entropy(x, target, label_smoothing=0.1, softcap=30.0, dtype=torch.float32)

    assert saved_bytes(lambda: loss(leaf(x)), [x, target]) <= 16 * target.numel()
    assert peak_bytes(lambda: run(loss, x)) <= 1.01 * x.nbytes + 16 * target.numel()


@each("trainable", ["both", "input", "weight"])
@each("variant", FUSABLE)
def test_activation_linear_never_saves_more_than_the_stock_pair(variant, trainable):
    x = randn(64, 32).requires_grad_(trainable != "weight")
    weight = randn(8, 32).requires_grad_(trainable != "input")
    ours = saved_bytes(lambda: AF.activation_linear(x, weight, activation=variant.given), [weight])
    stock = saved_bytes(lambda: F.linear(variant.stock(x), weight), [weight])
    assert ours <= x.nbytes
    assert ours <= stock
    if trainable == "both" and variant.name in ("gelu", "gelu_tanh", "silu"):
        assert ours == stock / 2


@pytest.mark.parametrize(("block", "hidden_tensors"), [(ac.MLP, 1), (ac.GatedMLP, 2)])
def test_blocks_keep_only_the_inputs_of_their_activation(block, hidden_tensors, device):
    layer, x = block(8, 32, device=device), leaf(randn(64, 8))
    assert saved_bytes(lambda: layer(x), [x, *layer.parameters()]) == hidden_tensors * 64 * 32 * 4
