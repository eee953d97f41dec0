"""Functions with the names and arguments of `torch.nn.functional`, and their fusions."""

import sys

from ..ops.bias_activation.functional import bias_activation
from ..ops.binary_cross_entropy.functional import binary_cross_entropy_with_logits
from ..ops.cross_entropy.functional import cross_entropy, linear_cross_entropy
from ..ops.distillation.functional import distillation_loss, linear_distillation_loss
from ..ops.gated.functional import activation_linear, gated, geglu, glu, reglu, swiglu
from ..ops.log_probs.functional import linear_token_log_probs, token_log_probs
from ..ops.parametric.functional import activate_learned as activate_learned
from ..ops.parametric.functional import dynamic_tanh, prelu, snake, xielu
from ..ops.pointwise.functional import activate as activate
from ..ops.pointwise.functional import (
    celu,
    derivative,
    elu,
    gelu,
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    logsigmoid,
    mish,
    quick_gelu,
    relu,
    relu6,
    rrelu,
    selu,
    sigmoid,
    silu,
    softplus,
    softshrink,
    softsign,
    squared_relu,
    step,
    swish,
    tanh,
    tanhshrink,
    threshold,
)
from ..ops.softmax.functional import log_softmax, masked_softmax, softmax, softmin

__all__ = [
    "activation_linear",
    "bias_activation",
    "binary_cross_entropy_with_logits",
    "celu",
    "cross_entropy",
    "derivative",
    "distillation_loss",
    "dynamic_tanh",
    "elu",
    "gated",
    "geglu",
    "gelu",
    "glu",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_token_log_probs",
    "log_softmax",
    "logsigmoid",
    "masked_softmax",
    "mish",
    "prelu",
    "quick_gelu",
    "reglu",
    "relu",
    "relu6",
    "rrelu",
    "selu",
    "sigmoid",
    "silu",
    "snake",
    "softmax",
    "softmin",
    "softplus",
    "softshrink",
    "softsign",
    "squared_relu",
    "step",
    "swiglu",
    "swish",
    "tanh",
    "tanhshrink",
    "threshold",
    "token_log_probs",
    "xielu",
]

# A pickled layer that holds a function, as `TransformerEncoderLayer` and fx graphs do, names the
# function's module. Formats 1 and 2 have these.
_PICKLED_MODULES = (
    "binary_loss distillation fused learned linear_loss log_probs loss pointwise rows"
)
sys.modules.update({f"{__name__}.{n}": sys.modules[__name__] for n in _PICKLED_MODULES.split()})
