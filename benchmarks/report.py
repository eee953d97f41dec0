"""A record as Markdown tables."""

from collections import Counter
from collections.abc import Sequence

from .case import M, Result
from .record import Record
from .rivals import NO_SUCH_OP, RIVALS
from .targets import compute_verdicts

_LEGEND = (
    "Each rival's column is its speed as a multiple of eager's, so higher is better. Peak is the "
    "most a call holds beyond its inputs, and saved is what forward keeps for backward, both in "
    "MiB, as ours / eager. `2T` means two threads. Figures are medians, and `worst` is our slowest "
    "round against eager's median. `syncs` marks a rival that makes the host wait for the GPU, or "
    "fills its launch queue: it has only a wall time."
)


def _format_table(rows: Sequence[Sequence[object]], headers: Sequence[str]) -> str:
    """Made by hand, since a borrowed GPU machine may have no library for it and no network."""
    cells = [[str(cell).replace("|", "\\|") for cell in row] for row in (headers, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.4g} {unit}"


def _format_speedup(result: Result, rival: str) -> str:
    if rival in result.rejected:
        return "rejected"
    speedup = result.speedup("eager", of=rival)
    return "" if speedup is None else f"{speedup:.2f}x{_format_sync_label(result, rival)}"


def _format_sync_label(result: Result, rival: str) -> str:
    return " syncs" if rival in result.figures and result.figures[rival].synchronises else ""


def _format_worst_round(result: Result) -> str:
    if not result.speedup("eager"):
        return ""
    return f"{result.seconds('eager') / max(result.figures['ours'].rounds):.2f}x"


def _format_mebibytes(result: Result, field: str, rivals: Sequence[str] = ("ours", "eager")) -> str:
    sizes = [getattr(result.figures.get(rival), field, None) for rival in rivals]
    return " / ".join("-" if size is None else f"{size / M:.1f}" for size in sizes)


def _format_suite(results: Sequence[Result]) -> str:
    ran = {name for result in results for name in (*result.figures, *result.rejected)}
    rivals = [name for name in RIVALS if name in ran and name != "eager"]
    low_memory_rivals = [
        name for name in ("torch_chunked", "liger", "cut_cross_entropy") if name in ran
    ]
    rows = [
        [
            result.case,
            format_seconds(result.seconds("eager")) + _format_sync_label(result, "eager"),
            *(_format_speedup(result, rival) for rival in rivals),
            _format_worst_round(result),
            _format_mebibytes(result, "saved_bytes"),
            _format_mebibytes(result, "peak_bytes"),
            *(_format_mebibytes(result, "peak_bytes", [rival]) for rival in low_memory_rivals),
        ]
        for result in results
    ]
    peaks = [f"{name} peak" for name in low_memory_rivals]
    return _format_table(rows, ["case", "eager", *rivals, "worst", "saved", "peak", *peaks])


def _format_rejections(results: Sequence[Result]) -> dict[str, str]:
    rows = [[rival, r.case, reason] for r in results for rival, reason in r.rejected.items()]
    return (
        {"Rejected, and not timed": _format_table(rows, ["rival", "case", "reason"])}
        if rows
        else {}
    )


def _list_missing_comparisons(results: Sequence[Result]) -> list[list[object]]:
    """A verdict for each rival that has an op and gave no time, so that none passes by default."""
    reasons = Counter(pair for r in results for pair in r.absent.items() if pair[1] != NO_SUCH_OP)
    reasons.update(
        (rival, "failed or disagreed with eager") for r in results for rival in r.rejected
    )
    return [
        [f"comparison with {rival}", "", "", "NOT RUN", count, reason]
        for (rival, reason), count in sorted(reasons.items())
    ]


def _format_targets(record: Record) -> dict[str, str]:
    rows = [
        [
            verdict.target,
            f"{verdict.sense} {verdict.bound:.3g}",
            f"{verdict.reached:.3g}",
            "met" if verdict.met else "MISSED",
            verdict.cases,
            verdict.worst,
        ]
        for verdict in compute_verdicts(record.results, record.import_seconds)
    ]
    rows += _list_missing_comparisons(record.results)
    headers = ["target", "bound", "reached", "verdict", "cases", "worst case, or reason"]
    note = (
        "A mean is geometric. Every other figure is that of the worst case. On a GPU, times are "
        "the device's unless the target says wall."
    )
    return {"Targets": f"{note}\n\n{_format_table(rows, headers)}"} if rows else {}


def markdown(record: Record) -> str:
    suites: dict[str, list[Result]] = {}
    for result in record.results:
        suites.setdefault(result.suite, []).append(result)
    sections = {}
    for name, results in suites.items():
        timed = [r.on_device() for r in results if any(f.device_rounds for f in r.figures.values())]
        if timed:
            sections[f"{name}: device time"] = _format_suite(timed)
        sections[f"{name}: wall time" if timed else name] = _format_suite(results)
    sections |= _format_rejections(record.results) | _format_targets(record)
    commands = "\n".join(f"    {command}" for command in record.commands)
    parts = ["# Benchmark", record.machine, commands, _LEGEND]
    parts += [f"## {title}\n\n{body}" for title, body in sections.items()]
    return "\n\n".join(parts) + "\n"
