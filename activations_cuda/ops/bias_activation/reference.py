"""Bias, activation and dropout in plain PyTorch, with the mask that every backend draws."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, where

from ...options import widen

_WORD = 0xFFFFFFFF


def compute_row_seeds(shape: torch.Size, seed: Tensor | None) -> Tensor | None:
    """Dropout's counter at the start of each row, so that any block of rows can draw its mask."""
    if seed is None or len(shape) < 2:
        return seed
    rows = torch.arange(math.prod(shape[:-1]), device=seed.device).reshape(*shape[:-1], 1)
    return seed + rows * shape[-1]


def compute_keep_mask(shape: torch.Size, seeds: Tensor, dropout: float) -> Tensor:
    """The mask that every backend draws: csrc/math/dropout.h in 64-bit integers."""
    counter = seeds + torch.arange(math.prod(shape[-1:]), device=seeds.device).reshape(shape[-1:])
    bits = counter & _WORD
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & _WORD
    bits = ((bits ^ (bits >> 15) ^ (counter >> 32)) * 0x735A2D97) & _WORD
    bits = ((bits ^ (bits >> 15)) * 0x7FEB352D) & _WORD
    return bits >= int(dropout * 2**32)


def compute_bias_activation(
    activate: Callable[[Tensor], Tensor],
    dropout: float,
    x: Tensor,
    seeds: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    y = activate(widen(x) if bias is None else widen(x) + widen(bias))
    if seeds is not None:
        scale = 1 / (1 - dropout) if dropout < 1 else 0.0
        y = where(compute_keep_mask(x.shape, seeds, dropout), y * scale, 0)
    return y.to(x.dtype)
