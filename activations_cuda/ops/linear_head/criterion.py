"""What a head does with its logits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...options import compute_dtype


class HeadOptions(NamedTuple):
    """Names a criterion, in values that an operator can take. A soft cap of zero is none."""

    #: "cross_entropy", "log_probs" or "divergence".
    criterion: str
    #: The compute type, which the results have.
    dtype: torch.dtype
    #: Whether to add the token statistics to a cross-entropy, or the entropy to log-probabilities.
    detailed: bool = False
    ignore_index: int = -100
    # With `dynamic=True`, Dynamo would make a symbol of a default of 0.0, and then lose it.
    label_smoothing: float = 0
    scale: float = 1
    softcap: float = 0
    z_loss: float = 0
    teacher_scale: float = 1
    teacher_softcap: float = 0
    beta: float = 0
    #: Whether a linear layer's logits have the compute type, even if its operands are half types.
    has_wide_logits: bool = False

    def get_logits_dtype(self, x: Tensor) -> torch.dtype:
        """The dtype of a linear layer's logits for input `x`."""
        return compute_dtype(x.dtype) if self.has_wide_logits else x.dtype

    def count_results(self) -> tuple[int, int]:
        """How many tensors of `Criterion.score` the caller gets, and how many have gradients."""
        if not self.detailed:
            return 1, 1
        return (4, 1) if self.criterion == "cross_entropy" else (2, 2)


class Criterion(ABC):
    """Scores tokens, and computes the gradient of their logits, without autograd.

    `logits` holds those that get a gradient, and then a teacher's. Classes are their last
    dimension. Every other tensor starts with the dimensions of the tokens, and a method may be
    given any of the tokens. `labels` is a target, an index, a mask or `ScaledIds`.
    """

    #: Whether `compute_unit_gradient` gives a token's gradient, up to a scalar factor.
    per_token = True
    #: Whether `compute_gradient` accepts a chunk of classes.
    splits_classes = True
    #: Whether an element of `compute_unit_gradient` is at most `options.scale` times the unit.
    is_bounded = True
    #: Whether ignored tokens have results too.
    scores_every_token = False
    #: The class of the first column that `score` is given.
    first_class = 0

    def __init__(
        self, backend: str, options: HeadOptions, labels: Any, weight: Tensor | None, classes: int
    ) -> None:
        self.backend, self.options, self.weight, self.classes = backend, options, weight, classes
        self.result_count, self.differentiable_count = options.count_results()

    @abstractmethod
    def find_counted(self, labels: Any) -> Tensor | None:
        """A mask of the tokens that are not ignored, or None if none can be."""

    @abstractmethod
    def allocate_state(self, x: Tensor, labels: Any) -> list[Tensor]:
        """Zeros like what `score` returns, for the rows of `x`."""

    @abstractmethod
    def score(self, logits: Sequence[Tensor], labels: Any) -> list[Tensor]:
        """The results, and then what `compute_gradient` needs saved."""

    @abstractmethod
    def compute_gradient(
        self,
        logits: Sequence[Tensor],
        labels: Any,
        saved: Sequence[Tensor],
        upstream: Sequence[Tensor],
        in_place: bool,
        start: int = 0,
    ) -> Tensor:
        """The gradient of `logits[0]`, which may be a chunk of classes that begins at `start`."""

    @abstractmethod
    def reference(self, logits: Sequence[Tensor], labels: Any) -> list[Tensor]:
        """The results in differentiable PyTorch."""

    def compute_denominator(self, x: Tensor, labels: Any) -> Tensor:
        """What a mean over the rows of `x` divides by."""
        counted, dtype = self.find_counted(labels), self.options.dtype
        return (
            x.new_full((), x.shape[0], dtype=dtype) if counted is None else counted.sum().to(dtype)
        )

    def compute_unit_gradient(
        self, logits: Sequence[Tensor], labels: Any, state: Sequence[Tensor], unit: Tensor
    ) -> None:
        """Overwrites `logits[0]` with its gradient for an upstream gradient of `unit`."""
        self.compute_gradient(
            logits, labels, state[self.result_count :], [unit.expand(state[0].shape)], True
        )

    def compute_factors(self, labels: Any, upstream: Tensor) -> Tensor:
        """What multiplies each token's `compute_unit_gradient`, for a unit of 1."""
        return upstream if upstream.dim() == 1 else upstream.flatten(1)[:, 0]

    def compute_remainder(
        self, labels: Any, saved: Sequence[Tensor], upstream: Tensor, x: Tensor, weight: Tensor
    ) -> Tensor | None:
        """The part of the input's gradient that `compute_unit_gradient` leaves out, if any."""
        return None
