"""The loop of every head: compute a chunk of logits, score it, and pass its gradient back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...dispatch.modes import is_readable
from ...dispatch.registry import register_opaque
from ...options import compute_dtype
from .call import Head, Linear, Operands
from .criterion import Criterion, HeadOptions
from .matmul import add_rows, multiply
from .plan import (
    Flags,
    Plan,
    compute_pitch,
    count_chunk_classes,
    count_chunk_tokens,
    count_scratch_bytes,
)


def _allocate_gradients(layer: Linear, needs: Flags, by_class: bool, early: bool) -> list[Tensor]:
    """Allocates the gradients of a layer's input, weight and bias, empty where none is needed.

    One that is summed over chunks has the compute type. So has float16's, until it has been scaled.
    """
    x, weight, _ = layer
    wide = compute_dtype(x.dtype)
    wide_dx = by_class or (early and x.dtype == torch.float16)
    # Autograd would copy a gradient that is not laid out like its parameter.
    like_weight = weight if needs[1] else weight.new_empty(0)
    return [
        x.new_empty(x.shape if needs[0] else 0, dtype=wide if wide_dx else x.dtype),
        torch.empty_like(like_weight, dtype=weight.dtype if by_class else wide),
        x.new_zeros(weight.shape[0] if needs[2] else 0, dtype=wide),
    ]


def _project(layer: Linear, inputs: Tensor, classes: slice, buffer: Tensor, scratch: int) -> Tensor:
    weight, bias = layer.weight[classes], None if layer.bias is None else layer.bias[classes]
    logits = buffer[: len(inputs), : len(weight)]
    multiply(logits, inputs, weight.T, bias, scratch)
    return logits


def _sweep(
    criterion: Criterion,
    layers: Sequence[Linear],
    labels: Any,
    state: Sequence[Tensor],
    upstream: Sequence[Tensor] | None,
    unit: Tensor | None,
    needs: Flags,
    gradients: Sequence[Tensor],
    by_class: bool,
    chunk: int | None,
) -> None:
    """Computes every logit once, and fills in the `gradients` that the first layer `needs`.

    Without `upstream` it also fills in `state` with the criterion's scores, and the gradients are
    those of its `compute_unit_gradient`. With it, `state` is what the criterion saved.
    """
    (x, weight, _), (dx, dweight, dbias) = layers[0], gradients
    is_forward, counted = upstream is None, criterion.find_counted(labels)
    counted_rows = None
    if counted is not None and is_readable(counted):
        if counted.all():
            counted = None
        elif not (is_forward and criterion.scores_every_token):
            counted_rows, counted = counted.nonzero()[:, 0], None
    tokens, scratch = (
        len(x) if counted_rows is None else len(counted_rows),
        count_scratch_bytes(layers),
    )
    if counted_rows is not None:
        dx.zero_()
    if tokens == 0:
        dweight.zero_()
        return
    height = tokens if by_class else min(count_chunk_tokens(layers, chunk), tokens)
    width = count_chunk_classes(layers, chunk) if by_class else len(weight)
    shape, get_dtype = (height, compute_pitch(width)), criterion.options.get_logits_dtype
    buffers = [x.new_empty(shape, dtype=get_dtype(layer.input)) for layer in layers]
    # The gradient of float32 logits is rounded to the input's dtype, for half-type matmuls.
    narrow_buffer = x.new_empty(shape) if any(needs[:2]) and get_dtype(x) != x.dtype else None

    for top in range(0, tokens, height):
        rows = (
            slice(top, top + height) if counted_rows is None else counted_rows[top : top + height]
        )
        inputs = [layer.input[rows] for layer in layers]
        own_labels = None if labels is None else labels[rows]
        own_dx = dx[rows] if needs[0] else dx
        cleared = inputs[0]
        if needs[1] and counted is not None:  # Zero times a NaN in padding would still be NaN.
            cleared = torch.where(counted[rows, None], cleared, 0)
        if upstream is not None:
            saved, own_upstream = [s[rows] for s in state], [g[rows] for g in upstream]

        for left in range(0, len(weight), width):
            classes = slice(left, left + width)
            logits = [
                _project(layer, own, classes, buffer, scratch)
                for layer, own, buffer in zip(layers, inputs, buffers, strict=True)
            ]
            if is_forward:
                scores = criterion.score(logits, own_labels)
                for whole, part in zip(state, scores, strict=True):
                    whole[rows] = part
                if unit is not None:
                    criterion.compute_unit_gradient(logits, own_labels, scores, unit)
            else:
                criterion.compute_gradient(logits, own_labels, saved, own_upstream, True, left)

            dlogits = logits[0]
            if narrow_buffer is not None:
                dlogits = narrow_buffer[: len(dlogits), : dlogits.shape[1]].copy_(dlogits)
            if needs[0]:
                multiply(own_dx, dlogits, weight[classes], own_dx if left else None, scratch)
            if needs[1]:
                block = dweight[classes]
                multiply(block, dlogits.T, cleared, block if top else None, scratch)
            if needs[2]:
                add_rows(dbias[classes], logits[0], scratch)
        if needs[0] and counted_rows is not None:
            dx[rows] = own_dx


def _run(
    head: Head,
    operands: Operands,
    saved: Sequence[Tensor],
    upstream: Sequence[Tensor],
    unit: Tensor | None,
    needs: Flags,
    by_class: bool,
    chunk: int | None,
    allocate_only: bool = False,
) -> list[Tensor]:
    """The three gradients and, if `upstream` is empty, the criterion's state."""
    layers, labels = operands.layers(), operands.get_labels()
    criterion = head.create_criterion(labels, operands.class_weight, *layers[0].logits_shape())
    gradients = _allocate_gradients(layers[0], needs, by_class, unit is not None)
    state = [] if upstream else criterion.allocate_state(layers[0].input, labels)
    if not allocate_only:
        arguments = upstream or None, unit, needs, gradients, by_class, chunk
        _sweep(criterion, layers, labels, saved if upstream else state, *arguments)
    return [*gradients, *state]


def linear_head(
    backend: str,
    options: HeadOptions,
    operands: Operands,
    saved: list[Tensor],
    upstream: list[Tensor],
    unit: Tensor | None,
    needs: list[bool],
    by_class: bool,
    chunk: int | None,
) -> list[Tensor]:
    """`_run` for an unsharded head, in types that an operator can take."""
    return _run(Head(backend, options), operands, saved, upstream, unit, needs, by_class, chunk)


def _allocate(backend: str, options: HeadOptions, *arguments: Any) -> list[Tensor]:
    return _run(Head(backend, options), *arguments, allocate_only=True)  # type: ignore[misc]


_run_opaque = register_opaque(linear_head, _allocate)


def _call(head: Head, *arguments: Any) -> list[Tensor]:
    if head.sharded:
        return _run(head, *arguments)
    return _run_opaque(head.backend, head.options, *arguments)


def compute_scores(
    head: Head, operands: Operands, plan: Plan, unit: Tensor | None
) -> tuple[list[Tensor], list[Tensor]]:
    """What the criterion's `score` gives, and the plan's early gradients for this `unit`."""
    outputs = _call(head, operands, [], [], unit, list(plan.early), False, plan.chunk)
    return outputs[3:], outputs[:3]


def compute_gradients(
    head: Head,
    operands: Operands,
    plan: Plan,
    needs: Flags,
    saved: Sequence[Tensor],
    upstream: Sequence[Tensor],
) -> list[Tensor]:
    """The gradients of the input, the weight and the bias, from recomputed logits."""
    arguments = list(saved), list(upstream), None, list(needs), plan.by_class, plan.chunk
    return _call(head, operands, *arguments)
