"""The log-probabilities of a few classes for each token, and the entropy, as a criterion.

Kernels make the passes over all the classes. The "named" logits, those that the labels pick, are
gathered. Their gradients then overwrite the kernel's, so each is rounded only once.

A logit `x` has the score `factor * u`, where `u = x` and `factor = scale`, or with a soft cap
`u = tanh(scale * x / softcap)` and `factor = softcap`. Its log-probability is
`factor * (u - row_max) - log_sum`. Numbers for each row are stacked along dimension 0, in the
compute type. A row whose upstream gradient is zero gets zeros, whatever it holds.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, where

from ...dispatch import kernel
from ...dispatch.modes import is_mutable
from ...options import compute_dtype
from ..linear_head.criterion import Criterion, HeadOptions
from ..linear_head.matmul import sum_selected_rows
from ..pointwise.catalog import Formula
from ..pointwise.reference import compute_derivative
from . import reference
from .blocks import list_blocks, map_blocks
from .scaling import scale_logits, split_labels


def allocate_per_row(logits: Tensor, *planes: int) -> Tensor:
    return logits.new_empty((*planes, *logits.shape[:-1]), dtype=compute_dtype(logits.dtype))


@kernel()
def entropy(logits: Tensor, scale: float, softcap: float) -> Tensor:
    """Each row's `row_max`, `log_sum` and entropy."""
    return allocate_per_row(logits, 3)


@kernel()
def entropy_backward(
    upstream: Tensor, saved: Tensor, logits: Tensor, scale: float, softcap: float
) -> Tensor:
    """The gradient of the logits, given that of each row's logsumexp and that of its entropy."""
    return torch.empty_like(logits)


@kernel(overwrites=["logits"])
def entropy_backward_(
    upstream: Tensor, saved: Tensor, logits: Tensor, scale: float, softcap: float
) -> None:
    """Overwrites the logits with their gradient."""


def _overwrite(matrix: Tensor, columns: Tensor, values: Tensor) -> None:
    """`scatter_` along the last dimension, leaving out the columns that `matrix` lacks."""
    inside = (columns >= 0) & (columns < matrix.shape[-1])
    if columns.shape[-1] > 1:
        # `scatter_` cannot skip an entry, and duplicates race. So an out-of-range entry becomes a
        # copy of a valid one in its row, and writes the same value to the same element.
        has_valid, repeated = inside.max(-1, keepdim=True)
        columns = where(inside, columns, columns.gather(-1, repeated))
        values, inside = where(inside, values, values.gather(-1, repeated)), has_valid
    columns = where(inside, columns, 0)
    values = values.to(matrix.dtype)
    if matrix.is_cpu and matrix.element_size() == 2 and is_mutable(matrix):
        # On a CPU, `scatter_` copies a half-type matrix to float32 and back, but not an int16 one.
        matrix, values = matrix.view(torch.int16), values.view(torch.int16)
    matrix.scatter_(-1, columns, where(inside, values, matrix.gather(-1, columns)))


def _sum_over_repeats(ids: Tensor, values: Tensor) -> Tensor:
    """For each of a row's ids, the sum of the values of every copy of it."""
    if ids.shape[-1] == 1:
        return values
    ids = ids.contiguous()
    rank = torch.searchsorted(ids.sort().values, ids)
    return torch.zeros_like(values).scatter_add_(-1, rank, values).gather(-1, rank)


class LogProbsCriterion(Criterion):
    """Saves each row's maximum, log-sum, entropy and named logits.

    Labels are ids of `[..., k]`, or `ScaledIds` if `options.scale` is 1.
    """

    def __init__(
        self,
        backend: str,
        options: HeadOptions,
        labels: Any,
        weight: Tensor | None,
        classes: int,
    ) -> None:
        super().__init__(backend, options, labels, weight, classes)
        self.per_token, self.scaling = not options.detailed, (options.scale, options.softcap)

    def find_counted(self, labels: Any) -> Tensor:
        return (split_labels(labels)[0] != self.options.ignore_index).any(-1)

    def allocate_state(self, x: Tensor, labels: Any) -> list[Tensor]:
        ids_shape = split_labels(labels)[0].shape
        shapes = [ids_shape, *[(x.shape[0],)] * self.options.detailed, (x.shape[0], 3), ids_shape]
        return [x.new_zeros(shape, dtype=self.options.dtype) for shape in shapes]

    def get_scale(self, scales: Tensor | None) -> Any:
        """The scale of all tokens, or each token's as `[..., 1]`."""
        return self.options.scale if scales is None else scales[..., None]

    def _log_probs(self, stats: Tensor, named: Tensor, scales: Tensor | None) -> Tensor:
        scale, softcap = self.scaling
        if softcap:
            named = named if scales is None else scale_logits(named, scales, None)
            # Cap them by the kernel, as rows of one class. Another tanh would round differently,
            # and the row's largest logit would then differ from its saved maximum.
            named = entropy(self.backend, named[..., None], scale, softcap)[0]
        return (named - stats[..., :1]) * (softcap or self.get_scale(scales)) - stats[..., 1:2]

    def _compute_stats(self, logits: Tensor) -> Tensor:
        """The `entropy` kernel's results, stacked along the last dimension."""
        return entropy(self.backend, logits, *self.scaling).movedim(0, -1)

    def _compute_scaled_stats(self, logits: Tensor, scales: Tensor) -> Tensor:
        if self.options.softcap:
            return self._compute_stats(scale_logits(logits, scales, None))
        row_max = logits.amax(-1).to(scales.dtype)
        stats = self._compute_stats(scale_logits(logits, scales, row_max))
        return torch.cat([row_max[..., None], stats[..., 1:]], -1)

    def _differentiate_rows(
        self, per_row: Tensor, stats: Tensor, logits: Tensor, scales: Tensor | None, in_place: bool
    ) -> Tensor:
        """The `entropy_backward` kernel, with `per_row` and `stats` stacked in the last dimension.

        With `scales`, it is the gradient of the scaled logits.
        """
        if scales is None:
            arguments = per_row.movedim(-1, 0), stats.movedim(-1, 0), logits, *self.scaling
            if not in_place:
                return entropy_backward(self.backend, *arguments)
            entropy_backward_(self.backend, *arguments)
            return logits
        dlogits, row_max = logits if in_place else torch.empty_like(logits), None
        if not self.options.softcap:
            row_max, stats = stats[..., 0], F.pad(stats[..., 1:], (1, 0))
        for block in list_blocks(logits):
            offset = None if row_max is None else row_max[block]
            scaled = scale_logits(logits[block], scales[block], offset)
            dlogits[block] = self._differentiate_rows(
                per_row[block], stats[block], scaled, None, True
            )
            del scaled
        return dlogits

    def summarize(
        self, logits: Tensor, ids: Tensor, scales: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Each row's statistics and named logits. Every id must be a valid class."""
        if scales is None:
            stats = self._compute_stats(logits)
        else:
            stats = map_blocks(self._compute_scaled_stats, logits, scales)
        return stats, logits.gather(-1, ids).to(stats.dtype)

    def score(self, logits: Sequence[Tensor], labels: Any) -> list[Tensor]:
        ids, scales = split_labels(labels)
        valid = ids != self.options.ignore_index
        stats, named = self.summarize(logits[0], ids * valid, scales)
        results = [where(valid, self._log_probs(stats, named, scales), 0)]
        if self.options.detailed:
            results.append(where(valid.any(-1), stats[..., 2], 0))
        return [*results, stats, named]

    def _named_gradients(
        self, labels: Any, saved: Sequence[Tensor], upstream: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The gradient of each named logit, and each token's `upstream` for the kernel."""
        (stats, named), ids, scales = saved, self._ids(labels), split_labels(labels)[1]
        scale, softcap = self.get_scale(scales), self.options.softcap
        dlog_probs = where(ids >= 0, upstream[0], 0)
        own, dlogsumexp = _sum_over_repeats(ids, dlog_probs), -dlog_probs.sum(-1, keepdim=True)
        log_p = self._log_probs(stats, named, scales).clamp(min=-1e4)
        pull = dlogsumexp + own
        if self.options.detailed:
            dentropy = where((ids >= 0).any(-1, keepdim=True), upstream[1][..., None], 0)
            pull = torch.addcmul(pull, dentropy, log_p + stats[..., 2:], value=-1)
        else:
            dentropy = torch.zeros_like(dlogsumexp)
        values = torch.addcmul(pull * log_p.exp(), own, log_p.expm1(), value=-1)
        if softcap:
            values = values * compute_derivative(named * (scale / softcap), Formula("tanh"))
        per_row = torch.cat([dlogsumexp, dentropy], -1)
        return values * scale, per_row if scales is None else per_row * scale

    def _ids(self, labels: Any) -> Tensor:
        """The ids, with every ignored one negative."""
        ids, ignore_index = split_labels(labels)[0], self.options.ignore_index
        return ids if ignore_index < 0 else where(ids == ignore_index, -1, ids)

    def compute_gradient(
        self,
        logits: Sequence[Tensor],
        labels: Any,
        saved: Sequence[Tensor],
        upstream: Sequence[Tensor],
        in_place: bool,
        start: int = 0,
    ) -> Tensor:
        ids, scales = self._ids(labels), split_labels(labels)[1]
        values, per_row = self._named_gradients(labels, saved, upstream)
        dlogits = self._differentiate_rows(per_row, saved[0], logits[0], scales, in_place)
        _overwrite(dlogits, ids - (self.first_class + start), values)
        return dlogits

    def compute_unit_gradient(
        self, logits: Sequence[Tensor], labels: Any, state: Sequence[Tensor], unit: Tensor
    ) -> None:
        """The other classes' gradient, which depends only on the sum of a row's `upstream`.

        A token's own scale is left to `compute_factors`, so that float16 cannot overflow here.
        """
        dlogsumexp = where(self.find_counted(labels), -unit, 0)
        per_row = torch.stack([dlogsumexp, torch.zeros_like(dlogsumexp)], -1)
        self._differentiate_rows(per_row, state[1], logits[0], split_labels(labels)[1], True)
        _overwrite(logits[0], self._ids(labels) - self.first_class, torch.zeros_like(state[0]))

    def compute_factors(self, labels: Any, upstream: Tensor) -> Tensor:
        ids, scales = split_labels(labels)
        factors = where(ids != self.options.ignore_index, upstream, 0).sum(-1)
        return factors if scales is None else factors * scales

    def compute_remainder(
        self, labels: Any, saved: Sequence[Tensor], upstream: Tensor, x: Tensor, weight: Tensor
    ) -> Tensor:
        ids = self._ids(labels)
        values, _ = self._named_gradients(labels, saved, [upstream])
        values = values / _sum_over_repeats(ids, torch.ones_like(values))
        rows = ids - self.first_class
        is_local = (rows >= 0) & (rows < weight.shape[0])
        values = where(is_local, values, 0).to(x.dtype)
        return sum_selected_rows(weight.detach(), rows * is_local, values)

    def reference(self, logits: Sequence[Tensor], labels: Any) -> list[Tensor]:
        _, dtype, detailed, ignore_index, *_ = self.options
        ids, scales = split_labels(labels)
        scaling = self.get_scale(scales), self.options.softcap
        return reference.compute_log_probs(logits[0], ids, dtype, ignore_index, *scaling, detailed)
