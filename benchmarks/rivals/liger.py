"""Liger-Kernel's Triton kernels."""

from functools import partial
from typing import Any
from unittest import mock

from torch import nn

from ..case import Case
from ..inputs import make_inputs
from ..operations import SMOOTHING, SOFTCAP
from .contender import NO_SUCH_OP, Contender, Differentiable, gpu_library, require

_FUNCTIONS = {
    "squared_relu": ("liger_relu_squared", {}),
    "softmax": ("liger_softmax", {}),
    "cross_entropy": ("liger_cross_entropy", {}),
    "cross_entropy_smoothed": ("liger_cross_entropy", {"label_smoothing": SMOOTHING}),
    "cross_entropy_softcap": ("liger_cross_entropy", {"softcap": SOFTCAP}),
    "swiglu": ("liger_swiglu", {}),
    "geglu_tanh": ("liger_geglu", {}),
    "linear_cross_entropy": ("liger_fused_linear_cross_entropy", {}),
}


def adapt(case: Case) -> Contender:
    require(case.op in _FUNCTIONS, NO_SUCH_OP)
    library = gpu_library(case, "liger_kernel.transformers.functional", "liger-kernel")
    name, options = _FUNCTIONS[case.op]
    require(hasattr(library, name), f"this release has no {name}")
    # It writes gradients over its inputs, which the other rivals share.
    inputs = make_inputs(case)
    inputs = inputs._replace(activations=tuple(x.clone() for x in inputs.activations))
    return Differentiable(case, partial(getattr(library, name), **options), inputs)


def supports_model(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "model_type", None) == "llama"


def patch_model(model: nn.Module) -> None:
    """Apply Liger's patch to one Llama, and undo its changes to transformers' globals."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    llama = model.get_base_model() if hasattr(model, "peft_config") else model
    original_globals = dict(vars(modeling_llama))
    apply_liger_kernel_to_llama(model=llama, fused_linear_cross_entropy=hasattr(llama, "lm_head"))
    vars(modeling_llama).update(original_globals)


def patch_rotary_embedding() -> Any:
    """A decorator for a step. The rotary embedding is a global that the other rivals share."""
    from liger_kernel.transformers import liger_rotary_pos_emb

    target = "transformers.models.llama.modeling_llama.apply_rotary_pos_emb"
    return mock.patch(target, liger_rotary_pos_emb)
