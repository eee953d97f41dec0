"""How a head spends matmuls and memory. Each schedule's peak is counted in bytes, from shapes.

| Schedule | Forward computes | Backward | Holds beside the gradients |
|---|---|---|---|
| Unfused | The logits | Their gradient, and the matmuls | The logits and their gradient |
| Early | Every gradient | Scales them | A chunk; the weight's gradient in float32 |
| Late | The input's gradient, if it can | Computes the logits again | A chunk |

The unfused schedule never needs more than stock PyTorch, and the others run only if they need less.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...options import compute_dtype
from .call import Linear

#: Whether each of a layer's input, weight and bias has some property.
Flags = Sequence[bool]


class Plan(NamedTuple):
    #: The gradients that forward computes, for backward to scale.
    early: Flags
    #: Whether backward takes chunks of classes, and so writes each row of the weight's gradient
    #: once. Chunks of tokens must sum it in float32.
    by_class: bool
    #: The user's choice of tokens to a chunk.
    chunk: int | None


class _Sizes(NamedTuple):
    #: A chunk has a token for each feature, within these limits, to keep its matmuls efficient.
    fewest_tokens: int
    enough_tokens: int
    #: It has more, up to an eighth of them all, if they have no more logits than this.
    token_chunk: int
    #: The logits in a chunk of classes, and the fewest classes.
    class_chunk: int
    classes: int
    #: Bytes of temporaries, where half types have to be widened.
    scratch: int
    #: How many logits of a matmul take as long as one from a gathered row of the weight: in the
    #: compute type, and in a half type.
    gather_costs: tuple[int, int]


# Each chunk of tokens reads the whole weight, so small chunks are slow. The CPU's sizes were set by
# `benchmarks/run.py --op linear_cross_entropy`. A GPU's give each of an H100's 132 SMs about one
# 128 x 256 tile of the narrowest product, at 4096 features and 128K classes. The CPU's
# `gather_costs` are measured, and the GPU's are modelled from an H100's bandwidth and FLOPS.
_CPU = _Sizes(256, 1024, 2**24, 2**22, 512, 3 * 2**20, (24, 20))
_GPU = _Sizes(512, 1024, 2**27, 2**26, 1024, 48 * 2**20, (64, 256))
_MULTIPLE = 128
_LEAST_SCRATCH = 12 * 32**2
# A chunk size that the user names is followed unless that passes the unfused peak by more.
_PEAK_TOLERANCE_BYTES = 2**16


def _get_sizes(layers: Sequence[Linear]) -> _Sizes:
    return _CPU if layers[0].input.is_cpu else _GPU


def count_chunk_tokens(layers: Sequence[Linear], chunk: int | None) -> int:
    sizes, (tokens, classes) = _get_sizes(layers), layers[0].logits_shape()
    efficient = min(layers[0].input.shape[1], sizes.enough_tokens)
    affordable = min(sizes.token_chunk // classes, tokens // 8) // len(layers)
    preferred = max(max(efficient, affordable) // _MULTIPLE * _MULTIPLE, sizes.fewest_tokens)
    return min(chunk or preferred, tokens)


def count_chunk_classes(layers: Sequence[Linear], chunk: int | None) -> int:
    """No more logits than a chunk of tokens has."""
    sizes, (tokens, classes) = _get_sizes(layers), layers[0].logits_shape()
    fitting = sizes.class_chunk // (len(layers) * tokens * _MULTIPLE)
    most = max(count_chunk_tokens(layers, chunk) * classes // tokens, 1)
    return min(max(fitting * _MULTIPLE, sizes.classes), most)


def compute_pitch(width: int) -> int:
    """The stride of a chunk's rows: an odd multiple of 64, unless they are short.

    Aligned rows suit cuBLAS. On a CPU, rows a multiple of 4 KiB apart would compete for the same
    cache sets, which costs the matmuls a tenth of their speed.
    """
    return width if width < 1024 else (-(-width // 64) | 1) * 64


def should_gather_rows(layer: Linear, id_count: int) -> bool:
    """Whether `id_count` logits a token cost less from the weight's rows than all do by a matmul.

    One token's rows must also be smaller than the logits that stock code would hold.
    """
    (token_count, class_count), x = layer.logits_shape(), layer.input
    cost = _get_sizes([layer]).gather_costs[x.dtype != compute_dtype(x.dtype)]
    is_small = id_count * x.shape[1] <= token_count * class_count
    return id_count * cost <= class_count and is_small


def count_scratch_bytes(layers: Sequence[Linear]) -> int:
    """At most an eighth of the logits' size."""
    x, weight, _ = layers[0]
    return max(min(x.shape[0] * weight.shape[0] // 4, _get_sizes(layers).scratch), _LEAST_SCRATCH)


def count_matmul_scratch_bytes(left: Tensor, right: Tensor) -> int:
    """For one product outside a chunk loop. At most a quarter of its largest matrix, in 16 bits."""
    element_count = max(left.numel(), right.numel(), left.shape[0] * right.shape[1])
    return max(min(element_count // 2, (_CPU if left.is_cpu else _GPU).scratch), _LEAST_SCRATCH)


def choose_plan(
    layers: Sequence[Linear],
    needs: Flags,
    chunk: int | None,
    *,
    per_token: bool,
    uniform: bool,
    splits_classes: bool,
    weight_is_cast: bool,
    has_wide_logits: bool,
) -> Plan | None:
    """The plan for a head whose first layer `needs` these gradients, or None to leave it unfused.

    Args:
        per_token: Whether the gradient of a token's logits is known in forward, up to a factor.
        uniform: Whether that factor will be the same for every token.
        splits_classes: Whether that gradient can be computed for some of the classes alone.
        weight_is_cast: Whether the weight is autocast's copy, whose gradient is widened afterwards.
        has_wide_logits: Whether the logits have the compute type. Their gradient is then copied to
            the input's dtype for its matmuls.
    """
    x, weight, _ = layers[0]
    tokens, classes, size = x.shape[0], weight.shape[0], x.element_size()
    wide_size = compute_dtype(x.dtype).itemsize
    widening = wide_size // weight.element_size()
    dx = x.numel() * size if needs[0] else 0
    dweight = weight.numel() * weight.element_size() if needs[1] else 0
    logit_sizes = [wide_size if has_wide_logits else layer.input.element_size() for layer in layers]
    logit_bytes = sum(logit_sizes)
    token_bytes = sum([layer.input.shape[1] * layer.input.element_size() for layer in layers])
    early_dx = needs[0] and per_token

    def peak(*stages: int) -> int:
        most = max(stages)
        return max(most + dweight, 3 * dweight) if weight_is_cast else most

    def narrowing(gradient: int) -> int:
        return gradient if widening == 1 else 3 * gradient

    logits = tokens * classes
    unfused = peak(logits * (logit_bytes + logit_sizes[0]), logits * logit_sizes[0] + dweight + dx)
    if logit_sizes[0] != size and any(needs):
        logit_bytes += size

    # A chunk comes with a copy of its tokens, less the ignored ones, and their gradient.
    scratch = 0 if widening == 1 else count_scratch_bytes(layers)
    by_token = (
        count_chunk_tokens(layers, chunk) * (classes * logit_bytes + 2 * token_bytes) + scratch
    )
    by_class = tokens * (count_chunk_classes(layers, chunk) * logit_bytes + token_bytes) + scratch
    held_dx = narrowing(dx) if early_dx and x.dtype == torch.float16 else dx
    summed = peak(held_dx + widening * dweight + by_token, held_dx + narrowing(dweight))
    late_dx = held_dx if early_dx else 2 * (wide_size // size) * dx
    written_once = peak(held_dx + by_token, late_dx + dweight + by_class)

    is_trained = needs[1] or needs[2]
    limit = unfused + _PEAK_TOLERANCE_BYTES if chunk else unfused * 7 // 8
    best, least = None, unfused
    if (not any(needs) or (per_token and (uniform or not is_trained))) and summed <= limit:
        best, least = Plan(needs, False, chunk), summed
    if best is not None and (widening == 1 or not needs[1]):  # It holds only a chunk already.
        return best

    # Logits are computed twice only to cut the peak by a third, or by half with a teacher's too.
    if best is None and chunk:
        recompute_limit = limit
    elif count_chunk_tokens(layers, chunk) < tokens:
        recompute_limit = least * 2 // (2 + len(layers))
    else:
        return best
    classwise = bool(needs[1] and splits_classes and written_once < summed)
    if (written_once if classwise else summed) <= recompute_limit:
        return Plan((early_dx, False, False), classwise, chunk)
    return best
