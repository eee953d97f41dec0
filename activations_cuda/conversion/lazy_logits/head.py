"""The call of an output layer under `fuse_loss`."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from ...dispatch import backends
from ...dispatch.modes import is_transformed
from ...options import FLOATS
from .. import torch_private
from ..policy import get_autocast_dtype, is_builtin_tensor
from ..report import StepStatistics
from .expression import Expression
from .tensor import LazyLogits, LazyLogitsState
from .weight import WeightSnapshot, needs_copy

# Without gradients, logits are usually read, and a snapshot costs extra passes over the weight.
# This many tokens, on a CPU and on other devices, make that cost small beside the matmul.
_MIN_INFERENCE_TOKENS = 64, 1024


def _get_matmul_dtype(x: Tensor) -> torch.dtype:
    return get_autocast_dtype(x) or x.dtype


def _is_large_enough(x: Tensor, copy_itemsize: int) -> bool:
    """Whether deferring the logits of `x` is worth a weight copy of `copy_itemsize`, or of none."""
    if backends.is_backend_forced():
        return True
    token_count = x.numel() // x.shape[-1]
    if token_count * _get_matmul_dtype(x).itemsize < x.shape[-1] * copy_itemsize:
        return False
    min_tokens = _MIN_INFERENCE_TOKENS[0 if x.is_cpu else 1]
    return torch.is_grad_enabled() or (x.shape[-2] > 1 and token_count >= min_tokens)


def _supports_arguments(x: Any, weight: Any, bias: Any) -> bool:
    tensors = [x, weight] if bias is None else [x, weight, bias]
    if not all(is_builtin_tensor(t) and t.dtype in FLOATS for t in tensors):
        return False
    if len({(t.device, _get_matmul_dtype(t)) for t in tensors}) > 1 or x.is_meta:
        return False
    if x.dim() < 2 or weight.dim() != 2 or x.shape[-1] != weight.shape[1] or len(weight) < 2:
        return False
    return x.numel() > 0 and (bias is None or bias.shape == weight.shape[:1])


def should_break_graph(head: Any, args: Any) -> bool:
    """While Dynamo traces, whether `head` should run outside the graph, where it can be lazy."""
    if is_transformed() or len(args) != 1 or args[0].dim() < 2:
        return False
    copy_itemsize = head.weight.element_size() if head.weight.requires_grad else 0
    return _is_large_enough(args[0], copy_itemsize) and torch_private.allows_graph_break()


def has_deepspeed_linear(head: nn.Module) -> bool:
    """ZeRO-3 replaces `F.linear` with an equivalent Function, which a mode cannot intercept."""
    is_replaced = getattr(F.linear, "__name__", "") == "zero3_linear_wrap"
    return is_replaced and type(head).forward is nn.Linear.forward


class HeadMode(TorchFunctionMode):
    """Active during the call of `head`, hooks included. Its `F.linear` returns `LazyLogits`."""

    def __init__(self, head: nn.Module, statistics: StepStatistics) -> None:
        super().__init__()
        self.head, self.statistics = head, statistics
        #: Why the logits are not lazy, until they are.
        self.reason: str | None = "the layer did not call torch's F.linear"

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        if self.reason:
            self.statistics.events[f"logits computed at once: {self.reason}"] += 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_linear = func is torch_private.builtin_linear
        logits = self._defer_linear(*args, **kwargs) if is_linear else None
        return func(*args, **kwargs) if logits is None else logits

    def run_builtin_linear(self, x: Tensor) -> Tensor | None:
        """The lazy logits of `x`, or None if the replacement of `F.linear` should compute them."""
        return self._defer_linear(x, self.head.weight, self.head.bias)

    def _defer_linear(self, input: Any, weight: Any, bias: Any = None) -> Tensor | None:
        if is_compiling() or is_transformed():
            self.reason = "a transform or a tracer is active"
            return None
        if not _supports_arguments(input, weight, bias):
            self.reason = "the operands are not plain floating-point matrices"
            return None
        dtype = _get_matmul_dtype(input)
        is_sharded = torch_private.is_fsdp_managed(self.head) or hasattr(weight, "ds_id")
        copy_itemsize = dtype.itemsize if is_sharded else weight.itemsize * needs_copy(weight)
        if not _is_large_enough(input, copy_itemsize):
            self.reason = "too few tokens to save memory"
            return None
        self.reason = None
        x = input.to(dtype, copy=True)
        bias = None if bias is None else bias.to(dtype, copy=True)
        state = LazyLogitsState(WeightSnapshot(weight, x, is_sharded), self.statistics)
        with state.weight.save_original():
            logits = LazyLinear.apply(x, state.weight.tensor, bias, state)
        logits.set_expression(Expression(x, state.weight.tensor, bias))
        return logits


class LazyLinear(Function):
    """A deferred `F.linear`. After a fused loss, its backward gets an undefined gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, state: LazyLogitsState
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        needs_dx, needs_dweight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if needs_dweight else None, weight if needs_dx else None)
        ctx.x_shape = x.shape
        meta = torch.empty((*x.shape[:-1], len(weight)), dtype=x.dtype, device="meta")
        evaluate = partial(Expression(x, weight, bias).detach().evaluate, x.dtype)
        return LazyLogits(
            state, state.add_step(lambda: evaluate().contiguous(), None, meta), x.device
        )

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * 4
        (x, weight), rows = ctx.saved_tensors, dy.reshape(-1, dy.shape[-1])
        return (
            None if weight is None else (rows @ weight.to(dy.dtype)).view(ctx.x_shape),
            None if x is None else rows.T @ x.reshape(len(rows), -1),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
            None,
        )
