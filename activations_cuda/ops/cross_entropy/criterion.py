"""Cross-entropy as a head's criterion."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..linear_head.criterion import Criterion, HeadOptions
from . import operation, reference
from .reference import CrossEntropyOptions

#: Replaces `ignore_index` once labels are shifted to a chunk of classes, where it could name one.
IGNORED = -(2**62)


class CrossEntropyCriterion(Criterion):
    """The loss and, if detailed, the logsumexp, entropy and top class.

    Labels of `[tokens, d1, ...]` mean that a token's logits are `[classes, d1, ...]`, flattened.
    """

    def __init__(
        self,
        backend: str,
        options: HeadOptions,
        labels: Tensor,
        weight: Tensor | None,
        classes: int,
    ) -> None:
        super().__init__(backend, options, labels, weight, classes)
        self.soft = labels.is_floating_point()
        self.extra = labels.shape[2 if self.soft else 1 :]
        self.loss_options = CrossEntropyOptions(
            options.ignore_index,
            options.label_smoothing,
            options.scale,
            options.softcap,
            options.z_loss,
        )
        self.scores_every_token = options.detailed
        self.per_token = self.splits_classes = len(self.extra) == 0
        self.is_bounded = not (self.soft or options.z_loss or weight is not None)

    def find_counted(self, labels: Tensor) -> Tensor | None:
        if self.soft:
            return None
        counted = labels != self.options.ignore_index
        return counted.flatten(1).any(1) if self.extra else counted

    def compute_denominator(self, x: Tensor, labels: Tensor) -> Tensor:
        _, dtype, _, ignore_index, *_ = self.options
        return reference.compute_mean_shares(labels, self.weight, ignore_index, dtype).sum()

    def allocate_state(self, x: Tensor, labels: Tensor) -> list[Tensor]:
        dtype = self.options.dtype
        dtypes = [dtype, dtype, dtype, torch.int64][: self.result_count]
        results = [x.new_zeros((x.shape[0], *self.extra), dtype=dtype) for dtype in dtypes]
        return [*results, x.new_zeros((x.shape[0], 3, *self.extra), dtype=dtype)]

    def unflatten_classes(self, logits: Tensor) -> Tensor:
        if not self.extra:
            return logits
        return logits.unflatten(1, (logits.shape[1] // max(math.prod(self.extra), 1), *self.extra))

    def score(self, logits: Sequence[Tensor], labels: Tensor) -> list[Tensor]:
        x, (_, dtype, detailed, *_) = self.unflatten_classes(logits[0]), self.options
        results, saved = operation.cross_entropy(
            self.backend, x, labels, self.weight, dtype, detailed, *self.loss_options
        )
        details = [results[2] + saved[0], results[3].clone(), x.argmax(1)] if detailed else []
        return [results[0].clone(), *details, saved.transpose(0, 1)]

    def compute_gradient(
        self,
        logits: Sequence[Tensor],
        labels: Tensor,
        saved: Sequence[Tensor],
        upstream: Sequence[Tensor],
        in_place: bool,
        start: int = 0,
    ) -> Tensor:
        x, weight, options = self.unflatten_classes(logits[0]), self.weight, self.loss_options
        planes = saved[0].transpose(0, 1)
        if logits[0].shape[1] < self.classes:
            labels, weight, options = self.restrict_classes(
                labels, self.first_class + start, x.shape[1]
            )
        if not in_place:
            return operation.cross_entropy_backward(
                self.backend, upstream[0], None, planes, x, labels, weight, *options
            ).reshape(logits[0].shape)
        operation.cross_entropy_backward_(
            self.backend, upstream[0], planes, x, labels, weight, *options
        )
        return logits[0]

    def restrict_classes(
        self, labels: Tensor, first: int, count: int
    ) -> tuple[Tensor, Tensor | None, CrossEntropyOptions]:
        """The target, weights and options for a chunk of classes. Smoothing spans them all."""
        weight = None if self.weight is None else self.weight[first : first + count]
        smoothing = self.options.label_smoothing * count / self.classes
        if not self.soft:
            labels = torch.where(labels == self.options.ignore_index, IGNORED, labels - first)
        else:
            labels = labels.narrow(1, first - self.first_class, count)
            if smoothing:
                # The kernel mixes the target and a uniform one, in shares that sum to 1.
                # A chunk's shares sum to less, so the class weights carry that sum.
                total = 1 - self.options.label_smoothing + smoothing
                weight = (
                    labels.new_ones(count, dtype=self.options.dtype) if weight is None else weight
                )
                weight, smoothing = weight * total, smoothing / total
        options = self.loss_options._replace(ignore_index=IGNORED, label_smoothing=smoothing)
        return labels, weight, options

    def reference(self, logits: Sequence[Tensor], labels: Tensor) -> list[Tensor]:
        x, dtype = self.unflatten_classes(logits[0]), self.options.dtype
        loss = reference.compute_cross_entropy(x, labels, self.weight, dtype, self.loss_options)
        stats = reference.compute_token_stats(x, self.loss_options) if self.options.detailed else ()
        return [loss, *stats]
