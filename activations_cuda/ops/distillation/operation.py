"""A student's divergence from its teacher, as a criterion.

Scores and rows are as in log_probs/operation.py.

A divergence's `saved` is `[5, *rows]`: the student's `row_max` and `log_sum`, the teacher's, and
the student's KL divergence from the mixture. The two sets of logits may have different dtypes, but
only one compute type.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...dispatch import kernel
from ..linear_head.criterion import Criterion, HeadOptions
from ..log_probs.operation import allocate_per_row
from . import reference


class DivergenceOptions(NamedTuple):
    """The teacher's share of the mixture, and each side's scale and cap. A cap of zero is none."""

    beta: float
    scale: float
    softcap: float
    teacher_scale: float
    teacher_softcap: float


@kernel()
def kl_divergence(
    student: Tensor, teacher: Tensor, options: DivergenceOptions
) -> tuple[Tensor, Tensor]:
    """`KL(teacher || student)` if `beta` is 0 and otherwise the reverse, and `saved`."""
    return allocate_per_row(student), allocate_per_row(student, 5)


@kernel()
def mixture_divergence(
    saved: Tensor, student: Tensor, teacher: Tensor, options: DivergenceOptions
) -> Tensor:
    """For `0 < beta < 1`, each row's loss and the last plane of its `saved`, from the others."""
    return allocate_per_row(student, 2)


@kernel()
def divergence_backward(
    dloss: Tensor, saved: Tensor, student: Tensor, teacher: Tensor, options: DivergenceOptions
) -> Tensor:
    """The gradient of the student's logits."""
    return torch.empty_like(student)


@kernel(overwrites=["student"])
def divergence_backward_(
    dloss: Tensor, saved: Tensor, student: Tensor, teacher: Tensor, options: DivergenceOptions
) -> None:
    """Overwrites the student's logits with their gradient."""


class DivergenceCriterion(Criterion):
    """Labels are a boolean mask, or None."""

    def __init__(
        self,
        backend: str,
        options: HeadOptions,
        labels: Tensor | None,
        weight: Tensor | None,
        classes: int,
    ) -> None:
        super().__init__(backend, options, labels, weight, classes)
        self.is_bounded = options.beta != 1
        self.loss_options = DivergenceOptions(
            options.beta,
            options.scale,
            options.softcap,
            options.teacher_scale,
            options.teacher_softcap,
        )

    def find_counted(self, labels: Tensor | None) -> Tensor | None:
        return labels

    def allocate_state(self, x: Tensor, labels: Tensor | None) -> list[Tensor]:
        return [
            x.new_zeros(shape, dtype=self.options.dtype)
            for shape in [(x.shape[0],), (x.shape[0], 5)]
        ]

    def kl_divergence(self, logits: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return kl_divergence(self.backend, *logits, *self.loss_options)

    def mixture_divergence(self, logits: Sequence[Tensor], saved: Tensor) -> Tensor:
        return mixture_divergence(self.backend, saved, *logits, *self.loss_options)

    def score(self, logits: Sequence[Tensor], labels: Tensor | None) -> list[Tensor]:
        losses, saved = self.kl_divergence(logits)
        if 0 < self.options.beta < 1:
            mixture = self.mixture_divergence(logits, saved)
            # Rounding may have left a loss below zero.
            losses, saved = mixture[0].clamp(min=0), torch.cat([saved[:4], mixture[1:]])
        return [losses if labels is None else torch.where(labels, losses, 0), saved.movedim(0, -1)]

    def compute_gradient(
        self,
        logits: Sequence[Tensor],
        labels: Tensor | None,
        saved: Sequence[Tensor],
        upstream: Sequence[Tensor],
        in_place: bool,
        start: int = 0,
    ) -> Tensor:
        dloss = upstream[0] if labels is None else torch.where(labels, upstream[0], 0)
        arguments = (dloss, saved[0].movedim(-1, 0), *logits, *self.loss_options)
        if not in_place:
            return divergence_backward(self.backend, *arguments)
        divergence_backward_(self.backend, *arguments)
        return logits[0]

    def reference(self, logits: Sequence[Tensor], labels: Tensor | None) -> list[Tensor]:
        student, teacher = logits
        return [
            reference.compute_divergence(
                student, teacher, labels, self.options.dtype, *self.loss_options
            )
        ]
