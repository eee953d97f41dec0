"""Whether a rival computes what eager PyTorch does. Last digits are the test suite's job."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .case import Case
from .operations import OPERATIONS

#: Root-mean-square error over that of the values. Half types leave room for eager's own roundings.
TOLERANCE = {"float32": 1e-4, "bfloat16": 5e-2, "float16": 1e-2, "float64": 1e-9}

_SCATTERED, _AT_EACH_END = 8192, 512


class Sample(NamedTuple):
    """Enough of a tensor to judge it."""

    shape: tuple[int, ...]
    values: NDArray[np.float64]


def sample(tensor: Tensor) -> Sample:
    count = tensor.numel()
    positions = torch.arange(min(count, _SCATTERED))
    if count > _SCATTERED:
        ends = positions[:_AT_EACH_END]
        generator = torch.Generator().manual_seed(0)
        scattered = torch.randint(count, (_SCATTERED,), generator=generator)
        positions = torch.cat([ends, scattered, count - 1 - ends])
    values = tensor.detach().take(positions.to(tensor.device))
    return Sample(tuple(tensor.shape), values.double().cpu().numpy())


def find_disagreement(
    case: Case, actual: Sequence[Sample], expected: Sequence[Sample]
) -> str | None:
    """How a rival's tensors differ from eager's, or None if they agree."""
    shapes, expected_shapes = ([s.shape for s in samples] for samples in (actual, expected))
    if shapes != expected_shapes:
        return f"gave shapes {shapes}, not {expected_shapes}"
    for index, ((shape, actual_values), (_, expected_values)) in enumerate(
        zip(actual, expected, strict=True)
    ):
        name = "the output" if index == 0 else f"derivative {index}"
        if OPERATIONS[case.op].random:
            # Masks differ, so compare how much each dropped and what both kept.
            if shape != shapes[0]:
                continue
            kept, expected_kept = actual[0].values != 0, expected[0].values != 0
            # Far in a tail, stock rounds to zero what we keep.
            excess = expected_kept.mean() - kept.mean()
            error_description = abs(excess) if case.distribution == "normal" else excess
            if error_description > 3 / math.sqrt(len(kept)):
                return f"kept {kept.mean():.0%} of the elements, not {expected_kept.mean():.0%}"
            actual_values, expected_values = (
                actual_values[kept & expected_kept],
                expected_values[kept & expected_kept],
            )
        finite = np.isfinite(expected_values)  # Eager's float16 sums can overflow.
        error, size = (
            np.linalg.norm(actual_values[finite] - expected_values[finite]),
            np.linalg.norm(expected_values[finite]),
        )
        if case.layout == "expanded" and OPERATIONS[case.op].family == "softmax":
            # A constant upstream gradient cancels, and leaves only the output's rounding.
            size = max(size, np.linalg.norm(expected[0].values))
        if not error <= TOLERANCE[case.dtype] * size + torch.finfo(case.torch_dtype).tiny:
            return f"{name} is off by {error:.2g} in a norm of {size:.2g}"
    return None
