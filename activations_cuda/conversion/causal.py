"""The loss of transformers' causal language models, without its float32 copy of the logits."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import functional as AF
from . import policy
from .lazy_logits import LazyLogits
from .migration import migrate_forward

# The name of a model's `forward` with a fused loss, in pickles of format 1.
HeadForward = migrate_forward


def _get_stock_loss() -> Any:
    return getattr(sys.modules.get("transformers.loss.loss_utils"), "ForCausalLMLoss", None)


def causal_lm_loss(
    logits: Tensor,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """`ForCausalLMLoss` of transformers on our kernels. Pickles refer to it by this name."""
    if not (isinstance(logits, LazyLogits) or policy.has_kernels(logits)):
        arguments = (labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
        return _get_stock_loss()(logits, *arguments, **kwargs)
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    logits, target = logits.reshape(-1, vocab_size), shift_labels.reshape(-1).to(logits.device)
    if logits.requires_grad and torch.is_grad_enabled():
        logits = logits.clone()  # Stock does not save the logits, so the caller may modify them.
    reduction = "mean" if num_items_in_batch is None else "sum"
    loss = AF.cross_entropy(
        logits, target, ignore_index=ignore_index, reduction=reduction, dtype=torch.float32
    )
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _matches_stock_loss() -> bool:
    """Whether this release of transformers computes the same loss as `causal_lm_loss`."""
    with torch.device("cpu"):
        logits = torch.arange(24, dtype=torch.float32).sin().reshape(2, 3, 4)
        labels = torch.tensor([[0, 1, -100], [3, 2, 1]])
    shifted = labels[:, 1:].flatten()
    total = F.cross_entropy(logits[:, :-1].flatten(0, 1), shifted, reduction="sum")
    losses = [_get_stock_loss()(logits, labels, 4, num_items_in_batch=count) for count in (None, 5)]
    return torch.allclose(losses[0], total / 3) and torch.allclose(losses[1], total / 5)


def has_causal_loss(model: Any) -> bool:
    """Whether this is a decoder of transformers, whose `loss_function` is the causal one."""
    model_class = type(model)
    return (
        hasattr(model_class, "loss_function")
        and hasattr(model_class, "generate")
        and not model.config.is_encoder_decoder
        and model.loss_function in (_get_stock_loss(), causal_lm_loss)
        and _matches_stock_loss()
    )


def install_loss(model: Any) -> None:
    model.loss_function = causal_lm_loss


def remove_loss(module: nn.Module) -> None:
    if vars(module).get("_loss_function") is causal_lm_loss:
        del vars(module)["_loss_function"]
