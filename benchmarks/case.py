"""One thing to measure, and what was measured. Both are plain data, as stored in the JSON."""

import math
from dataclasses import dataclass, field, replace
from statistics import median_low

import torch

K, M = 2**10, 2**20


@dataclass(frozen=True)
class Case:
    op: str
    #: The input's shape. For an op with a linear layer: tokens, features, outputs.
    shape: tuple[int, ...]
    dtype: str = "float32"
    layout: str = "contiguous"
    mode: str = "train"
    distribution: str = "normal"
    threads: int = 1
    device: str = "cpu"
    seed: int = 0
    #: On a CPU: "kept" or "default". See `timing.configure_allocator`.
    heap: str = "kept"

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def nbytes(self) -> int:
        return self.elements * self.torch_dtype.itemsize

    def __str__(self) -> str:
        words = [self.op, "x".join(map(str, self.shape)), self.dtype]
        for name in ("layout", "mode", "distribution"):
            if getattr(self, name) != getattr(Case, name):
                words.append(getattr(self, name))
        if self.heap != Case.heap:
            words.append(f"{self.heap}-heap")
        if self.device == "cpu":
            words.append(f"{self.threads}T")
        return " ".join(words)


@dataclass
class Figures:
    """One rival on one case."""

    #: Wall seconds a call, for each round.
    rounds: list[float] = field(default_factory=list)
    #: The same on a GPU's own clock, without the gaps in which it waits for the host.
    device_rounds: list[float] = field(default_factory=list)
    #: Whether the host waits for the GPU within a call, which leaves it no device time.
    synchronises: bool = False
    #: The most that a call held beyond its inputs, results included.
    peak_bytes: int | None = None
    #: What forward kept for backward, parameters aside.
    saved_bytes: int | None = None

    @property
    def seconds(self) -> float | None:
        return median_low(self.rounds) if self.rounds else None


@dataclass
class Result:
    suite: str
    case: Case
    figures: dict[str, Figures] = field(default_factory=dict)
    #: Why a rival did not run.
    absent: dict[str, str] = field(default_factory=dict)
    #: Why a rival's result was refused. It has no figures.
    rejected: dict[str, str] = field(default_factory=dict)

    def seconds(self, rival: str) -> float | None:
        return self.figures[rival].seconds if rival in self.figures else None

    def on_device(self) -> "Result":
        """The same with device times for wall times, where a rival has them."""
        figures = {
            name: replace(own, rounds=own.device_rounds or own.rounds)
            for name, own in self.figures.items()
        }
        return replace(self, figures=figures)

    def speedup(self, *over: str, of: str = "ours") -> float | None:
        """The best time among `over` divided by that of `of`, if all ran."""
        own, *others = (self.seconds(rival) for rival in (of, *over))
        if own is None or None in others:
            return None
        return min(others) / own
