"""A record as one picture: each op against eager, and each family against its strongest rivals."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from .case import M, Result
from .record import Record
from .suites import FLAGSHIPS

_OURS = "#0072b2"
_RIVALS = {
    "ours": ("activations_cuda", _OURS),
    "ours_triton": ("activations_cuda, Triton", "#56b4e9"),
    "compile": ("torch.compile", "#e69f00"),
    "cudnn": ("cuDNN", "#009e73"),
    "cudnn_graph": ("cuDNN, graph API", "#999999"),
    "liger": ("Liger", "#cc79a7"),
}


def _style_axes(axes: Axes, title: str, labels: Sequence[str]) -> None:
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.axvline(1, color="black", linewidth=0.9, zorder=1.5)
    axes.xaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    axes.grid(axis="x", color="0.9")
    axes.set_axisbelow(True)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)


def _plot_cases(axes: Axes, results: Sequence[Result]) -> None:
    speedups: dict[str, list[float]] = {}
    for result in results:
        speedups.setdefault(result.case.op, []).append(result.speedup("eager"))
    for row, values in enumerate(speedups.values()):
        mean = geometric_mean(values)
        (dots,) = axes.plot(values, [row] * len(values), "o", color=_OURS, alpha=0.3, mew=0)
        (diamond,) = axes.plot(mean, row, "D", color="#00344f", markersize=7, mec="white")
        axes.text(
            1.01,
            row,
            f"{mean:.1f}\N{MULTIPLICATION SIGN}",
            va="center",
            transform=axes.get_yaxis_transform(),
        )
    axes.set_xscale("log", base=2)
    axes.xaxis.set_minor_locator(NullLocator())
    _style_axes(axes, "Against eager, every size and type", list(speedups))
    axes.set_xlabel("speed-up over eager PyTorch (log scale)")
    _add_legend(axes, [dots, diamond], ["one case", "geometric mean"])


def _add_legend(axes: Axes, *entries: Sequence[object]) -> None:
    axes.legend(
        *entries,
        loc="upper center",
        bbox_to_anchor=(0.5, -0.1),
        ncols=3,
        frameon=False,
        columnspacing=1.2,
        handletextpad=0.4,
        handlelength=1.2,
    )


def _plot_rivals(axes: Axes, results: Sequence[Result]) -> None:
    rivals = [name for name in _RIVALS if any(result.seconds(name) for result in results)]
    height = 0.8 / len(rivals)
    for index, rival in enumerate(rivals):
        label, color = _RIVALS[rival]
        speedups = {row: result.speedup("eager", of=rival) for row, result in enumerate(results)}
        speedups = {row: value for row, value in speedups.items() if value}
        positions = [row - 0.4 + (index + 0.5) * height for row in speedups]
        bars = axes.barh(positions, list(speedups.values()), height, color=color, label=label)
        axes.bar_label(
            bars, fmt="%.1f", padding=2, fontsize=8, bbox={"fc": "white", "lw": 0, "pad": 0}
        )
    labels = [f"{r.case.op}\n{r.case.elements / M:.0f}M {r.case.dtype}" for r in results]
    _style_axes(axes, "Beside the strongest rivals", labels)
    axes.set_xlabel("speed-up over eager PyTorch")
    _add_legend(axes)


def draw(record: Record, path: Path) -> bool:
    """Write the picture, unless nothing of ours was timed."""
    timed = [result.on_device() for result in record.results if result.speedup("eager")]
    strongest = [result for result in timed if result.suite == "rivals"]
    rest = [result for result in timed if result.suite != "rivals"]
    grids = [result for result in rest if result.suite in FLAGSHIPS] or rest
    panels = [(_plot_cases, grids), (_plot_rivals, strongest)]
    panels = [(paint, results) for paint, results in panels if results]
    if not panels:
        return False
    height = max(6.0, 0.25 * len({result.case.op for result in grids}))
    figure = Figure((max(7.5, 6 * len(panels)), height), layout="constrained")
    figure.get_layout_engine().set(wspace=0.06)
    columns = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (paint, results) in zip(columns, panels, strict=True):
        paint(axes, results)
    modes = {result.case.mode for result in grids + strongest}
    what = "Forward plus backward" if modes == {"train"} else ", ".join(sorted(modes))
    figure.suptitle(f"{what}. {record.machine}", fontsize=10, color="0.3", wrap=True)
    figure.savefig(path, dpi=130)
    return True
