"""The heads' criteria when each process holds some of the classes.

Each scores its own shard, and exchanges a few numbers a token to turn them into those of the whole
row. With these saved, a gradient needs no communication.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, where

from ..ops.cross_entropy.criterion import CrossEntropyCriterion
from ..ops.distillation.operation import DivergenceCriterion
from ..ops.linear_head.criterion import Criterion, HeadOptions
from ..ops.log_probs.operation import LogProbsCriterion
from .class_shards import ClassShard, compute_row_losses, merge_log_sums


class _Sharded(Criterion):
    def __init__(
        self,
        shard: ClassShard,
        backend: str,
        options: HeadOptions,
        labels: Any,
        weight: Tensor | None,
        classes: int,
    ) -> None:
        super().__init__(backend, options, labels, weight, shard.classes)
        self.shard, self.first_class = shard, shard.first_class

    def reference(self, logits: Sequence[Tensor], labels: Any) -> list[Tensor]:
        raise RuntimeError("a loss or head whose classes are sharded has no second derivative")


def _mask_padding(logits: Tensor, row_max: Tensor, log_sum: Tensor) -> Tensor:
    """`log_sum`, or -inf for a shard that holds only -inf, which a kernel scores as NaN."""
    is_padding = (row_max <= torch.finfo(row_max.dtype).min) & (logits[..., 0] == -math.inf)
    return log_sum.masked_fill(is_padding & log_sum.isnan(), -math.inf)


def _compute_expectation(log_masses: Tensor, values: Tensor) -> Tensor:
    masses = log_masses.exp()
    return where(masses == 0, 0, masses * values).sum(0)


class ShardedCrossEntropy(_Sharded, CrossEntropyCriterion):
    """The logits are `[rows, local classes, ...]`, and so is a target of probabilities."""

    def unflatten_classes(self, logits: Tensor) -> Tensor:
        return logits

    def score(self, logits: Sequence[Tensor], labels: Tensor) -> list[Tensor]:
        options = self.backend, self.options.dtype, self.loss_options, self.shard
        losses, saved = compute_row_losses(logits[0], labels, self.weight, *options)
        return [losses, saved.transpose(0, 1)]

    def compute_gradient(self, logits: Sequence[Tensor], *arguments: Any) -> Tensor:
        if logits[0].shape[1] == 0:
            return torch.zeros_like(logits[0])
        return super().compute_gradient(logits, *arguments)


class ShardedLogProbs(_Sharded, LogProbsCriterion):
    def summarize(
        self, logits: Tensor, ids: Tensor, scales: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        columns, count = ids - self.first_class, logits.shape[-1]
        is_local = (columns >= 0) & (columns < count)
        # An id that no shard holds stays out of range, to be reported.
        elsewhere = ~is_local & (ids >= 0) & (ids < self.classes)
        stats, named = super().summarize(logits, where(is_local, columns, ids * ~elsewhere), scales)
        stats[..., 1] = _mask_padding(logits, stats[..., 0], stats[..., 1])
        gathered = self.shard.gather(torch.cat([stats, where(is_local, named, 0)], -1))
        scale, softcap = self.scaling
        row_max, log_sum, log_masses = merge_log_sums(
            gathered[..., 0], gathered[..., 1], softcap or (scale if scales is None else scales)
        )
        entropy = _compute_expectation(log_masses, gathered[..., 2] - log_masses)
        return torch.stack([row_max, log_sum, entropy], -1), gathered[..., 3:].sum(0)


class ShardedDivergence(_Sharded, DivergenceCriterion):
    def kl_divergence(self, logits: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        beta, scale, softcap, teacher_scale, teacher_softcap = self.loss_options
        saved = super().kl_divergence(logits)[1]
        saved[1] = _mask_padding(logits[0], saved[0], saved[1])
        saved[3] = _mask_padding(logits[1], saved[2], saved[3])
        gathered = self.shard.gather(saved).unbind(1)
        *student, log_student = merge_log_sums(gathered[0], gathered[1], softcap or scale)
        *teacher, log_teacher = merge_log_sums(
            gathered[2], gathered[3], teacher_softcap or teacher_scale
        )
        log_p, log_q = (log_teacher, log_student) if beta == 0 else (log_student, log_teacher)
        within = where(log_q == -math.inf, 0, gathered[4])
        losses = _compute_expectation(log_p, within + (log_p - log_q)).clamp(min=0)
        return losses, torch.stack([*student, *teacher, losses])

    def mixture_divergence(self, logits: Sequence[Tensor], saved: Tensor) -> Tensor:
        return self.shard.gather(super().mixture_divergence(logits, saved)).sum(0)


SHARDED: dict[str, type[_Sharded]] = {
    "cross_entropy": ShardedCrossEntropy,
    "log_probs": ShardedLogProbs,
    "divergence": ShardedDivergence,
}
