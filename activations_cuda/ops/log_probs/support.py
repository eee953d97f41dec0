"""Log-probabilities over a support: the set of classes that a sampler kept for each token.

The support's logits form a matrix of `[..., k]`, with -inf for padding and repeats. The ordinary
criterion scores that matrix, given each id's position in it.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, where

from ...dispatch.backends import select_backend
from ...dispatch.modes import is_readable, is_untransformed
from ..linear_head import operation
from ..linear_head.call import Head
from ..linear_head.criterion import HeadOptions
from ..pointwise.functional import tanh
from .blocks import map_blocks

_PADDING = -1


def _check_range(name: str, ids: Tensor, class_count: int) -> None:
    """Raises, or on a GPU asserts, unless every id is in `[0, class_count)`."""
    if not (is_readable(ids) and is_untransformed(ids)):
        ids.new_zeros(()).expand(*ids.shape[:-1], class_count).gather(-1, ids)
    elif (invalid := ids[(ids < 0) | (ids >= class_count)]).numel():
        raise IndexError(f"{name} {int(invalid[0])} is out of bounds for {class_count} classes")


def _sort_support(support_ids: Tensor, counted: Tensor, class_count: int) -> Tensor:
    """Each token's ids in ascending order as int32, with only padding for an ignored token."""
    if support_ids.shape[-1] == 0:
        support_ids = F.pad(support_ids, (0, 1), value=_PADDING)
    largest = support_ids.amax(-1, keepdim=True).clamp(min=0).long()
    _check_range("support_ids value", largest * counted, class_count)

    def sort_block(ids: Tensor, counted: Tensor) -> Tensor:
        members = where(counted, ids.clamp(_PADDING, class_count).int(), _PADDING)
        return members.contiguous().sort().values

    # A sort takes 16 bytes an id, which in each block should be at most 2 for each class.
    block_count = 8 * support_ids.shape[-1] // class_count + 1
    return map_blocks(sort_block, support_ids, counted, min_count=block_count)


def _locate_ids(members: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each id is in the sorted `members`, and the position of its first copy.

    An absent id gets the position of another member, so that its token still has an entropy.
    """
    largest = members[..., -1:]
    positions = torch.searchsorted(members, torch.minimum(ids.int(), largest).contiguous())
    return members.gather(-1, positions) == ids, positions


def score_support(
    options: HeadOptions,
    select_logits: Callable[[Tensor], Tensor],
    class_count: int,
    ids: Tensor,
    support_ids: Tensor,
    token_scales: Tensor | None,
) -> list[Tensor]:
    """The log-probabilities of `ids`, and if `options.detailed` the entropy.

    Args:
        select_logits: From classes `[..., k]`, distinct or negative, to their logits.
    """
    is_valid = ids != options.ignore_index
    ids = ids * is_valid
    _check_range("index", ids, class_count)
    members = _sort_support(support_ids, is_valid.any(-1, keepdim=True), class_count)
    is_member, positions = _locate_ids(members, ids)
    positions = where(is_valid & (members[..., -1:] >= 0), positions, _PADDING)
    is_repeat = F.pad(members[..., 1:] == members[..., :-1], (1, 0))
    members = members.masked_fill(is_repeat, _PADDING)

    logits = select_logits(members)
    if options.softcap:  # The cap precedes the mask, because it would make -inf finite.
        scale = options.scale if token_scales is None else token_scales[..., None]
        logits = tanh(logits.to(options.dtype) * (scale / options.softcap))
        options, token_scales = options._replace(scale=options.softcap, softcap=0.0), None
    logits = logits.masked_fill(members < 0, -math.inf)

    head = Head(select_backend(logits, positions), options._replace(ignore_index=_PADDING))
    log_probs, *entropy = operation.score(head, [logits], positions, None, token_scales)
    return [log_probs.masked_fill(is_valid & ~is_member, -math.inf), *entropy]
