"""Pictures of activations: their curves, and their rounding errors."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..nn.learned import Learned
from ..ops.parametric.catalog import MEMBERS
from ..ops.pointwise import catalog
from ..ops.pointwise.catalog import ActivationLike
from . import errors
from .canvas import COLOURS, panels
from .curves import ActivationFunctions, Curve, create_custom_functions, curves, fixed, learned
from .layers import get_activation

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

DEFAULT_NAMES = ("sigmoid", "tanh", "relu", "leaky_relu", "elu", "gelu", "silu")

# Circles are kept for jumps. The lengths are coprime, so that no two curves share both styles.
_MARKERS = "s^DvxP*"
_DASHES = ("-", "--", "-.", ":")
_POINTS, _POINTS_PER_MARKER = 801, 100


def plot(
    *activations: ActivationLike,
    span: tuple[float, float] | None = None,
    error: torch.dtype | None = None,
    device: torch.device | str = "cpu",
) -> Figure:
    """Draw activations on the left and their derivatives on the right.

    Args:
        activations: Names, or any elementwise functions and layers. With none, the seven commonest.
        span: The lowest and highest input.
        error: Draw the relative error in this dtype instead, ours beside PyTorch's.
        device: Where the error is measured.
    """
    chosen = [_resolve(activation) for activation in activations or DEFAULT_NAMES]
    if span is not None and not (len(span) == 2 and -math.inf < span[0] < span[1] < math.inf):
        raise ValueError(f"span must be two finite numbers in ascending order, got {span}")
    if error is None:
        return _plot_curves(chosen, span or (-4.0, 4.0))
    if error not in errors.DTYPES.values():
        allowed = ", ".join(map(str, errors.DTYPES.values()))
        raise ValueError(f"error must be one of {allowed}; got {error!r}")
    return _plot_errors(chosen, span or (-10.0, 10.0), error, torch.device(device))


def _resolve(activation: ActivationLike) -> ActivationFunctions:
    if isinstance(activation, Learned) and catalog.has_library_forward(activation):
        # Its first channel.
        values = [torch.as_tensor(a).flatten()[0].item() for a in activation.arguments()]
        return learned(MEMBERS[activation._row], *values)
    if isinstance(activation, str) and activation in MEMBERS.keys() - catalog.TABLE.keys():
        return learned(MEMBERS[activation], *MEMBERS[activation].defaults.values())
    if isinstance(activation, str) and activation in catalog.DEFAULTS:
        return fixed(catalog.DEFAULTS[activation])
    known = get_activation(activation) if isinstance(activation, nn.Module) else None
    known = known or catalog.resolve(activation)
    return create_custom_functions(activation) if known is None else fixed(known)


def _plot_curves(chosen: list[ActivationFunctions], span: tuple[float, float]) -> Figure:
    figure, ((left, right),) = panels(1, 2, (11, 4.8), sharex=True)
    grid = torch.linspace(*span, _POINTS, dtype=torch.float64, device="cpu")
    for index, activation in enumerate(chosen):
        style = {
            "label": activation.label,
            "color": COLOURS[index % len(COLOURS)],
            "linestyle": _DASHES[index % len(_DASHES)],
            "marker": _MARKERS[index % len(_MARKERS)],
            # Staggered, so that curves that coincide all stay in sight.
            "markevery": (
                _POINTS_PER_MARKER * (2 * index + 1) // (2 * len(chosen)),
                _POINTS_PER_MARKER,
            ),
        }
        for panel, curve in zip((left, right), curves(activation, grid), strict=True):
            _draw(panel, curve, style)
    for panel, title in (left, "Function  f(z)"), (right, "Derivative  f'(z)"):
        panel.set(title=title, xlabel="z", xlim=span)
        panel.axhline(0, color="0.7", linewidth=0.8, zorder=1)
        panel.axvline(0, color="0.7", linewidth=0.8, zorder=1)
    # Not `get_legend_handles_labels`, which drops a label that starts with an underscore.
    handles, names = left.lines[: len(chosen)], [activation.label for activation in chosen]
    columns = min(len(chosen), 7, 90 // (max(map(len, names)) + 2) or 1)
    legend = figure.legend(
        handles, names, loc="outside lower center", ncols=columns, frameon=False, handlelength=3.5
    )
    for text in legend.get_texts():
        text.set(parse_math=False, usetex=False)
    return figure


def _draw(panel: Axes, curve: Curve, style: dict[str, Any]) -> None:
    gap = (math.nan, math.nan)
    points = [point for piece in curve.pieces for point in (gap, *piece)][1:]
    panel.plot(*zip(*points, strict=True), linewidth=1.6, markersize=5.5, **style)
    for dots, face in (curve.hollow, "white"), (curve.filled, style["color"]):
        for z, y in dots:
            panel.scatter(z, y, s=36, facecolor=face, edgecolor=style["color"], zorder=3)


def _plot_errors(
    chosen: list[ActivationFunctions],
    span: tuple[float, float],
    dtype: torch.dtype,
    device: torch.device,
) -> Figure:
    size = (10, 1.2 + 1.7 * len(chosen))
    figure, axes = panels(len(chosen), 2, size, sharex=True, sharey=True)
    eps = torch.finfo(dtype).eps
    floor = eps / 10
    for row, activation in zip(axes, chosen, strict=True):
        inputs, ours, stock = errors.measure(activation, dtype, span, device)
        for panel, our, their, prime in zip(row, ours, stock, ("", "'"), strict=True):
            panel.plot(inputs, our.clamp(floor, 1), color=COLOURS[0], label="activations_cuda")
            panel.plot(inputs, their.clamp(floor, 1), "--", color=COLOURS[1], label="PyTorch")
            panel.axhline(eps, color="0.4", linestyle=":", linewidth=1, label="machine epsilon")
            panel.set(yscale="log", xlim=span, ylim=(floor / 2, 3))
            panel.set_title(f"{activation.label}{prime}(z)", fontsize="medium", parse_math=False)
    for panel in axes[-1]:
        panel.set_xlabel("z")
    name = str(dtype).removeprefix("torch.")
    figure.suptitle(f"Error in {name} on {device}: lower is better, and at 1 no digit is right")
    figure.supylabel("relative error", fontsize="medium")
    handles, names = axes[0, 0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside lower center", ncols=3, frameon=False)
    return figure
