"""The tensors of a case: the same for every rival and process, and cut from reused buffers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .case import Case
from .operations import LINEAR_FAMILIES, OPERATIONS, SUPPORT_SIZE, TOP_K

LAYOUTS = ("contiguous", "channels_last", "transposed", "sliced", "expanded")

#: Drawing millions of numbers takes longer than timing them, so this many repeat. It is prime.
_PERIOD = 1_000_003


def _draw_saturated(normal: Tensor) -> Tensor:
    """Mostly 5 to 105 from zero, which spans where exp and erf turn denormal."""
    tails = normal.sign() * (5 + 100 * torch.rand_like(normal))
    return torch.where(torch.rand_like(normal) < 0.1, normal, tails)


#: From standard normal numbers to the input's values.
DISTRIBUTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": lambda normal: normal,
    "wide": lambda normal: 8 * normal,
    "saturated": _draw_saturated,
    # As an additive attention mask leaves logits. Finite, so that every op has a finite result.
    "masked": lambda normal: normal - 1e4 * (torch.rand_like(normal) < 0.5),
}

_buffers: dict[tuple[object, ...], Tensor] = {}


def _draw_values(case: Case, role: str, count: int) -> Tensor:
    distribution = case.distribution if role == "input" else "normal"
    key = (role, distribution, case.dtype, case.device, case.seed)
    if key not in _buffers or len(_buffers[key]) < count:
        torch.manual_seed(case.seed + sum(role.encode()))
        block = DISTRIBUTIONS[distribution](torch.randn(_PERIOD))
        if role == "upstream":
            block += 0.5  # So that a parameter's gradient is not a sum that cancels.
        _buffers[key] = block.to(case.device, case.torch_dtype).repeat(-(-count // _PERIOD))
    return _buffers[key][:count]


def _apply_layout(case: Case, role: str, shape: tuple[int, ...]) -> Tensor:
    if case.layout == "sliced" and role != "upstream":
        padded = (*shape[:-1], shape[-1] + 3)
        return _draw_values(case, role, math.prod(padded)).view(padded)[..., 1:-2]
    numbers = _draw_values(case, role, math.prod(shape))
    if case.layout == "transposed" and len(shape) > 1:
        return numbers.view(*shape[:-2], shape[-1], shape[-2]).mT
    if case.layout == "channels_last" and len(shape) == 4:
        return numbers.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    return numbers.view(shape)


def upstream(case: Case, shape: Sequence[int]) -> Tensor:
    """The gradient that arrives at an output. "expanded" is what `output.sum()` sends."""
    if case.layout == "expanded" or not shape:
        return torch.ones((), dtype=case.torch_dtype, device=case.device).expand(shape)
    return _apply_layout(case, "upstream", tuple(shape))


def _make_parameter(case: Case, scale: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(scale * _draw_values(case, "parameter", math.prod(shape)).view(shape))


def _make_weight(case: Case, x: Tensor) -> nn.Parameter:
    return _make_parameter(case, x.shape[1] ** -0.5, case.shape[2], x.shape[1])


def _make_constant(tensor: Tensor) -> nn.Parameter:
    """A floating-point argument that gets no gradient."""
    return nn.Parameter(tensor.detach(), requires_grad=False)


def _is_fixed(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def _make_labels(x: Tensor, classes: int) -> Tensor:
    return torch.randint(classes, (x.shape[0], *x.shape[2:])).to(x.device)


def _make_support_ids(case: Case, x: Tensor) -> Tensor:
    """Distinct classes for each token: one from each of as many equal ranges."""
    id_count = min(SUPPORT_SIZE, case.shape[2])
    range_size = case.shape[2] // id_count
    ids = torch.randint(range_size, (len(x), id_count)) + range_size * torch.arange(id_count)
    return ids.to(x.device)


def _make_positions(x: Tensor, dim: int) -> Tensor:
    return torch.arange(x.shape[dim], device=x.device)


#: Each kind of argument that follows the input, from the case and the input.
OPERANDS: dict[str, Callable[[Case, Tensor], Tensor]] = {
    "up": lambda case, x: _apply_layout(case, "up", tuple(x.shape)).detach(),
    "slope": lambda case, x: nn.Parameter(x.new_full((1,), 0.25)),
    "slopes": lambda case, x: _make_parameter(case, 0.25, x.shape[1]),
    "frequencies": lambda case, x: nn.Parameter((_make_positions(x, 1) % 7 / 4 + 0.5).to(x.dtype)),
    "bias": lambda case, x: _make_parameter(case, 0.5, x.shape[-1]),
    "weight": _make_weight,
    "frozen_weight": lambda case, x: _make_constant(_make_weight(case, x)),
    "teacher": lambda case, x: _make_constant(_apply_layout(case, "up", tuple(x.shape))),
    "teacher_weight": lambda case, x: _make_constant(_make_weight(case, x).flip(0)),
    "probabilities": lambda case, x: _make_constant(
        _apply_layout(case, "up", tuple(x.shape)).sigmoid()
    ),
    "top_k": lambda case, x: torch.randint(x.shape[1], (len(x), TOP_K)).to(x.device),
    "support_ids": _make_support_ids,
    "token_scales": lambda case, x: _make_constant(torch.rand(len(x)).to(x.device) + 0.5),
    "labels": lambda case, x: _make_labels(x, x.shape[1]),
    "output_labels": lambda case, x: _make_labels(x, case.shape[2]),
    "padding": lambda case, x: _make_positions(x, -1) <= 0.75 * x.shape[-1],
    "triangle": lambda case, x: _make_positions(x, -1) <= _make_positions(x, -2)[:, None],
}


class Inputs(NamedTuple):
    """An op's arguments, in this order."""

    activations: tuple[Tensor, ...]
    parameters: tuple[nn.Parameter, ...]
    constants: tuple[Tensor, ...]


def make_inputs(case: Case) -> Inputs:
    operation = OPERATIONS[case.op]
    shape = case.shape[:2] if operation.family in LINEAR_FAMILIES else case.shape
    x = _apply_layout(case, "input", shape).detach()
    tensors = [x]
    for name in operation.operands:
        torch.manual_seed(case.seed)
        tensors.append(OPERANDS[name](case, x))
    return Inputs(
        tuple(t for t in tensors if t.is_floating_point() and not isinstance(t, nn.Parameter)),
        tuple(t for t in tensors if t.requires_grad),
        tuple(t for t in tensors if not t.is_floating_point() or _is_fixed(t)),
    )


@functools.cache
def output_shape(case: Case) -> torch.Size:
    tensors = (t.to("meta") for group in make_inputs(case) for t in group)
    return OPERATIONS[case.op].stock(*tensors).shape


def copy_inputs(x: Tensor) -> Tensor:
    """A copy in new memory, with the same strides and alignment."""
    lead = x.storage_offset() % 16
    extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    memory = x.as_strided((lead + extent,), (1,), x.storage_offset() - lead).clone()
    return memory.as_strided(x.shape, x.stride(), lead)
