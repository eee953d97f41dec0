"""Bad input raises, names the argument and its value, and has the exception type of stock."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from harness.activations import DEFAULTS
from harness.tensors import assert_same, each, randint, randn, tensor

import activations_cuda as ac
import activations_cuda.functional as AF

pytestmark = pytest.mark.usefixtures("backend")


def logits():
    return randn(4, 6)


def labels():
    return randint(6, 4)


#: Calls that PyTorch refuses too, given either namespace, and what our message must match.
SHARED = {
    "not_a_tensor": (lambda m: m.gelu([1.0]), r"input.*\[1.0\]"),
    "approximate": (lambda m: m.gelu(logits(), approximate="fast"), "approximate.*'fast'"),
    "hardtanh_order": (lambda m: m.hardtanh(logits(), 2.0, 1.0), "min_val.*2.0"),
    "celu_zero": (lambda m: m.celu(logits(), 0.0), "alpha.*0"),
    "slope_none": (lambda m: m.leaky_relu(logits(), None), "negative_slope.*None"),
    "alpha_text": (lambda m: m.elu(logits(), "1"), "alpha.*'1'"),
    "prelu_count": (lambda m: m.prelu(logits(), randn(5)), r"weight.*\[5\]"),
    "prelu_matrix": (lambda m: m.prelu(logits(), randn(1, 6)), r"weight.*\[1, 6\]"),
    "prelu_dtype": (lambda m: m.prelu(logits(), randn(6).double()), "weight.*float64"),
    "softmax_dim": (lambda m: m.softmax(logits(), 2), "dim.*2"),
    "softmax_dim_type": (lambda m: m.softmax(logits(), 1.0), "dim.*1.0"),
    "log_softmax_dim": (lambda m: m.log_softmax(logits(), -3), "dim.*-3"),
    "glu_odd": (lambda m: m.glu(randn(4, 5)), r"even.*\[4, 5\]"),
    "glu_scalar": (lambda m: m.glu(randn()), r"\[\]"),
    "glu_dim": (lambda m: m.glu(logits(), 5), "dim.*5"),
    "batch": (lambda m: m.cross_entropy(logits(), randint(6, 3)), r"target.*\[3\]"),
    "target_rank": (lambda m: m.cross_entropy(logits(), randint(6, 4, 2)), r"target.*\[4, 2\]"),
    "target_size": (lambda m: m.cross_entropy(randn(4, 6, 2), randint(6, 4, 3)), r"\[4, 3\]"),
    "target_int32": (lambda m: m.cross_entropy(logits(), labels().int()), "target.*int32"),
    "target_float": (lambda m: m.cross_entropy(logits(), randn(4)), "target.*float32"),
    "one_hot": (lambda m: m.cross_entropy(logits(), randint(2, 4, 6)), "target.*int64"),
    "scalar_logits": (lambda m: m.cross_entropy(randn(), randint(1, 1)), r"input.*\[\]"),
    "class_weights": (lambda m: m.cross_entropy(logits(), labels(), randn(5)), r"weight.*\[5\]"),
    "weight_dtype": (
        lambda m: m.cross_entropy(logits(), labels(), randn(6).double()),
        "weight.*float64",
    ),
    "weight_learns": (
        lambda m: m.cross_entropy(logits(), labels(), randn(6).requires_grad_()),
        "weight.*grad",
    ),
    "reduction": (lambda m: m.cross_entropy(logits(), labels(), reduction="max"), "reduction.*max"),
    "smoothing": (
        lambda m: m.cross_entropy(logits(), labels(), label_smoothing=1.5),
        "label_smoothing.*1.5",
    ),
    "ignore_probabilities": (
        lambda m: m.cross_entropy(logits(), logits(), ignore_index=2),
        "ignore_index.*2",
    ),
    "ignore_index_type": (
        lambda m: m.cross_entropy(logits(), labels(), ignore_index=1.5),
        "ignore_index.*1.5",
    ),
}


@each("name", SHARED)
def test_arguments_that_stock_rejects_raise(name):
    call, message = SHARED[name]
    with pytest.raises((TypeError, ValueError, IndexError, RuntimeError)) as stock:
        call(F)
    with pytest.raises(stock.type, match=message):
        call(AF)


def loss(**options):
    return AF.cross_entropy(logits(), labels(), **options)


def head(weight=(6, 6), target=(4,), **options):
    return AF.linear_cross_entropy(logits(), randn(*weight), randint(6, *target), **options)


def linear(weight, bias=None, **options):
    return AF.activation_linear(logits(), weight, bias, activation="gelu", **options)


def biased(bias=None, activation="gelu", **options):
    return AF.bias_activation(logits(), bias, activation=activation, **options)


#: Each call, its exception and its message.
OURS = {
    "name": (lambda: biased(activation="gleu"), ValueError, "activation.*'gleu'"),
    "not_callable": (lambda: biased(activation=3), TypeError, "activation.*got 3"),
    "learned_name": (lambda: AF.gated(logits(), activation="prelu"), ValueError, "learned.*prelu"),
    "surrogate": (lambda: AF.step(logits(), "soft"), ValueError, "surrogate.*'soft'"),
    "derivative": (lambda: AF.derivative(labels(), "relu"), RuntimeError, "x .*int64"),
    "softplus_zero": (lambda: AF.softplus(logits(), 0), ValueError, "beta.*0"),
    "learned_beta": (
        lambda: AF.xielu(logits(), 0.8, 0.8, randn().requires_grad_()),
        TypeError,
        "beta.*grad",
    ),
    "learned_scale": (
        lambda: AF.masked_softmax(logits(), scale=randn().requires_grad_()),
        TypeError,
        "scale.*grad",
    ),
    "learned_logit_scale": (
        lambda: head(logit_scale=tensor(2.0).requires_grad_()),
        TypeError,
        "logit_scale.*grad",
    ),
    "learned_offset": (
        lambda: AF.swiglu(logits(), up_offset=randn().requires_grad_()),
        TypeError,
        "up_offset.*grad",
    ),
    "learned_alpha": (
        lambda: AF.swiglu(logits(), alpha=tensor(1.0).requires_grad_()),
        TypeError,
        "alpha.*grad",
    ),
    "prelu_device": (lambda: AF.prelu(logits(), randn(6).to("meta")), RuntimeError, "weight.*meta"),
    "mask_shape": (lambda: AF.masked_softmax(logits(), randn(4)), RuntimeError, r"mask.*\[4\]"),
    "mask_rank": (lambda: AF.masked_softmax(randn(6), logits()), RuntimeError, r"mask.*\[4, 6\]"),
    "mask_dtype": (lambda: AF.masked_softmax(randn(4), labels()), RuntimeError, "mask.*int64"),
    "mask_device": (
        lambda: AF.masked_softmax(randn(4), randn(4).to("meta")),
        RuntimeError,
        "mask.*meta",
    ),
    "causal": (lambda: AF.masked_softmax(logits(), causal="up"), ValueError, "causal.*'up'"),
    "causal_rank": (
        lambda: AF.masked_softmax(randn(4), causal=True),
        RuntimeError,
        r"causal.*\[4\]",
    ),
    "softmax2d": (lambda: ac.Softmax2d()(logits()), ValueError, "2D"),
    "softcap": (lambda: loss(softcap=0.0), ValueError, "softcap.*0.0"),
    "z_loss": (lambda: loss(z_loss=math.nan), ValueError, "z_loss.*nan"),
    "loss_dtype": (lambda: loss(dtype=torch.int32), RuntimeError, "dtype.*int32"),
    "negative_smoothing": (lambda: loss(label_smoothing=-0.1), RuntimeError, "smoothing.*-0.1"),
    "target_device": (
        lambda: AF.cross_entropy(logits(), labels().to("meta")),
        RuntimeError,
        "target.*meta",
    ),
    "up_shape": (lambda: AF.swiglu(logits(), randn(6)), RuntimeError, r"up.*\[6\]"),
    "up_dtype": (lambda: AF.swiglu(logits(), logits().half()), RuntimeError, "up.*float16"),
    "up_device": (lambda: AF.swiglu(logits(), logits().to("meta")), RuntimeError, "up.*meta"),
    "gate_dtype": (lambda: AF.swiglu(labels()), RuntimeError, "gate.*int64"),
    "odd_packing": (lambda: AF.swiglu(randn(4, 5)), RuntimeError, r"even.*\[4, 5\]"),
    "limit": (lambda: AF.swiglu(logits(), limit=-1), ValueError, "limit.*-1"),
    "interleaved": (
        lambda: AF.swiglu(logits(), logits(), interleaved=True),
        ValueError,
        "interleaved",
    ),
    "bias_shape": (lambda: biased(randn(4)), RuntimeError, r"bias.*\[4\]"),
    "bias_dtype": (lambda: biased(randint(2, 6)), RuntimeError, "bias.*int64"),
    "bias_device": (lambda: biased(randn(6).to("meta")), RuntimeError, "bias.*meta"),
    "dropout": (lambda: biased(dropout=1.5), ValueError, "dropout.*1.5"),
    "dropout_nan": (lambda: biased(dropout=math.nan), ValueError, "dropout.*nan"),
    "dropout_layer": (
        lambda: ac.BiasActivation(activation="relu", dropout=-1),
        ValueError,
        "dropout.*-1",
    ),
    "linear_shape": (lambda: linear(randn(6, 4)), RuntimeError, r"weight.*\[6, 4\]"),
    "linear_dtype": (lambda: linear(logits().double()), RuntimeError, "weight.*float64"),
    "linear_bias": (lambda: linear(logits(), randn(6)), RuntimeError, r"bias.*\[6\]"),
    "linear_up": (lambda: linear(logits(), up=randn(6)), RuntimeError, r"up.*\[6\]"),
    "head_weight": (lambda: head(weight=(6, 5)), RuntimeError, r"linear_weight.*\[6, 5\]"),
    "head_bias": (lambda: head(linear_bias=randn(5)), RuntimeError, r"linear_bias.*\[5\]"),
    "head_target": (lambda: head(target=(5,)), ValueError, r"target.*\[5\]"),
    "logit_scale": (lambda: head(logit_scale=0), ValueError, "logit_scale.*0"),
    "chunk": (
        lambda: head(options=SimpleNamespace(batch_chunk_size=0)),
        ValueError,
        "chunk_size.*0",
    ),
}


@each("name", OURS)
def test_invalid_arguments_of_our_own_functions_raise(name):
    call, error, message = OURS[name]
    with pytest.raises(error, match=message):
        call()


@pytest.mark.cpu
@each("weighted", [False, True])
@each("shape", [(40, 6), (3, 5000), (2, 6, 20)])
@each("label", [-1, 5000, 2**32 + 1, -(2**63)])
def test_a_bad_label(label, shape, weighted):
    x, target = randn(*shape), randint(6, shape[0], *shape[2:])
    target.view(-1)[-1] = label
    with pytest.raises(IndexError, match=str(label)):
        AF.cross_entropy(x, target, randn(shape[1]) if weighted else None)


@pytest.mark.cpu
@each("weighted", [False, True])
def test_a_bad_label_for_an_output_layer(weighted):
    with pytest.raises(IndexError, match="6"):
        AF.linear_cross_entropy(
            logits(), randn(6, 6), tensor([0, 1, 6, 2]), weight=randn(6) if weighted else None
        )


@each("dtype", [torch.int64, torch.bool, torch.complex64])
@each("variant", [variant for variant in DEFAULTS if hasattr(torch.nn, variant.entry.layer)])
def test_other_dtypes_work_or_fail_as_in_stock(variant, dtype):
    x = randn(9, scale=4).to(dtype)
    try:
        expected = variant.stock(x)
    except RuntimeError as error:
        with pytest.raises(type(error)):
            variant(x)
    else:
        assert_same(variant(x), expected)


class ShiftedGELU(ac.GELU):
    def forward(self, input):
        return super().forward(input) + 1


class DoubledPReLU(ac.PReLU):
    def forward(self, input):
        return super().forward(input) * 2


class NamedGELU(ac.GELU):
    pass


TAKING_A_LAYER = {
    "gated": lambda x, layer: AF.gated(x, x, activation=layer),
    "bias_activation": lambda x, layer: AF.bias_activation(x, x[0], activation=layer),
    "activation_linear": lambda x, layer: AF.activation_linear(x, x, activation=layer),
    "step": AF.step,
    "derivative": AF.derivative,
    "Gated": lambda x, layer: ac.Gated(layer)(x),
}


@each("use", TAKING_A_LAYER)
def test_a_layer_whose_forward_was_replaced_is_not_mistaken_for_its_base(use):
    x, call, patched = logits(), TAKING_A_LAYER[use], ac.GELU()
    patched.forward = torch.sin
    assert_same(call(x, ShiftedGELU()), call(x, lambda x: AF.gelu(x) + 1))
    assert_same(call(x, patched), call(x, torch.sin))
    assert_same(call(x, NamedGELU()), call(x, ac.GELU()))


def test_prelu_with_replaced_forward_is_called(device):
    x = logits()
    assert_same(AF.derivative(x, DoubledPReLU(device=device)), torch.where(x > 0, 2, 0.5))


def test_an_activation_that_is_a_class_or_lacks_its_arguments():
    with pytest.raises(TypeError, match=r"activation.*not a class.*SiLU\(\)"):
        AF.gated(logits(), activation=ac.SiLU)
    with pytest.raises(ValueError, match=r"activation.*Threshold\(threshold, value\)"):
        AF.bias_activation(logits(), activation="threshold")


@each("name", ["softmax", "log_softmax", "softmin"])
def test_integer_logits_are_rejected_unless_cast(name):
    x = randint(6, 4, 6)
    with pytest.raises((RuntimeError, NotImplementedError), match="Long"):
        getattr(AF, name)(x, 1)
    torch.testing.assert_close(*[getattr(m, name)(x, 1, dtype=torch.float32) for m in (AF, F)])
