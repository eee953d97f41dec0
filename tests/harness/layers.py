"""Every layer, with arguments that are not its defaults, and inputs for it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F

import activations_cuda as ac
from activations_cuda.ops.parametric.catalog import MEMBERS

from . import tensors
from .activations import VARIANTS
from .tensors import label, randint, randn

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)


@dataclass(frozen=True)
class Sample:
    name: str
    options: dict = field(default_factory=dict)
    inputs: Callable = lambda: (randn(2, 4, 6, scale=3),)
    #: For a layer that PyTorch lacks: its result in stock functions, from the layer and inputs.
    stock: Callable | None = None

    def __str__(self):
        options = {k: v for k, v in self.options.items() if isinstance(v, float | int | str)}
        return f"{self.name}({label(options)})"

    def build(self, namespace=ac):
        return getattr(namespace, self.name)(**self.options).to(tensors.DEVICE)


def _pointwise(variant):
    options = dict(zip(variant.entry.defaults, variant.arguments, strict=True))
    options |= {"approximate": "tanh"} if variant.name == "gelu_tanh" else {}
    return Sample(variant.entry.layer, options, stock=lambda layer, x: variant.stock(x))


def _pair():
    return randn(3, 6, scale=3), randn(3, 6, scale=3)


def _classified():
    return randn(7, 5), randint(5, 7)


def _clamped(gate, up):
    gate = gate.clamp(max=1.5)
    return gate * torch.sigmoid(2 * gate) * (up.clamp(-1.5, 1.5) + 1)


def _capped_loss(logits, target):
    logits = 3 * torch.tanh(logits / 3)
    return F.cross_entropy(logits, target) + 0.1 * logits.logsumexp(1).square().mean()


def _log_probs(logits, index):
    return (2 * logits).log_softmax(1).gather(1, index[:, None])[:, 0]


def _reverse_kl(logits, teacher):
    log_p, log_q = (logits / 2).log_softmax(1), (teacher.detach() / 2).log_softmax(1)
    return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)


_LOSS = {"weight": torch.arange(1.0, 6), "ignore_index": 1, "label_smoothing": 0.1}
_HEAD = {"in_features": 5, "num_classes": 5, "bias": True}
_BLOCK = {"in_features": 6, "hidden_features": 10, "out_features": 3}

_STOCK_OPTIONS = [
    *(_pointwise(variant) for variant in VARIANTS if variant.name != "step"),
    Sample("PReLU", {"num_parameters": 4, "init": 0.1}),
    Sample("Softmax", {"dim": 1}),
    Sample("LogSoftmax", {"dim": -1}),
    Sample("Softmax2d"),
    Sample("Softmin", {"dim": 1}),
    Sample("RReLU", {"lower": 0.25, "upper": 0.25}),
    Sample("GLU", {"dim": 1}),
    Sample("CrossEntropyLoss", {}, _classified),
    Sample("BCEWithLogitsLoss", {"pos_weight": torch.arange(1.0, 7)}, _pair),
    Sample("CrossEntropyLoss", {**_LOSS, "reduction": "none"}, _classified),
    Sample("LinearCrossEntropyLoss", {**_HEAD, **_LOSS, "reduction": "sum"}, _classified),
]
_OUR_OPTIONS = [
    Sample(
        "Snake",
        {"channels": 4, "alpha": 2.0, "beta": 0.5},
        stock=lambda m, x: x + (m.alpha[:, None] * x).sin() ** 2 / (m.beta[:, None] + 1e-9),
    ),
    Sample("CustomActivation", {"function": torch.sin}, stock=lambda _, x: x.sin()),
    Sample("XIELU", {"beta": 0.25}, stock=lambda m, x: MEMBERS["xielu"].stock(x, *m.arguments())),
    Sample(
        "DynamicTanh", {"features": 6}, stock=lambda m, x: m.weight * (m.alpha * x).tanh() + m.bias
    ),
    Sample(
        "Step", {"surrogate": "tanh"}, stock=lambda _, x: (x > 0) + (x.tanh() - x.tanh().detach())
    ),
    Sample(
        "MaskedSoftmax",
        {"scale": 0.5, "causal": True},
        _pair,
        lambda _, x, mask: (x / 2 + mask + torch.ones_like(x).tril().log()).softmax(-1),
    ),
    Sample("Gated", {"activation": ac.ELU(0.5)}, _pair, lambda _, x, up: F.elu(x, 0.5) * up),
    Sample("SwiGLU", {}, _pair, lambda _, x, up: F.silu(x) * up),
    Sample(
        "SwiGLU",
        {"alpha": 2.0, "limit": 1.5, "up_offset": 1.0},
        _pair,
        lambda _, *xs: _clamped(*xs),
    ),
    Sample(
        "GeGLU", {"approximate": "tanh"}, _pair, lambda _, x, up: F.gelu(x, approximate="tanh") * up
    ),
    Sample("ReGLU", stock=lambda _, x: F.relu(x[..., :3]) * x[..., 3:]),
    Sample(
        "BiasActivation",
        {"features": 6, "activation": "mish"},
        stock=lambda layer, x: F.mish(x + layer.bias),
    ),
    Sample("MLP", _BLOCK, stock=lambda mlp, x: mlp.down_proj(F.gelu(mlp.up_proj(x)))),
    Sample(
        "GatedMLP",
        _BLOCK,
        stock=lambda mlp, x: mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x)),
    ),
    Sample(
        "CrossEntropyLoss",
        {"softcap": 3.0, "z_loss": 0.1},
        _classified,
        lambda _, x, target: _capped_loss(x, target),
    ),
    Sample(
        "LinearCrossEntropyLoss",
        {**_HEAD, "logit_scale": 2.0, "softcap": 3.0, "z_loss": 0.1},
        _classified,
        lambda head, x, target: _capped_loss(2 * head.linear(x), target),
    ),
    Sample("TokenLogProbs", {"logit_scale": 2.0}, _classified, lambda _, *xs: _log_probs(*xs)),
    Sample(
        "LinearTokenLogProbs",
        {**_HEAD, "logit_scale": 2.0},
        _classified,
        lambda head, x, index: _log_probs(head.linear(x), index),
    ),
    Sample(
        "DistillationLoss",
        {"beta": 1.0, "temperature": 2.0},
        _pair,
        lambda _, *xs: _reverse_kl(*xs),
    ),
    Sample(
        "LinearDistillationLoss",
        {**_HEAD, "beta": 1.0, "temperature": 2.0},
        lambda: (randn(7, 5), randn(7, 3), randn(5, 3)),
        lambda head, x, *teacher: _reverse_kl(head.linear(x), F.linear(*teacher)),
    ),
]
LAYERS = _STOCK_OPTIONS + _OUR_OPTIONS
#: Those that this release of PyTorch can build too.
DROP_IN = [sample for sample in _STOCK_OPTIONS if hasattr(torch.nn, sample.name)]
