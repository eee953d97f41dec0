"""A criterion on logits that are saved, or that a linear layer computes a chunk at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch import Backend, Operation
from ...dispatch.backends import can_run_chunks, can_run_criterion, has_kernels
from ...dispatch.modes import is_mutable, needs_grad
from ..log_probs.scaling import attach_scales
from . import chunks
from .call import Head, Linear, Operands, flatten_tokens, unflatten_tokens
from .criterion import Criterion
from .matmul import scale_rows
from .plan import Flags, Plan, choose_plan, count_scratch_bytes
from .reference import compute_padded_linear
from .unfused import PaddedLinear, WideLinear

# A float16 gradient underflows without its loss scale, which arrives only in backward. Gradients
# computed in forward are multiplied by this instead, and summed in float32.
_FLOAT16_GAIN = 2**14
_OPERAND_COUNT = len(Operands._fields)


def _can_run_criterion(head: Head, tensors: Sequence[Any], labels: Sequence[Any]) -> bool:
    return not needs_grad(*labels) and can_run_criterion(head.backend, *tensors, *labels)


class Score(Operation):
    """A criterion's results. It saves the logits, and a few numbers for each token.

    Its inputs are the logits, a teacher's logits, the labels, the class weights and each token's
    scale.
    """

    result_count = 4

    @staticmethod
    def count_results(head: Head) -> tuple[int, int]:
        return head.options.count_results()

    @staticmethod
    def forward(backend: Backend, head: Head, *inputs: Any) -> list[Tensor]:
        criterion, logits, labels = _unpack_score_inputs(head, *inputs)
        return criterion.score(logits, labels)

    @staticmethod
    def backward(backend: Backend, head: Head, needs: Any, upstream: Any, *saved: Any) -> Any:
        criterion, logits, labels = _unpack_score_inputs(head, *saved[:5])
        return (criterion.compute_gradient(logits, labels, saved[5:], upstream, False),)

    @staticmethod
    def reference(head: Head, *inputs: Any) -> list[Tensor]:
        criterion, logits, labels = _unpack_score_inputs(head, *inputs)
        return criterion.reference(logits, labels)


def _unpack_score_inputs(
    head: Head,
    x: Tensor,
    teacher: Tensor | None,
    labels: Any,
    class_weight: Tensor | None,
    token_scales: Tensor | None,
) -> tuple[Criterion, list[Tensor], Any]:
    criterion = head.create_criterion(labels, class_weight, x.shape[0], x.shape[-1])
    return criterion, [x] if teacher is None else [x, teacher], attach_scales(labels, token_scales)


def score(
    head: Head,
    logits: Sequence[Tensor],
    labels: Tensor | None,
    class_weight: Tensor | None = None,
    token_scales: Tensor | None = None,
) -> list[Tensor]:
    """The criterion's results for each token."""
    x, teacher = logits[0], logits[1] if len(logits) > 1 else None
    if not _can_run_criterion(head, logits, (labels, class_weight, token_scales)):
        return Score.reference(head, x, teacher, labels, class_weight, token_scales)
    if has_kernels(head.backend) or x.dim() == 2:
        return list(
            Score.record(head.backend, head, x, teacher, labels, class_weight, token_scales)
        )
    leading = x.shape[:-1]
    flat = [flatten_tokens(tensor, leading) for tensor in (x, teacher, labels, token_scales)]
    results = Score.record(head.backend, head, *flat[:3], class_weight, flat[3])
    return [unflatten_tokens(result, leading) for result in results]


class HeadCall(NamedTuple):
    head: Head
    plan: Plan
    #: Gets an element for each backward that scales the early gradients in place.
    backward_passes: list[None]


class LinearHead(Operation):
    """A criterion's results for the logits of a linear layer. plan.py has the schedules.

    Its inputs are the `Operands`, and `unit`: the upstream gradient that each token is expected to
    get. "Early" gradients, those computed in forward, assume it, so that they are usually rounded
    only once.
    """

    result_count = 4

    @staticmethod
    def count_results(call: HeadCall) -> tuple[int, int]:
        return call.head.options.count_results()

    @staticmethod
    def forward(backend: Backend, call: HeadCall, *inputs: Any) -> list[Any]:
        head, plan, operands, unit = call.head, call.plan, Operands(*inputs[:-1]), inputs[-1]
        x = operands.input
        if not any(plan.early):
            unit = None
        elif unit is None or x.dtype == torch.float16:
            gain = _FLOAT16_GAIN / head.options.scale if x.dtype == torch.float16 else 1.0
            unit = x.new_full((), gain, dtype=head.options.dtype)
        state, early = chunks.compute_scores(head, operands, plan, unit)
        return [*state, *early, unit]

    @staticmethod
    def backward(
        backend: Backend, call: HeadCall, needs: Any, upstream: Any, *tensors: Any
    ) -> list[Tensor | None]:
        head, plan, operands = call.head, call.plan, Operands(*tensors[:_OPERAND_COUNT])
        saved, early, unit = tensors[_OPERAND_COUNT + 1 : -4], list(tensors[-4:-1]), tensors[-1]
        gradients: list[Tensor | None] = [None] * 3
        if any(plan.early):
            if is_mutable(unit):
                if call.backward_passes:  # An earlier pass has scaled the saved gradients.
                    early = chunks.compute_scores(head, operands, plan, unit)[1]
                early = [gradient.data for gradient in early]
                call.backward_passes.append(None)
            arguments = operands, saved, upstream[0], unit, early, plan.early
            gradients = _rescale_gradients(_create_criterion(head, operands), *arguments)
        late = [need and not is_early for need, is_early in zip(needs[:3], plan.early, strict=True)]
        if any(late):
            recomputed = chunks.compute_gradients(head, operands, plan, late, saved, upstream)
            gradients = [recomputed[i] if late[i] else gradients[i] for i in range(3)]
        dtypes = operands.input.dtype, operands.weight.dtype, operands.weight.dtype
        return [None if g is None else g.to(t) for g, t in zip(gradients, dtypes, strict=True)]

    @staticmethod
    def reference(call: HeadCall, *inputs: Any) -> list[Tensor]:
        operands = Operands(*inputs[:-1])
        logits = _compute_reference_logits(call.head, operands)
        return _create_criterion(call.head, operands).reference(logits, operands.get_labels())


def _compute_reference_logits(head: Head, operands: Operands) -> list[Tensor]:
    counted = _create_criterion(head, operands).find_counted(operands.labels)
    return [
        compute_padded_linear(*layer, mask, head.options.get_logits_dtype(layer.input))
        for layer, mask in zip(operands.layers(), (counted, None), strict=False)
    ]


def _create_criterion(head: Head, operands: Operands) -> Criterion:
    shape = operands.input.shape[0], operands.weight.shape[0]
    return head.create_criterion(operands.labels, operands.class_weight, *shape)


def _rescale_gradients(
    criterion: Criterion,
    operands: Operands,
    saved: Sequence[Tensor],
    upstream: Tensor,
    unit: Tensor,
    early: Sequence[Tensor],
    is_early: Flags,
) -> list[Tensor | None]:
    """Rescales the `early` gradients that `is_early` marks, from `unit` to the real `upstream`.

    Ignored tokens get a factor of zero, because their zero gradient times an infinite one is NaN.
    """
    labels, scratch = operands.get_labels(), count_scratch_bytes(operands.layers())
    gradients: list[Tensor | None] = [None] * 3
    counted, factors = (
        criterion.find_counted(labels),
        criterion.compute_factors(labels, upstream) / unit,
    )
    if counted is not None:
        factors = torch.where(counted, factors, 0)
    if is_early[0]:
        dx = scale_rows(early[0], factors, scratch)
        remainder = criterion.compute_remainder(labels, saved, upstream, *operands[:2])
        gradients[0] = dx if remainder is None else dx.add_(remainder)
    if is_early[1] or is_early[2]:
        shared = (
            factors[0]
            if counted is None
            else torch.where(counted.any(), upstream.flatten()[0] / unit, 0)
        )
        for index in (1, 2):
            if is_early[index]:  # The weight's and the bias's are in the compute type.
                gradients[index] = (
                    early[index].mul_(shared) if is_mutable(shared) else early[index] * shared
                )
    return gradients


def plan_head(
    head: Head, operands: Operands, uniform: bool, chunk: int | None, weight_is_cast: bool
) -> Plan | None:
    """The chunking plan, or None to leave the head unfused. See `plan.choose_plan`."""
    classes = operands.weight.shape[0]
    if (
        not _can_run_criterion(head, operands[:6], operands[6:])
        or operands.input.numel() * classes == 0
    ):
        return None
    if not can_run_chunks(head.backend, head.sharded is not None):
        return None
    criterion = _create_criterion(head, operands)
    knows_scale = criterion.is_bounded or operands.input.dtype != torch.float16
    return choose_plan(
        operands.layers(),
        [needs_grad(tensor) for tensor in operands[:3]],
        chunk,
        per_token=(criterion.per_token or uniform) and knows_scale,
        uniform=uniform,
        splits_classes=criterion.splits_classes,
        weight_is_cast=weight_is_cast,
        has_wide_logits=head.options.has_wide_logits,
    )


def _compute_layer_logits(head: Head, layer: Linear, counted: Tensor | None) -> Tensor:
    if head.options.get_logits_dtype(layer.input) != layer.weight.dtype:
        if layer.input.numel() == 0:
            return WideLinear.reference(None, *layer, counted)
        return WideLinear.record(head.backend, None, *layer, counted)
    if counted is None:
        return F.linear(*layer)
    return PaddedLinear.record(head.backend, None, *layer, counted)


def compute_whole_logits(head: Head, operands: Operands) -> list[Tensor]:
    """The logits of each layer, for a head that is left unfused."""
    if not _can_run_criterion(head, operands[:6], operands[6:]):
        return _compute_reference_logits(head, operands)
    criterion = _create_criterion(head, operands)
    counted = criterion.find_counted(operands.labels) if needs_grad(operands.weight) else None
    return [
        _compute_layer_logits(head, layer, mask)
        for layer, mask in zip(operands.layers(), (counted, None), strict=False)
    ]


def score_linear(
    head: Head, operands: Operands, plan: Plan | None, denominator: Tensor | None
) -> list[Tensor]:
    """The criterion's results for each token. A mean will divide the first by `denominator`."""
    if plan is None:
        return score(
            head,
            compute_whole_logits(head, operands),
            operands.labels,
            operands.class_weight,
            operands.token_scales,
        )
    unit = None if denominator is None or not any(plan.early) else denominator.reciprocal()
    return list(LinearHead.record(head.backend, HeadCall(head, plan, []), *operands, unit))
