"""Row losses when each process holds some of the classes.

A kernel scores each shard as though it held every class. If the shard has probability `P` in all,
the negative log-likelihood (nll) of each of its classes is then too small by `gap = -log P`, which
follows from every shard's maximum and log-sum. Adding the gap keeps a small loss accurate, where
subtracting two logsumexps would cancel.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.cross_entropy.operation import cross_entropy
from ..ops.cross_entropy.reference import CrossEntropyOptions
from .shards import get_api

# A shard's targets for an ignored row, and for a class of another shard. The user's `ignore_index`
# will not do, since after shifting it could equal a local class.
_IGNORED, _ELSEWHERE = -(2**62), -1


class ClassShard(NamedTuple):
    mesh: Any
    #: The dimension of the mesh that splits the classes, as `torch.chunk` would.
    axis: int
    #: The number of classes over all shards.
    classes: int

    @property
    def rank(self) -> int:
        return self.mesh.get_local_rank(self.axis)

    @property
    def first_class(self) -> int:
        return min(self.rank * math.ceil(self.classes / self.mesh.size(self.axis)), self.classes)

    def gather(self, values: Tensor) -> Tensor:
        """Every shard's `values`, stacked."""
        placements = self._get_placements(get_api().Shard(0))
        stacked = get_api().DTensor.from_local(values[None], self.mesh, placements, run_check=False)
        return stacked.full_tensor()

    def add(self, values: Tensor) -> Tensor:
        """The sum of every shard's `values`. Each shard's gradient is that of the sum."""
        api = get_api()
        terms = api.DTensor.from_local(
            values, self.mesh, self._get_placements(api.Partial()), run_check=False
        )
        return terms.full_tensor()

    def _get_placements(self, placement: Any) -> list[Any]:
        """`placement` on the axis of the classes, and replicated on the others."""
        return [
            placement if i == self.axis else get_api().Replicate() for i in range(self.mesh.ndim)
        ]


class _LocalScores(NamedTuple):
    """What one shard computes for each row."""

    row_max: Tensor
    log_sum: Tensor
    #: The loss of its own classes, and the weighted probability that the target gives them.
    loss: Tensor
    mass: Tensor
    #: For a class index that it holds: the nll of that class, and the one-hot part of `mass`.
    nll: Tensor
    hot: Tensor


def _times(mass: Tensor, nll: Tensor) -> Tensor:
    """`mass * nll`, but zero where `mass` is, even if `nll` is infinite."""
    return torch.where(mass == 0, 0, mass * nll)


def _score_shard(
    backend: str,
    logits: Tensor,
    target: Tensor,
    weight: Tensor,
    options: CrossEntropyOptions,
    classes: int,
) -> _LocalScores:
    """`target` is smoothed probabilities, or local indices."""
    local_count, dtype = logits.shape[1], weight.dtype
    zeros = weight.new_zeros(logits.shape[:1] + logits.shape[2:])
    if local_count == 0:
        return _LocalScores(zeros - math.inf, zeros, zeros, zeros, zeros, zeros)

    def run(target: Tensor, weight: Tensor | None, smoothing: float) -> tuple[Tensor, ...]:
        local = (_IGNORED, smoothing, options.scale, options.softcap, 0.0)
        results, saved = cross_entropy(backend, logits, target, weight, dtype, True, *local)
        # Padding can fill a whole shard with -inf, which a kernel scores as NaN.
        absent = (saved[0] <= torch.finfo(dtype).min) & (logits[:, 0] == -math.inf)
        absent &= ~results[2].isfinite()
        row_max, log_sum = (
            saved[0].masked_fill(absent, -math.inf),
            results[2].masked_fill(absent, 0),
        )
        return row_max, log_sum, results[0].masked_fill(absent, math.inf)

    if target.is_floating_point():
        row_max, log_sum, loss = run(target, weight, 0.0)
        mass = (target.movedim(1, -1) * weight).sum(-1)
        return _LocalScores(row_max, log_sum, torch.where(mass == 0, 0, loss), mass, zeros, zeros)

    smoothing = options.label_smoothing
    indices = torch.where(target == _ELSEWHERE, 0, target)
    row_max, log_sum, nll = run(indices, None, 0.0)
    hot = torch.where(target >= 0, (1 - smoothing) * weight[target.clamp(0, local_count - 1)], 0)
    loss, mass = _times(hot, nll), hot
    if smoothing:
        spread = smoothing / classes * weight.sum()
        smoothed = smoothing * local_count / classes * run(indices, weight, 1.0)[2]
        loss, mass = loss + torch.where(spread == 0, 0, smoothed), mass + spread
    return _LocalScores(row_max, log_sum, loss, mass, nll, hot)


def _localize_indices(
    target: Tensor, shard: ClassShard, local_count: int, ignore_index: int
) -> Tensor:
    """A label that no shard holds stays out of range, for the kernel to report."""
    own = (target >= shard.first_class) & (target < shard.first_class + local_count)
    valid = (target >= 0) & (target < shard.classes)
    foreign = torch.where(valid, _ELSEWHERE, torch.where(target == _ELSEWHERE, local_count, target))
    return torch.where(
        target == ignore_index, _IGNORED, torch.where(own, target - shard.first_class, foreign)
    )


def merge_log_sums(
    maxima: Tensor, log_sums: Tensor, factor: float | Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """A whole row's `row_max` and `log_sum` from those of its shards, and each shard's `log P`."""
    row_max, leader = maxima.max(0, keepdim=True)
    masses = (maxima - row_max) * factor + log_sums
    log_sum = masses.exp().scatter(0, leader, masses.gather(0, leader).expm1()).sum(0).log1p()
    return row_max[0], log_sum, masses - log_sum


def compute_row_losses(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    backend: str,
    dtype: torch.dtype,
    options: CrossEntropyOptions,
    shard: ClassShard,
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the `saved` for this shard's backward kernel."""
    local_count, smoothing = logits.shape[1], options.label_smoothing
    soft = target.is_floating_point()
    if weight is None:
        weight = logits.new_ones(local_count, dtype=dtype)
    else:
        weight = weight[shard.first_class : shard.first_class + local_count]
    if soft:
        target = (1 - smoothing) * target.to(dtype) + smoothing / shard.classes
    else:
        target = _localize_indices(target, shard, local_count, options.ignore_index)
    own = _score_shard(backend, logits, target, weight, options, shard.classes)
    row_maxes, log_sums, losses, masses = shard.gather(torch.stack(own[:4])).unbind(1)
    row_max, log_sum, log_masses = merge_log_sums(row_maxes, log_sums, 1.0)
    gaps, logsumexp = -log_masses, row_max + log_sum
    loss = (losses + _times(masses, gaps)).sum(0) + options.z_loss * logsumexp.square()

    # Build the `saved` that `cross_entropy` would have returned for the whole row.
    gap, dlogsumexp = gaps[shard.rank], 2 * options.z_loss * logsumexp
    total, log_p = masses.sum(0), -(own.nll + gap)
    factor = (total + dlogsumexp) * torch.exp(-(own.log_sum + gap))
    on_target = own.hot * log_p.expm1() + (total - own.hot + dlogsumexp) * log_p.exp()
    row_max = torch.where(own.row_max == -math.inf, 0, own.row_max)
    loss = loss if soft else torch.where(target == _IGNORED, 0, loss)
    return loss, torch.stack([row_max, factor, on_target])
