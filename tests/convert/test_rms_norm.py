"""A hand-written RMS norm is recognised by its results, and runs as `F.rms_norm`."""

import copy
import pickle

import pytest
import torch
from architectures import compute_model_loss, create_causal_model, run_steps
from comparison import assert_as_accurate, copy_and_convert, get_last_step
from harness.tensors import each, leaf, randn
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.helium.modeling_helium import HeliumRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import activations_cuda as ac
from activations_cuda.conversion.layers import rms_norm
from activations_cuda.recognition import NORM_DTYPES

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.filterwarnings("error:Mismatch")]

WIDTH, FUSED = 64, "fused RMS norms"
each_kind = each("kind", [LlamaRMSNorm, GemmaRMSNorm, Olmo2RMSNorm, T5LayerNorm])


@pytest.fixture(autouse=True)
def _on_any_device(monkeypatch):
    monkeypatch.setattr(rms_norm, "has_fused_kernel", lambda x: True)


def create_layer(kind, device, dtype=torch.float32):
    layer = kind(WIDTH, eps=1e-3)
    nn.init.normal_(layer.weight, std=0.3)
    return layer.to(device, dtype)


def compute_results(layer, x, dy):
    y = layer(x := leaf(x))
    actual = y, *torch.autograd.grad(y, (x, layer.weight), dy.to(y.dtype))
    return dict(zip(("y", "dx", "dweight"), actual, strict=True))


@each_kind
@each("dtypes", NORM_DTYPES)
def test_fused_norm_is_as_accurate_as_the_original_layer(kind, dtypes, device):
    dtype, stock = dtypes[0], create_layer(kind, device, dtypes[1])
    ours, exact = copy_and_convert(stock), copy.deepcopy(stock).double()
    x, dy = randn(3, 50, WIDTH, dtype=dtype, scale=0.05), randn(3, 50, WIDTH, dtype=dtype)
    actual, expected = compute_results(ours, x, dy), compute_results(stock, x, dy)
    assert_as_accurate(
        actual, expected, compute_results(exact, x.double(), dy), torch.finfo(dtype).eps / 2
    )
    assert actual["y"].dtype == expected["y"].dtype and get_last_step(ours) == {FUSED: 1}
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(pickle.loads(pickle.dumps(ours))(leaf(x)), actual["y"])


@each("name", ["llama", "gemma2", "qwen3", "olmo2"])
@each("precision", ["bfloat16", "autocast"])
def test_step_with_fused_norms_is_as_accurate_as_stock(name, precision, device):
    model = create_causal_model(name).to(
        device, torch.bfloat16 if precision == "bfloat16" else torch.float32
    )

    def loss(model, seed=1):
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "autocast"):
            return compute_model_loss(model, seed)

    ours, exact = copy_and_convert(model), run_steps(copy.deepcopy(model).double())
    eps = torch.finfo(torch.bfloat16).eps / 2
    assert_as_accurate(run_steps(ours, loss), run_steps(model, loss), exact, eps)
    assert get_last_step(ours)[FUSED] >= 5


@each("kind", [HeliumRMSNorm, GemmaRMSNorm])
@each("requires_grad", [True, False])
def test_the_input_and_weight_may_be_overwritten_wherever_they_could_be_before(
    kind, requires_grad, device
):
    def gradient(layer):
        stream = x.clone().requires_grad_(requires_grad).clone()
        stream += layer(stream)
        layer.weight.detach().zero_()
        return torch.autograd.grad(stream.sum(), layer.weight)

    stock, x = create_layer(kind, device, torch.bfloat16), randn(4, WIDTH, dtype=torch.bfloat16)
    torch.testing.assert_close(
        gradient(copy_and_convert(stock)), gradient(stock), rtol=0, atol=2**-4
    )


@each("reentrant", [True, False])
def test_checkpointed_norm_has_same_gradient_and_reports_no_saving(reentrant, device):
    layer, x = create_layer(LlamaRMSNorm, device), randn(4, WIDTH).requires_grad_()
    report = ac.convert(layer)
    (expected,) = torch.autograd.grad(layer(x).sum(), x)
    assert report.saved_bytes == x.nbytes
    y = checkpoint(layer, x, use_reentrant=reentrant)
    assert report.saved_bytes == 0
    y.sum().backward()
    assert torch.equal(x.grad, expected)


#: Each changes a float32 layer or its input in a way that the fused call would not follow.
OTHER_CALLS = {
    "a new eps": lambda layer, x: setattr(layer, "variance_epsilon", 1.0) or x,
    "a narrower weight": lambda layer, x: layer.bfloat16() and x,
    "float64": lambda layer, x: layer.double() and x.double(),
    "strides": lambda layer, x: x.transpose(0, 1),
    "broadcasting": lambda layer, x: x[..., :1].contiguous(),
}


@each("name", OTHER_CALLS)
def test_any_other_call_runs_the_layers_own_code(name, device):
    stock, x = create_layer(LlamaRMSNorm, device), randn(3, 5, WIDTH).requires_grad_()
    ours = copy_and_convert(stock)
    actual, expected = (layer(OTHER_CALLS[name](layer, x)) for layer in (ours, stock))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
    assert not get_last_step(ours)


class Norm(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.weight, self.eps, self.code = nn.Parameter(torch.ones(6)), 1e-6, code

    def forward(self, x):
        return self.code(self, x)


def compute_scale(m, x, dim=-1):
    return (x.float().square().mean(dim, keepdim=True) + m.eps).rsqrt() * m.weight


def normalize_rows(m, x, *dim):
    return (compute_scale(m, x, *dim) * x).type_as(x)


SIMILAR_LAYERS = {
    "eps outside the root": lambda m, x: (
        x.float() / (x.float().square().mean(-1, True).sqrt() + m.eps) * m.weight
    ).type_as(x),
    "not widened": lambda m, x: x * (x.square().mean(-1, True) + m.eps).rsqrt() * m.weight,
    "centred": lambda m, x: (compute_scale(m, x) * (x - x.float().mean(-1, True))).type_as(x),
    "dimension 1": lambda m, x: normalize_rows(m, x, 1),
    "dimension 2": lambda m, x: normalize_rows(m, x, 2),
    "clamped": lambda m, x: normalize_rows(m, x).clamp(max=1e3),
    "detached": lambda m, x: (compute_scale(m, x).detach() * x).type_as(x),
    "in place": lambda m, x: x.mul_(compute_scale(m, x)),
    "left wide": lambda m, x: compute_scale(m, x) * x,
    "narrowed inside": lambda m, x: normalize_rows(m, x.to(torch.float16)).type_as(x),
    "by shape": lambda m, x: normalize_rows(m, x) if x.shape[0] < 99 else x,
    "by mode": lambda m, x: normalize_rows(m, x) * (1 if m.training else 2),
}


def test_different_norm_is_skipped():
    layers = {"plain": normalize_rows, **SIMILAR_LAYERS}
    report = ac.convert(nn.ModuleDict({name: Norm(code) for name, code in layers.items()}))
    assert [row.name for row in report.converted if row.name] == ["plain"]


def test_uninitialized_lazy_layer_is_skipped():
    model = nn.Sequential(nn.LazyLinear(4, bias=False))
    assert [row for row in ac.convert(model).converted if row.name] == []
    assert model(torch.ones(2, 3)).shape == (2, 4)
