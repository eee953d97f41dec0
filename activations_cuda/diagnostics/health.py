"""What `monitor` found, as a table, a picture or a dictionary."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

from .canvas import COLOURS, panels
from .diagnosis import REMEDIES, diagnose
from .statistics import LayerHealth, LayerStatistics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LOGGED = ("dead", "dead_lately", "saturated", "nonfinite", "gradient_norm", "nonfinite_gradients")
_HEADINGS = "layer,activation,units,dead,dead lately,saturated,non-finite,gradient,trouble"
_ALIGNMENTS = "<<>>>>>><"
_MOST_TICKS = 40


def _escape_name(name: str) -> str:
    return name if name.isprintable() else ascii(name)


def _format_percent(share: float) -> str:
    """Only exactly none reads 0%, and only exactly all 100%."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def _format_row(layer: LayerHealth) -> list[str]:
    shares = (layer.dead, layer.dead_lately, layer.saturated, layer.nonfinite)
    missing = "nan" if layer.nonfinite_gradients else "-"
    return [
        _escape_name(layer.name),
        _escape_name(layer.activation),
        str(layer.units),
        *map(_format_percent, shares),
        missing if layer.gradient_norm is None else f"{layer.gradient_norm:.1e}",
        layer.trouble or "",
    ]


def _format_skipped(skipped: dict[str, str]) -> list[str]:
    names: dict[str, list[str]] = {}
    for name, reason in skipped.items():
        names.setdefault(reason, []).append(_escape_name(name))
    return [
        textwrap.fill(f"Not judged: {', '.join(group)} ({reason}).", 88, subsequent_indent="  ")
        for reason, group in names.items()
    ]


class Health:
    """The state of a model's activations. Read it during the `with` block or after."""

    def __init__(self) -> None:
        #: By layer, call and width, in the order in which they first ran.
        self.layer_statistics: dict[tuple[str, int, int], LayerStatistics] = {}
        self.skip_reasons: dict[str, str] = {}
        #: The compiled and scripted modules, inside which hooks do not run.
        self.opaque_paths: list[str] = []

    @property
    def layers(self) -> list[LayerHealth]:
        """Each activation that ran, from the input to the output."""
        return diagnose(list(self.layer_statistics.values()))

    @property
    def troubles(self) -> dict[str, str]:
        """The trouble of each layer that has one. It says nothing of those in `skipped`."""
        return {layer.name: layer.trouble for layer in self.layers if layer.trouble}

    @property
    def skipped(self) -> dict[str, str]:
        """Each module with a nonlinearity that could not be judged, and the reason."""
        names, skipped = [name for name, _, _ in self.layer_statistics], dict(self.skip_reasons)
        for path in self.opaque_paths:
            # Under `force_eager`, a compiled module has rows.
            if path and not any(f"{name}.".startswith(f"{path}.") for name in (*names, *skipped)):
                is_nested = any(path.startswith(f"{outer}.") for outer in self.opaque_paths)
                skipped |= {} if is_nested else {path: "it is compiled or scripted"}
        return skipped

    def reset(self) -> None:
        """Forget what has been seen, and go on watching."""
        self.layer_statistics.clear()
        self.skip_reasons.clear()

    def to_dict(self) -> dict[str, float]:
        """Plain numbers for a logger, under keys such as `"dead/layer1.relu"`."""
        return {
            f"{field}/{layer.name}": value
            for layer in self.layers
            for field in _LOGGED
            if (value := getattr(layer, field)) is not None
        }

    def __repr__(self) -> str:
        layers, skipped = self.layers, _format_skipped(self.skipped)
        if not layers:
            return "\n".join(skipped or ["No activation layer has run, outside `torch.compile`."])
        rows = [_HEADINGS.split(","), *map(_format_row, layers)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        template = "  ".join(f"{{:{a}{w}}}" for a, w in zip(_ALIGNMENTS, widths, strict=True))
        troubles = {layer.trouble for layer in layers}
        advice = [
            textwrap.fill(f"{trouble}: {remedy}", 88, subsequent_indent="  ")
            for trouble, remedy in REMEDIES.items()
            if trouble in troubles
        ]
        table = [template.format(*row).rstrip() for row in rows]
        return "\n".join([*table, "", *(advice + skipped or ["No trouble found."])])

    def plot(self) -> Figure:
        """Draw the gradient norm by depth, from the input at the top, and mark each trouble."""
        layers = self.layers
        if all(layer.gradient_norm is None for layer in layers):
            raise RuntimeError("no finite gradient was seen: call backward inside the block")
        figure, ((panel,),) = panels(1, 1, (7.5, 1.6 + 0.26 * min(len(layers), _MOST_TICKS)))
        norms = [layer.gradient_norm or float("nan") for layer in layers]
        drawn = [norm for norm in norms if norm > 0] or [1.0]
        panel.set(xscale="log", xlim=(min(drawn) / 10, max(drawn) * 10))
        panel.plot(norms, range(len(layers)), "o-", color=COLOURS[0])
        margin = panel.get_yaxis_transform()
        stride = -(-len(layers) // _MOST_TICKS)
        for depth, layer in enumerate(layers):
            if layer.trouble:
                panel.plot(layer.gradient_norm, depth, "X", color=COLOURS[1], markersize=10)
            # A logarithmic axis has no place for zero.
            note = [layer.trouble, "zero gradient" if layer.gradient_norm == 0 else None]
            if any(note) and depth % stride == 0:
                text = ", ".join(filter(None, note))
                panel.text(1.01, depth, text, transform=margin, va="center", color=COLOURS[1])
        names = [_escape_name(layer.name) for layer in layers[::stride]]
        names = [name if len(name) <= 40 else f"...{name[-37:]}" for name in names]
        panel.set_yticks(range(0, len(layers), stride), names, parse_math=False, usetex=False)
        panel.set(ylim=(len(layers) - 0.5, -0.5), ylabel="layer (first at the top)")
        panel.set(
            title="Gradient norm by depth", xlabel="mean gradient norm at the activation's input"
        )
        return figure
