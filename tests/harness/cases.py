"""Each function beside the same thing in stock PyTorch, for the promises that they all share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

import activations_cuda.functional as AF
from activations_cuda.ops.parametric.catalog import MEMBERS

from .activations import DEFAULTS
from .tensors import rand, randint, randn


@dataclass(frozen=True)
class Case:
    name: str
    ours: Callable
    stock: Callable
    #: From the first input to the others.
    others: Callable = lambda x: ()
    #: Whether each element of the result, and of the first input's gradient, is computed alone.
    elementwise: bool = False
    #: Whether `stock` is one PyTorch function, whose strides and dtypes we must match.
    drop_in: bool = False

    def __str__(self):
        return self.name

    def inputs(self, shape=(2, 3, 4), dtype=torch.float32):
        """`shape` has two dimensions or more, and ends in an even size."""
        x = randn(*shape, dtype=dtype, scale=2)
        return x, *self.others(x)

    def upstream(self, inputs):
        y = self.ours(*inputs)
        return randn(*y.shape, dtype=y.dtype)


def _like(x, *shape):
    return randn(*(shape or x.shape), dtype=x.dtype)


def _labels(classes, *shape):
    target = randint(classes, *shape)
    target.view(-1)[1::4] = -100
    return target


def _class_labels(x):
    return (_labels(x.shape[1], x.shape[0], *x.shape[2:]),)


def _linear(x):
    return _like(x, 5, x.shape[-1]) / math.sqrt(x.shape[-1] or 1), _like(x, 5)


def _head(x):
    return *_linear(x), _labels(5, *x.shape[:-1])


def _causal_softmax(x, mask):
    keeps = mask & (torch.ones_like(x).tril() > 0)
    return torch.where(keeps, x * 0.5, -math.inf).softmax(-1)


def _mask_keeping_the_first(x):
    mask = rand(*x.shape[1:]) < 0.8
    mask[..., :1] = True
    return (mask,)


def _capped_loss(x, target):
    x = 4 * torch.tanh(x / 4)
    loss = F.cross_entropy(x, target, reduction="none", label_smoothing=0.1)
    return loss + 0.01 * x.logsumexp(1).square() * (target != -100)


_CAPPED = {"reduction": "none", "label_smoothing": 0.1, "softcap": 4.0, "z_loss": 0.01}


def _top_ids(x):
    return (_labels(x.shape[-1] or 1, *x.shape[:-1], 2),)


def _joined(x, log_probs, entropy):
    return torch.cat([log_probs, entropy.unsqueeze(-1)], -1).to(x.dtype)


def _log_softmax(x):
    return x.log_softmax(-1, dtype=torch.promote_types(x.dtype, torch.float32))


def _log_probs(x, index):
    log_p = _log_softmax(x)
    entropy = -(log_p.exp() * log_p).sum(-1) * (index >= 0).any(-1)
    return _joined(x, log_p.gather(-1, index.clamp(min=0)) * (index >= 0), entropy)


def _jensen_shannon(x, teacher):
    sides = _log_softmax(x), _log_softmax(teacher)
    mixture = torch.logaddexp(*sides) - math.log(2)
    return sum((log_p.exp() * (log_p - mixture)).sum(-1) for log_p in sides) / 2


def _teacher(*shape):
    """Integers, so that no test expects them to have a gradient."""
    return (randint(5, *shape) - 2).to(torch.int8)


def _taught(function, students):
    """`function`, with a teacher's tensors after the first few, all in the first one's dtype."""

    def call(*inputs):
        dtype = inputs[0].dtype
        return function(*inputs[:students], *[x.to(dtype) for x in inputs[students:]]).to(dtype)

    return call


def _gpt_oss(x):
    gate, up = x[..., ::2].clamp(max=2), x[..., 1::2].clamp(-2, 2)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def _both(name, function, *arguments, **options):
    """A function that PyTorch has, called with these arguments after the inputs."""

    def on(namespace):
        return lambda *inputs: getattr(namespace, function)(*inputs, *arguments)

    return Case(name, on(AF), on(F), drop_in=True, **options)


def _learned(name):
    """Parameters for each channel. They keep clear of zero, which Snake divides by."""
    member = MEMBERS[name]
    constants = [*member.defaults.values()][member.learned :]

    def stock(x, *parameters):
        shaped = [member.broadcast(p, x) for p in parameters]
        return member.stock(x, *shaped, *[x.new_full((), c) for c in constants])

    def others(x):
        return [rand(x.shape[member.dim], dtype=x.dtype) + 0.5 for _ in range(member.learned)]

    return Case(f"learned_{name}", getattr(AF, name), stock, others, elementwise=True)


POINTWISE = [
    *map(_learned, ("snake", "xielu", "dynamic_tanh", "swish")),
    *(
        Case(v.name, v, v.stock, elementwise=True, drop_in=hasattr(torch.nn, v.entry.layer))
        for v in DEFAULTS
        if v.name not in ("prelu", "step")
    ),
    Case("step", AF.step, lambda x: x.sign().relu(), elementwise=True),
    _both("prelu", "prelu", others=lambda x: (_like(x, x.shape[1]),), elementwise=True),
    Case(
        "derivative",
        partial(AF.derivative, activation="softplus"),
        torch.sigmoid,
        elementwise=True,
    ),
]
ROWS = [
    _both("softmax", "softmax", -1),
    _both("softmax_inner", "softmax", 1),
    _both("softmin", "softmin", 1),
    _both("log_softmax", "log_softmax", -1),
    _both("log_softmax_first", "log_softmax", 0),
    Case(
        "masked_softmax_causal",
        partial(AF.masked_softmax, scale=0.5, causal=True),
        _causal_softmax,
        _mask_keeping_the_first,
    ),
    Case(
        "masked_softmax_additive",
        AF.masked_softmax,
        lambda x, mask: (x + mask).softmax(-1),
        lambda x: (_like(x, *x.shape[1:]),),
    ),
    _both("cross_entropy", "cross_entropy", others=_class_labels),
    Case("cross_entropy_capped", partial(AF.cross_entropy, **_CAPPED), _capped_loss, _class_labels),
    Case(
        "cross_entropy_soft",
        lambda x, target, weight: AF.cross_entropy(x, target.detach(), weight.detach()),
        lambda x, target, weight: F.cross_entropy(x, target.detach(), weight.detach()),
        lambda x: (rand(*x.shape, dtype=x.dtype), rand(x.shape[1], dtype=x.dtype)),
    ),
    Case(
        "binary_loss",
        _taught(lambda x, y: AF.binary_cross_entropy_with_logits(x, y.sigmoid()), 1),
        _taught(lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()), 1),
        lambda x: (_teacher(*x.shape),),
    ),
    Case(
        "token_log_probs",
        lambda x, index: _joined(x, *AF.token_log_probs(x, index, return_entropy=True)),
        _log_probs,
        _top_ids,
    ),
    Case(
        "distillation_loss",
        _taught(partial(AF.distillation_loss, beta=0.5, reduction="none"), 1),
        _taught(_jensen_shannon, 1),
        lambda x: (_teacher(*x.shape),),
    ),
]
FUSED = [
    _both("glu", "glu", elementwise=True),
    Case("swiglu", AF.swiglu, lambda x, up: F.silu(x) * up, lambda x: (_like(x),), True),
    Case(
        "geglu_packed",
        AF.geglu,
        lambda x: F.gelu(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :],
        elementwise=True,
    ),
    Case(
        "swiglu_gpt_oss",
        partial(AF.swiglu, alpha=1.702, limit=2.0, up_offset=1.0, interleaved=True),
        _gpt_oss,
        elementwise=True,
    ),
    Case(
        "bias_activation",
        partial(AF.bias_activation, activation="gelu"),
        lambda x, bias: F.gelu(x + bias),
        lambda x: (_like(x, x.shape[-1]),),
        elementwise=True,
    ),
    Case(
        "activation_linear",
        partial(AF.activation_linear, activation="gelu"),
        lambda x, weight, bias: F.linear(F.gelu(x), weight, bias),
        _linear,
    ),
    Case(
        "activation_linear_gated",
        lambda x, up, weight: AF.activation_linear(x, weight, activation="silu", up=up),
        lambda x, up, weight: F.linear(F.silu(x) * up, weight),
        lambda x: (_like(x), _linear(x)[0]),
    ),
    Case(
        "linear_cross_entropy",
        lambda x, w, b, target: AF.linear_cross_entropy(x, w, target, linear_bias=b),
        lambda x, w, b, target: F.cross_entropy(F.linear(x, w, b).movedim(-1, 1), target),
        _head,
    ),
    Case(
        "linear_cross_entropy_capped",
        lambda x, w, b, target: AF.linear_cross_entropy(x, w, target, linear_bias=b, **_CAPPED),
        lambda x, w, b, target: _capped_loss(F.linear(x, w, b).movedim(-1, 1), target),
        _head,
    ),
    Case(
        "linear_token_log_probs",
        lambda x, w, b, index: _joined(
            x, *AF.linear_token_log_probs(x, w, index, linear_bias=b, return_entropy=True)
        ),
        lambda x, w, b, index: _log_probs(F.linear(x, w, b), index).to(x.dtype),
        lambda x: (*_linear(x), _labels(5, *x.shape[:-1], 2)),
    ),
    Case(
        "linear_distillation_loss",
        _taught(partial(AF.linear_distillation_loss, beta=0.5), 2),
        _taught(lambda x, w, *rest: _jensen_shannon(F.linear(x, w), F.linear(*rest)).mean(), 2),
        lambda x: (_linear(x)[0], _teacher(*x.shape[:-1], 2), _teacher(5, 2)),
    ),
]
CASES = [*POINTWISE, *ROWS, *FUSED]
CASE = {case.name: case for case in CASES}
#: One case for each kernel loop and each way of saving. The rest differ only in their formula.
LOOPS = [
    *(
        CASE[name]
        for name in ("gelu", "relu", "leaky_relu", "step", "prelu", "learned_dynamic_tanh")
    ),
    *ROWS,
    *FUSED,
]
