"""One call to a head: its tensors, and everything else."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...dispatch.backends import has_kernels
from ..cross_entropy.criterion import CrossEntropyCriterion
from ..distillation.operation import DivergenceCriterion
from ..log_probs.operation import LogProbsCriterion
from ..log_probs.scaling import attach_scales
from .criterion import Criterion, HeadOptions
from .reference import ReferenceCriterion

_CRITERIA = {
    "cross_entropy": CrossEntropyCriterion,
    "log_probs": LogProbsCriterion,
    "divergence": DivergenceCriterion,
}


def flatten_tokens(tensor: Any, leading: Sequence[int]) -> Any:
    """A tensor, or None, with its `leading` dimensions as one."""
    if tensor is None or len(leading) == 1:
        return tensor
    return tensor.reshape(math.prod(leading), *tensor.shape[len(leading) :])


def unflatten_tokens(tensor: Tensor, leading: Sequence[int]) -> Tensor:
    return tensor if len(leading) == 1 else tensor.reshape((*leading, *tensor.shape[1:]))


class Linear(NamedTuple):
    """An output layer and what it is applied to."""

    #: `[tokens, features]`
    input: Tensor
    #: `[classes, features]`
    weight: Tensor
    bias: Tensor | None

    def logits_shape(self) -> tuple[int, int]:
        return self.input.shape[0], self.weight.shape[0]


class Operands(NamedTuple):
    """Only the first three get gradients."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    teacher_input: Tensor | None = None
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None
    labels: Tensor | None = None
    class_weight: Tensor | None = None
    #: `[tokens]`, for log-probabilities. It replaces `HeadOptions.scale`.
    token_scales: Tensor | None = None

    def get_labels(self) -> Any:
        """The labels as a criterion's methods take them."""
        return attach_scales(self.labels, self.token_scales)

    def layers(self) -> list[Linear]:
        layers = [Linear(self.input, self.weight, self.bias)]
        if self.teacher_input is not None and self.teacher_weight is not None:
            layers.append(Linear(self.teacher_input, self.teacher_weight, self.teacher_bias))
        return layers

    def with_flat_tokens(self) -> "Operands":
        """These operands with their tokens along one dimension, however many they came in."""
        leading = self.input.shape[:-1]
        x, teacher_x = (flatten_tokens(x, leading) for x in (self.input, self.teacher_input))
        labels, scales = (flatten_tokens(t, leading) for t in (self.labels, self.token_scales))
        teacher = teacher_x, self.teacher_weight, self.teacher_bias
        return Operands(x, self.weight, self.bias, *teacher, labels, self.class_weight, scales)


class Head(NamedTuple):
    backend: str
    options: HeadOptions
    #: Replaces the criterion's class, where this process has only some of the classes.
    sharded: Callable[..., Criterion] | None = None

    def create_criterion(
        self, labels: Tensor | None, class_weight: Tensor | None, tokens: int, classes: int
    ) -> Criterion:
        kind: Callable[..., Criterion] = self.sharded or _CRITERIA[self.options.criterion]
        criterion = kind(self.backend, self.options, labels, class_weight, classes)
        return criterion if has_kernels(self.backend) else ReferenceCriterion(criterion, tokens)
