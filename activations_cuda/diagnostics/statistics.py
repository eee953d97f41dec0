"""Running statistics of one activation. They stay on its device until they are read."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import functional as AF
from ..ops.custom.function import get_label
from ..ops.pointwise.catalog import Activation, has_library_forward
from ..options import compute_dtype, widen
from .calls import Call
from .curves import label

#: An input is saturated where the derivative is smaller. For a sigmoid, that is beyond 4.6.
SATURATED_SLOPE = 0.01


class LayerHealth(NamedTuple):
    """What was seen of one activation. Shares run from 0 to 1."""

    name: str
    activation: str
    units: int
    #: Inputs to each unit. Every token or pixel counts as one.
    examples: int
    #: The share of units whose derivative was zero for every example.
    dead: float
    #: The same for the later half of the examples, which includes units that died on the way.
    dead_lately: float
    #: The share of inputs at which the derivative is nearly zero.
    saturated: float
    #: The share of inputs that were infinite or NaN, or at which the derivative was.
    nonfinite: float
    #: The mean norm of the finite gradients that reached the input, if there were any.
    gradient_norm: float | None
    #: The share of backward passes in which that norm was infinite or NaN.
    nonfinite_gradients: float
    trouble: str | None = None


def _get_call_label(call: Call) -> str:
    if isinstance(call.activation, Activation):
        return label(call.activation)
    if isinstance(call.activation, nn.PReLU) and has_library_forward(call.activation):
        return "prelu"
    return call.label or get_label(call.activation)


@torch.no_grad()
def _find_flat_regions(call: Call) -> Tensor:
    """Whether the activation is flat in every channel at -100, -0.5, 0.5 and 100."""
    z = torch.atleast_1d(call.part(call.tensor.detach()))
    if isinstance(call.activation, Activation):
        z = torch.empty(1, device="cpu")
    z = widen(z[:1] if z.dim() > 1 else z)
    slopes = [AF.derivative(torch.full_like(z, v), call.activation) for v in (-100, -0.5, 0.5, 100)]
    return torch.stack([slope.abs().amax() for slope in slopes]) < SATURATED_SLOPE


class LayerStatistics:
    """One number for each unit, and four sums. Updates are out of place, for inference mode."""

    def __init__(self, name: str, call: Call, units: int, trailing: bool) -> None:
        self.name, self.label, self.units = name, _get_call_label(call), units
        self.flat_regions = _find_flat_regions(call)
        #: Whether the model registers no parameter after this layer.
        self.trailing = trailing
        self.examples = self.gradients = 0
        #: For each unit, how many examples had been seen when its derivative was last not zero.
        self.last_alive: Tensor | int = 0
        self.input_counts: Tensor | int = 0
        self.gradient_sums: Tensor | int = 0

    @torch.no_grad()
    def add_inputs(self, call: Call, dim: int) -> None:
        z = torch.atleast_1d(call.part(call.tensor.detach()))
        z = z if call.bias is None else z + call.bias
        slopes = AF.derivative(z, call.activation)
        if call.limit < math.inf:
            slopes = slopes.masked_fill(z > call.limit, 0)
        finite = z.isfinite()
        if not isinstance(call.activation, Activation):  # Autograd may compute `0 * inf`.
            finite &= slopes.isfinite()
        alive = ((slopes != 0) | ~finite).movedim(dim, 0)[..., None]
        self.examples += z.numel() // self.units
        anywhere = alive.any(tuple(range(1, alive.dim())))
        self.last_alive = torch.where(anywhere, self.examples, self.last_alive)
        counts = [((slopes.abs() < SATURATED_SLOPE) & finite).sum(), z.numel() - finite.sum()]
        self.input_counts = self.input_counts + torch.stack(counts)

    @torch.no_grad()
    def add_gradient(self, gradient: Tensor) -> None:
        norm = torch.linalg.vector_norm(gradient.detach(), dtype=compute_dtype(gradient.dtype))
        sums = torch.stack([norm.nan_to_num(0, 0), norm.isfinite().to(norm.dtype)])
        self.gradient_sums = self.gradient_sums + sums
        self.gradients += 1

    def read(self) -> LayerHealth:
        """The statistics so far, for which this waits on the device."""
        last_alive = torch.as_tensor(self.last_alive).cpu()
        saturated, nonfinite = torch.as_tensor(self.input_counts).expand(2).tolist()
        norms, finite = torch.as_tensor(self.gradient_sums).expand(2).tolist()
        return LayerHealth(
            self.name,
            self.label,
            self.units,
            self.examples,
            dead=int((last_alive == 0).sum()) / self.units,
            dead_lately=int((2 * last_alive <= self.examples).sum()) / self.units,
            saturated=saturated / (self.examples * self.units),
            nonfinite=nonfinite / (self.examples * self.units),
            gradient_norm=norms / finite if finite else None,
            nonfinite_gradients=1 - finite / self.gradients if self.gradients else 0.0,
        )
