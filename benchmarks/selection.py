"""From the command line to the jobs to run."""

import argparse
import re
from dataclasses import replace
from pathlib import Path

import torch

from .case import K, M
from .checking import TOLERANCE
from .inputs import DISTRIBUTIONS, LAYOUTS
from .modes import MODES
from .operations import FAMILIES, OPERATIONS
from .rivals import COMPILING, RIVALS
from .suites import MAIN_DTYPES, Job, Planner, Size

_DESCRIPTION = """\
Time activations_cuda beside its rivals, after checking that each gives eager's result.

With no options, every suite runs. The options below filter the suites' cases. But without --suite,
any of --size, --layout, --mode and --distribution makes a grid of just what was asked.

  run.py --family softmax --no-compile
  run.py --op gelu silu --dtype bfloat16 --size 64 1M 333x4097 --rival ours compile copy
  run.py --op linear_cross_entropy --size 1024x576x8192

To time another instruction set, set ATEN_CPU_CAPABILITY to avx2 or default.
"""


def _parse_size(text: str) -> Size:
    if not re.fullmatch(r"[1-9]\d*[KM]?(x[1-9]\d*[KM]?)*", text):
        raise argparse.ArgumentTypeError(
            f"expected a size like 4096, 16M or 64x50257, got {text!r}"
        )
    sizes = [int(part.rstrip("KM")) * {"K": K, "M": M}.get(part[-1], 1) for part in text.split("x")]
    return sizes if len(sizes) > 1 else sizes[0]


def _parse_threads(text: str) -> int:
    if text != "all" and not (text.isdigit() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected a positive number or 'all', got {text!r}")
    return torch.get_num_threads() if text == "all" else int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=_DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    for name, choices in {
        "suite": dict.fromkeys(
            job.suite for device in ("cpu", "cuda") for job in Planner(device, 1, 0).jobs()
        ),
        "family": FAMILIES,
        "op": OPERATIONS,
        "dtype": TOLERANCE,
        "layout": LAYOUTS,
        "mode": MODES,
        "distribution": DISTRIBUTIONS,
        "rival": RIVALS,
    }.items():
        add(f"--{name}", nargs="+", choices=[*choices], metavar="NAME", help=", ".join(choices))
    add(
        "--size",
        nargs="+",
        type=_parse_size,
        help="an element count or a shape: 4096, 16M, 64x50257",
    )
    add("--threads", nargs="+", type=_parse_threads, help="a number, or 'all'")
    add("--no-compile", action="store_true", help="leave out the rivals that use torch.compile")
    add("--no-plot", dest="plot", action="store_false", help="for a machine without matplotlib")
    add(
        "--heap", choices=["kept", "default"], help="malloc for every case: see docs/performance.md"
    )
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--seed", type=int, default=0, help="draws the inputs, and the odd and random shapes")
    add("--seconds", type=float, default=0.15, help="how long to time a quick case (%(default)s)")
    add("--out", type=Path, default=Path("build/benchmarks"), help="output directory (%(default)s)")
    add("--list", action="store_true", help="print the cases and run nothing")
    add("--report", nargs="+", type=Path, metavar="JSONL", help="merge and report earlier runs")
    return parser


def _matches_filters(job: Job, options: argparse.Namespace) -> bool:
    case = job.case
    axes = ("dtype", "layout", "mode", "distribution", "threads")
    pairs = [(getattr(case, axis), getattr(options, axis)) for axis in axes]
    pairs.append((job.suite, options.suite))
    return all(not allowed or value in allowed for value, allowed in pairs) and (
        # A row's width rounds the element count a little.
        not options.size
        or any(
            [*case.shape] == size if isinstance(size, list) else abs(case.elements / size - 1) < 0.1
            for size in options.size
        )
    )


def select(options: argparse.Namespace) -> list[Job]:
    planner = Planner(options.device, torch.get_num_threads(), options.seed)
    in_families = [op for family in options.family or () for op in FAMILIES[family]]
    ops = list(dict.fromkeys([*(options.op or ()), *in_families])) or list(OPERATIONS)
    jobs = []
    own_grid = options.size or options.layout or options.mode or options.distribution
    if options.suite or not own_grid:
        jobs = [
            job for job in planner.jobs() if job.case.op in ops and _matches_filters(job, options)
        ]
    if not options.suite and not jobs:
        axes = {f"{axis}s": getattr(options, axis) for axis in ("layout", "mode", "distribution")}
        cases = planner.grid(
            ops,
            options.size or [M],
            options.dtype or MAIN_DTYPES,
            threads=options.threads,
            **{axis: values for axis, values in axes.items() if values},
        )
        jobs = [Job("custom", case, planner.list_default_rivals(case)) for case in cases]
    if options.heap:
        jobs = [job._replace(case=replace(job.case, heap=options.heap)) for job in jobs]
    excluded = COMPILING if options.no_compile else ()
    return [
        job._replace(rivals=tuple(r for r in options.rival or job.rivals if r not in excluded))
        for job in jobs
    ]
