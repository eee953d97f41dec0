"""Any criterion on a device without kernels."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, where

from ..checks import is_autocasting
from .criterion import Criterion

# The reference holds a dozen or so float32 copies of its logits. So it takes 1/96 of them at a
# time, within limits that keep each operator's overhead small and its temporaries in cache.
_SHARE, _FEWEST_LOGITS, _MOST_LOGITS = 96, 2**12, 2**22


class ReferenceCriterion(Criterion):
    """Runs a criterion's reference on a few rows at a time, and again for their gradient."""

    splits_classes = False

    def __init__(self, inner: Criterion, tokens: int) -> None:
        super().__init__(inner.backend, inner.options, None, inner.weight, inner.classes)
        self.inner, self.tokens = inner, tokens
        self.is_bounded, self.scores_every_token = inner.is_bounded, inner.scores_every_token
        self.per_token = inner.per_token and inner.options.criterion != "log_probs"

    def find_counted(self, labels: Any) -> Tensor | None:
        return self.inner.find_counted(labels)

    def compute_denominator(self, x: Tensor, labels: Any) -> Tensor:
        return self.inner.compute_denominator(x, labels)

    def allocate_state(self, x: Tensor, labels: Any) -> list[Tensor]:
        return self.inner.allocate_state(x, labels)

    def reference(self, logits: Sequence[Tensor], labels: Any) -> list[Tensor]:
        return self.inner.reference(logits, labels)

    def _iterate_blocks(
        self, logits: Sequence[Tensor], labels: Any
    ) -> Iterator[tuple[slice, list[Tensor], Any]]:
        logit_count = min(max(self.tokens * self.classes // _SHARE, _FEWEST_LOGITS), _MOST_LOGITS)
        size = max(logit_count // self.classes, 1)
        for start in range(0, len(logits[0]), size):
            rows = slice(start, start + size)
            yield rows, [x[rows].detach() for x in logits], None if labels is None else labels[rows]

    def score(self, logits: Sequence[Tensor], labels: Any) -> list[Tensor]:
        state = self.allocate_state(logits[0], labels)
        with torch.autocast(logits[0].device.type, enabled=False):
            blocks = [
                self.reference(block, own) for _, block, own in self._iterate_blocks(logits, labels)
            ]
        results = [torch.cat(parts) for parts in zip(*blocks, strict=True)]
        return [*results, *state[len(results) :]]

    def compute_gradient(
        self,
        logits: Sequence[Tensor],
        labels: Any,
        saved: Sequence[Tensor],
        upstream: Sequence[Tensor],
        in_place: bool,
        start: int = 0,
    ) -> Tensor:
        dlogits = logits[0] if in_place else torch.empty_like(logits[0])
        with (
            torch.enable_grad(),
            torch.autocast(dlogits.device.type, enabled=False),
            # These graphs are local, so hide what they save from an enclosing checkpoint's hooks.
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ):
            for rows, block, own in self._iterate_blocks(logits, labels):
                x = block[0].requires_grad_()
                results = self.reference(block, own)[: self.differentiable_count]
                dlogits[rows] = torch.autograd.grad(results, x, [g[rows] for g in upstream])[0]
        return dlogits


def compute_padded_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, counted: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`F.linear` in `dtype`. Rows of `x` that are not `counted` may hold NaN."""
    if counted is not None:
        x = where(counted[:, None] | x.isfinite(), x, 0)
    if dtype == x.dtype == weight.dtype:
        return F.linear(x, weight, bias)
    with torch.autocast(x.device.type, enabled=False) if is_autocasting(x) else nullcontext():
        return F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
