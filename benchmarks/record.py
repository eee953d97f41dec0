"""A run's results with what they were measured on, as JSON lines: the run, then each case."""

import dataclasses
import json
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

import activations_cuda as ac

from .case import Case, Figures, Result


def describe_machine(device: str, threads: int) -> str:
    backend = ac.backend_for(torch.empty(1, device=device))
    software = f"torch {torch.__version__}, {backend} backend"
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, {software}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{next(names, platform.machine())} ({capability}), threads: {threads}, {software}"


@dataclass
class Record:
    machine: str
    commands: list[str]
    import_seconds: float | None = None
    results: list[Result] = field(default_factory=list)

    def save(self, path: Path) -> None:
        header = dataclasses.asdict(dataclasses.replace(self, results=[]))
        path.write_text(json.dumps(header) + "\n" + "".join(map(_serialize, self.results)))

    def add(self, result: Result, path: Path) -> None:
        """Append to what `save` wrote, so that a run that is killed loses only its current case."""
        self.results.append(result)
        with path.open("a") as file:
            file.write(_serialize(result))


def _serialize(result: Result) -> str:
    return json.dumps(dataclasses.asdict(result)) + "\n"


def _parse_result(stored: dict) -> Result:
    case = Case(**stored["case"] | {"shape": tuple(stored["case"]["shape"])})
    figures = {name: Figures(**values) for name, values in stored["figures"].items()}
    return Result(**stored | {"case": case, "figures": figures})


def load(paths: Sequence[Path]) -> Record:
    """Several runs as one. Where two have the same case, the later file wins."""
    files = [[json.loads(line) for line in path.read_text().splitlines()] for path in paths]
    if not all(lines and "machine" in lines[0] for lines in files):
        raise ValueError(f"expected the results.jsonl of earlier runs, got {[*map(str, paths)]}")
    runs = [lines[0] for lines in files]
    results = (_parse_result(stored) for lines in files for stored in lines[1:])
    return Record(
        "; ".join(dict.fromkeys(run["machine"] for run in runs)),
        [command for run in runs for command in run["commands"]],
        next(filter(None, (run["import_seconds"] for run in reversed(runs))), None),
        list({(result.suite, result.case): result for result in results}.values()),
    )
