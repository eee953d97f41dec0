"""What can be benchmarked: each op in stock PyTorch, as our function and as our layer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import activations_cuda as ac
import activations_cuda.functional as AF
from activations_cuda.ops.parametric.catalog import MEMBERS
from activations_cuda.ops.pointwise import catalog

Function = Callable[..., Tensor]

DROPOUT = 0.1
ATTENTION_SCALE = 0.125
SMOOTHING = 0.1
SOFTCAP = 30.0
TOP_K = 32
#: A sampler's top k and temperature, for the heads with a support.
SUPPORT_SIZE, TEMPERATURE = 50, 0.8
LINEAR_FAMILIES = ("activation_linear", "linear_cross_entropy", "linear_heads", "sampler_heads")


@dataclass(frozen=True)
class Operation:
    name: str
    family: str
    stock: Function
    ours: Function
    #: From the op's parameters to our layer, holding them.
    layer: Callable[..., nn.Module] | None
    #: The arguments after the input, as keys of `inputs.OPERANDS`.
    operands: tuple[str, ...] = ()
    #: Whether the shape is an NCHW map and not a matrix.
    image: bool = False
    #: The stock function and ours that overwrite their input, and the layer that does.
    in_place: tuple[Function, Function, Callable[[], nn.Module]] | None = None
    #: Whether backward must read a tensor of the input's size, besides the upstream gradient.
    rereads: bool = True
    #: Whether each call draws a dropout mask.
    random: bool = False


def _bind_parameters(layer: nn.Module, name: str) -> Callable[[nn.Parameter], nn.Module]:
    def build_layer(parameter: nn.Parameter) -> nn.Module:
        owner, _, attribute = name.rpartition(".")
        setattr(layer.get_submodule(owner), attribute, parameter)
        return layer

    return build_layer


def _make_pointwise(entry: catalog.Entry) -> Operation:
    name = entry.name
    if entry.learned:
        layer = _bind_parameters(getattr(ac, entry.layer)(), "weight")
        return Operation(name, "pointwise", getattr(F, name), getattr(AF, name), layer, ("slope",))
    options = {"approximate": "tanh"} if name == "gelu_tanh" else {}
    options |= entry.defaults if name == "threshold" else {}
    ours = partial(getattr(AF, name.removesuffix("_tanh")), **options)
    layer = partial(getattr(ac, entry.layer), **options)
    arguments = tuple(entry.defaults.values())
    in_place = None
    if entry.inplace:
        in_place = tuple(
            partial(call, inplace=True)
            for call in (partial(getattr(F, name), **options), ours, layer)
        )
    return Operation(
        name,
        "pointwise",
        lambda x: entry.stock(x, *arguments),
        ours,
        layer,
        in_place=in_place,
        rereads=entry.saves in ("input", "output"),
    )


def _make_softmax(name: str, function: str, layer: type[nn.Module], dim: int) -> Operation:
    stock, ours = (partial(getattr(module, function), dim=dim) for module in (F, AF))
    return Operation(name, "softmax", stock, ours, partial(layer, dim), image=dim == 1)


def _masked_softmax(name: str, operand: str, causal: bool) -> Operation:
    """Stock is given the causal mask ready made, and ours needs none."""
    options = {"scale": ATTENTION_SCALE, "causal": causal}

    def layer() -> Function:
        module = ac.MaskedSoftmax(**options)
        return lambda x, keep: module(x, None if causal else keep)

    return Operation(
        name,
        "softmax",
        lambda x, keep: torch.where(keep, x * ATTENTION_SCALE, -torch.inf).softmax(-1),
        lambda x, keep: AF.masked_softmax(x, None if causal else keep, **options),
        layer,
        (operand,),
    )


def _softmax_with_sink(x: Tensor, sink: Tensor) -> Tensor:
    """As gpt-oss writes it."""
    logits = torch.cat([x, sink[:, None, None].expand(*x.shape[:-1], 1)], -1)
    return logits.softmax(-1)[..., :-1]


def _make_loss(name: str, image: bool = False, **options: float) -> Operation:
    def stock(x: Tensor, labels: Tensor) -> Tensor:
        if cap := options.get("softcap"):
            x = cap * torch.tanh(x / cap)
        return F.cross_entropy(x, labels, label_smoothing=options.get("label_smoothing", 0.0))

    ours, layer = partial(AF.cross_entropy, **options), partial(ac.CrossEntropyLoss, **options)
    return Operation(name, "cross_entropy", stock, ours, layer, ("labels",), image)


def _stock(activation: str) -> Function:
    return catalog.TABLE[activation].stock


def _make_gated(name: str, activation: str) -> Operation:
    function = _stock(activation)
    ours, layer = partial(AF.gated, activation=activation), partial(ac.Gated, activation)
    return Operation(name, "gated", lambda gate, up: function(gate) * up, ours, layer, ("up",))


def _packed_swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def _make_bias_activation(name: str, activation: str, dropout: float) -> Operation:
    function, options = _stock(activation), {"activation": activation, "dropout": dropout}
    return Operation(
        name,
        "bias_dropout",
        lambda x, bias: F.dropout(function(x + bias), dropout),
        partial(AF.bias_activation, **options),
        _bind_parameters(ac.BiasActivation(1, **options), "bias"),
        ("bias",),
        random=dropout > 0,
    )


def _activation_linear(activation: str) -> Operation:
    function = _stock(activation)
    return Operation(
        f"{activation}_linear",
        "activation_linear",
        lambda x, weight: F.linear(function(x), weight),
        partial(AF.activation_linear, activation=activation),
        None,
        ("weight",),
    )


def _linear_loss(name: str, reduction: str) -> Operation:
    def layer(weight: nn.Parameter) -> nn.Module:
        classes, features = weight.shape
        module = ac.LinearCrossEntropyLoss(features, classes, reduction=reduction, device="meta")
        return _bind_parameters(module, "linear.weight")(weight)

    return Operation(
        name,
        "linear_cross_entropy",
        lambda x, weight, labels: F.cross_entropy(F.linear(x, weight), labels, reduction=reduction),
        partial(AF.linear_cross_entropy, reduction=reduction),
        layer,
        ("weight", "output_labels"),
    )


def _log_softmax(x: Tensor) -> Tensor:
    """In float32 at least, as trainers take it."""
    return x.log_softmax(-1, dtype=torch.promote_types(x.dtype, torch.float32))


def _log_probs(name: str, ids: str, entropy: bool = False) -> Operation:
    def stock(x: Tensor, index: Tensor) -> Tensor:
        log_p = _log_softmax(x)
        result = log_p.gather(1, index.view(len(x), -1)).view(index.shape)
        return result - (log_p.exp() * log_p).sum(1) if entropy else result

    def summed(function: Function) -> Function:
        return (lambda *inputs: torch.add(*function(*inputs))) if entropy else function

    ours = summed(partial(AF.token_log_probs, return_entropy=entropy))
    layer = partial(summed, ac.TokenLogProbs(return_entropy=entropy))
    return Operation(name, "token_log_probs", stock, ours, layer, (ids,))


def _distillation(name: str, beta: float) -> Operation:
    def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
        return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)

    def stock(x: Tensor, teacher: Tensor) -> Tensor:
        s, t = _log_softmax(x), _log_softmax(teacher)
        if beta in (0, 1):
            return kl(s, t) if beta else kl(t, s)
        m = torch.logaddexp(t + math.log(beta), s + math.log(1 - beta))
        return beta * kl(t, m) + (1 - beta) * kl(s, m)

    ours, layer = partial(AF.distillation_loss, beta=beta), partial(ac.DistillationLoss, beta=beta)
    return Operation(name, "distillation", stock, ours, layer, ("teacher",))


def _linear_log_probs(from_logits: Operation, weight: str) -> Operation:
    entropy = from_logits.name.endswith("entropy")

    def ours(*inputs: Tensor) -> Tensor:
        result = AF.linear_token_log_probs(*inputs, return_entropy=entropy)
        return torch.add(*result) if entropy else result

    return Operation(
        f"linear_{from_logits.name}" + ("_frozen" if weight == "frozen_weight" else ""),
        "linear_heads",
        lambda x, weight, index: from_logits.stock(F.linear(x, weight), index),
        ours,
        None,
        (weight, "output_labels"),
    )


def _create_support_head(name: str, weight: str) -> Operation:
    """Each token's label is its first support id. Stock gathers the weight's rows."""

    def stock(x: Tensor, weight: Tensor, support_ids: Tensor) -> Tensor:
        logits = (x[:, None] @ F.embedding(support_ids, weight).mT)[:, 0]
        return _log_softmax(logits / TEMPERATURE)[:, 0]

    def ours(x: Tensor, weight: Tensor, support_ids: Tensor) -> Tensor:
        return AF.linear_token_log_probs(
            x, weight, support_ids[:, 0], support_ids=support_ids, logit_scale=1 / TEMPERATURE
        )

    return Operation(name, "sampler_heads", stock, ours, None, (weight, "support_ids"))


def _create_temperature_head() -> Operation:
    def stock(x: Tensor, weight: Tensor, index: Tensor, scales: Tensor) -> Tensor:
        return _LOG_PROBS[0].stock(F.linear(x, weight) * scales[:, None], index)

    def ours(x: Tensor, weight: Tensor, index: Tensor, scales: Tensor) -> Tensor:
        return AF.linear_token_log_probs(x, weight, index, logit_scale=scales)

    operands = "frozen_weight", "output_labels", "token_scales"
    return Operation("linear_token_scales_frozen", "sampler_heads", stock, ours, None, operands)


def _create_float32_logits_head() -> Operation:
    def stock(x: Tensor, weight: Tensor, index: Tensor) -> Tensor:
        return _LOG_PROBS[0].stock(F.linear(x.float(), weight.float()), index)

    ours = partial(AF.linear_token_log_probs, logits_dtype=torch.float32)
    operands = "frozen_weight", "output_labels"
    return Operation("linear_float32_logits_frozen", "sampler_heads", stock, ours, None, operands)


def _linear_distillation(name: str, weight: str) -> Operation:
    divergence = _distillation(name, 0.0).stock
    return Operation(
        name,
        "linear_heads",
        lambda x, weight, *teacher: divergence(F.linear(x, weight), F.linear(*teacher)),
        AF.linear_distillation_loss,
        None,
        (weight, "teacher", "teacher_weight"),
    )


_LOG_PROBS = _log_probs("log_probs", "labels"), _log_probs("log_probs_entropy", "labels", True)

#: Each op with a support, and the op that scores all classes with the same operands.
DENSE_OPS = {
    "linear_support": "linear_log_probs",
    "linear_support_frozen": "linear_log_probs_frozen",
}

#: The reduction of each op of the linear_cross_entropy family.
REDUCTIONS = {"linear_cross_entropy": "mean", "linear_cross_entropy_none": "none"}


def _make_parametric(name: str, *operands: str) -> Operation:
    member = MEMBERS[name]
    constants = [*member.defaults.values()][member.learned :]

    def stock(x: Tensor, *parameters: Tensor) -> Tensor:
        shaped = [member.broadcast(parameter, x) for parameter in parameters]
        return member.stock(x, *shaped, *[x.new_full((), constant) for constant in constants])

    ours = getattr(AF, name)
    return Operation(f"learned_{name}", "learned", stock, ours, None, operands, name == "snake")


_OPERATIONS = (
    _make_parametric("snake", "frequencies", "frequencies"),
    _make_parametric("xielu", "slope", "slope"),
    _make_parametric("dynamic_tanh", "slope", "bias", "bias"),
    _make_parametric("swish", "slope"),
    *map(_make_pointwise, catalog.TABLE.values()),
    Operation(
        "prelu_channels",
        "pointwise",
        F.prelu,
        AF.prelu,
        _bind_parameters(ac.PReLU(), "weight"),
        ("slopes",),
        image=True,
    ),
    Operation("rrelu", "pointwise", F.rrelu, AF.rrelu, lambda: ac.RReLU().eval(), rereads=False),
    _make_softmax("softmax", "softmax", ac.Softmax, -1),
    _make_softmax("softmax_dim0", "softmax", ac.Softmax, 0),
    _make_softmax("log_softmax", "log_softmax", ac.LogSoftmax, -1),
    _make_softmax("softmin", "softmin", ac.Softmin, -1),
    _make_softmax("softmax_channels", "softmax", ac.Softmax, 1),
    _make_softmax("softmax_dim0", "softmax", ac.Softmax, 0),
    _masked_softmax("masked_softmax", "padding", causal=False),
    _masked_softmax("causal_softmax", "triangle", causal=True),
    Operation(
        "softmax_sink",
        "softmax",
        _softmax_with_sink,
        lambda x, sink: AF.masked_softmax(x, sink=sink),
        None,
        ("slopes",),
        image=True,
    ),
    _make_loss("cross_entropy"),
    _make_loss("cross_entropy_smoothed", label_smoothing=SMOOTHING),
    _make_loss("cross_entropy_softcap", softcap=SOFTCAP),
    _make_loss("cross_entropy_channels", image=True),
    Operation(
        "binary_loss",
        "pointwise",
        F.binary_cross_entropy_with_logits,
        AF.binary_cross_entropy_with_logits,
        ac.BCEWithLogitsLoss,
        ("probabilities",),
    ),
    _make_gated("swiglu", "silu"),
    _make_gated("geglu", "gelu"),
    _make_gated("geglu_tanh", "gelu_tanh"),
    _make_gated("reglu", "relu"),
    Operation("swiglu_packed", "gated", _packed_swiglu, AF.swiglu, ac.SwiGLU),
    Operation("glu", "gated", F.glu, AF.glu, ac.GLU),
    _make_bias_activation("bias_gelu_dropout", "gelu", DROPOUT),
    _make_bias_activation("bias_relu_dropout", "relu", DROPOUT),
    _make_bias_activation("bias_gelu", "gelu", 0.0),
    *map(_activation_linear, ("gelu", "silu", "relu", "squared_relu")),
    Operation(
        "swiglu_linear",
        "activation_linear",
        lambda gate, up, weight: F.linear(F.silu(gate) * up, weight),
        lambda gate, up, weight: AF.activation_linear(gate, weight, activation="silu", up=up),
        None,
        ("up", "weight"),
    ),
    *(_linear_loss(name, reduction) for name, reduction in REDUCTIONS.items()),
    *_LOG_PROBS,
    _log_probs("log_probs_top_k", "top_k"),
    _distillation("forward_kl", 0.0),
    _distillation("reverse_kl", 1.0),
    _distillation("jensen_shannon", 0.5),
    *(_linear_log_probs(op, weight) for op in _LOG_PROBS for weight in ("weight", "frozen_weight")),
    _linear_distillation("linear_distillation", "weight"),
    _linear_distillation("linear_distillation_frozen", "frozen_weight"),
    _create_support_head("linear_support", "weight"),
    _create_support_head("linear_support_frozen", "frozen_weight"),
    _create_temperature_head(),
    _create_float32_logits_head(),
)

OPERATIONS = {operation.name: operation for operation in _OPERATIONS}
FAMILIES: dict[str, list[str]] = {}
for _operation in _OPERATIONS:
    FAMILIES.setdefault(_operation.family, []).append(_operation.name)
