"""Build for this machine's GPU, then test and time on it, within one deadline and with no network.

With no stage named, it runs accuracy, streams and headline. Every run builds first, which is quick
the second time. It writes report.md and logs.tar.gz to $OUT, or to build/gpu-check, even after a
timeout or an interrupt.
"""

import argparse
import contextlib
import ctypes
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

START_TIME = time.monotonic()  # Before torch, whose first import can take a minute.
ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402

from benchmarks import record, report  # noqa: E402

#: Each benchmark stage's suites.
BENCHMARKS = {
    "headline": ["headline"],
    "benchmark-pointwise": ["pointwise", "learned", "less_common", "small", "entry_points"],
    "benchmark-rows": ["softmax", "cross_entropy"],
    "benchmark-fused": ["gated", "bias_dropout", "activation_linear"],
    "benchmark-heads": ["linear_cross_entropy", "linear_heads", "heads", "sampler_heads"],
    "benchmark-compile": ["rivals"],
    "benchmark-corners": [
        *("variants", "layouts", "distributions", "modes", "transforms", "odd", "random", "scaling")
    ],
}
#: Each test stage's backend and files. Naming files keeps pytest from importing what they lack.
TESTS = {
    "accuracy": ("native", "tests/test_every_kernel.py"),
    "streams": ("native", "tests/test_cuda.py"),
    "triton": ("triton", "tests/test_every_kernel.py"),
    "bounds": ("native", "tests/**/test_*accuracy.py"),
    "convert": ("native", "tests/convert/test_rms_norm.py tests/convert/test_architectures.py"),
}
SANITIZERS = ("memcheck", "racecheck", "synccheck")
DEFAULT_STAGES = ("accuracy", "streams", "headline")
STAGES = (*TESTS, *SANITIZERS, *BENCHMARKS, "models")

#: In seconds. No stage can take more than half of the default deadline.
STAGE_TIMEOUT = 270
TEST_TIMEOUT = 60
_REPORT_SECONDS = 5
_PR_SET_CHILD_SUBREAPER = 36


class Stage(NamedTuple):
    commands: list[list[str]]
    environment: dict[str, str]


def find_tool(name: str) -> str:
    """The path of a program of the CUDA toolkit, or `name` if it is not installed."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    return shutil.which(name) or shutil.which(name, path=toolkit / "bin") or name


def make_pytest_command(backend: str, patterns: str) -> list[str]:
    paths = (path for pattern in patterns.split() for path in ROOT.glob(pattern))
    files = sorted(str(path.relative_to(ROOT)) for path in paths)
    # With -v each outcome is in the log as soon as it is known.
    command = [sys.executable, "-m", "pytest", "-v", "--tb=line", "-rN", "-p", "no:cacheprovider"]
    # A signal handler cannot run while the main thread waits for a hung kernel. The thread method
    # ends the worker process, and xdist replaces it.
    command += [f"--timeout={TEST_TIMEOUT}", "--timeout-method=thread"]
    worker_count = min(8, os.cpu_count() or 1)  # Each worker holds a CUDA context.
    return [*command, "-n", str(worker_count), "--device", "cuda", "--backend", backend, *files]


def make_stage(name: str, log_directory: Path, should_build: bool) -> Stage:
    python = sys.executable
    if name == "build":
        build = [python, "setup.py", "-q", "build_ext", "--inplace"]
        architecture = "{}.{}".format(*torch.cuda.get_device_capability())
        return Stage(
            [build] * should_build + [[python, "-m", "tools.check_libraries", "cuda"]],
            {
                "ACTIVATIONS_CUDA_LIBRARIES": "cuda,eager",
                "TORCH_CUDA_ARCH_LIST": os.environ.get("TORCH_CUDA_ARCH_LIST", architecture),
            },
        )
    if name in BENCHMARKS:
        options = ["--device", "cuda", "--no-plot", "--out", str(log_directory / name)]
        return Stage([[python, "benchmarks/run.py", *options, "--suite", *BENCHMARKS[name]]], {})
    if name == "models":
        rivals = ["--liger"] if importlib.util.find_spec("liger_kernel") else []
        options = ["--mode", "train", "--seconds", "1", *rivals]
        return Stage([[python, "benchmarks/models.py", *options]], {})
    if name in TESTS:
        return Stage([make_pytest_command(*TESTS[name])], {"OMP_NUM_THREADS": "1"})
    sanitizer = [find_tool("compute-sanitizer"), "--tool", name, "--error-exitcode", "1"]
    sanitizer += ["--target-processes", "all"]
    # Checking torch's and cuBLAS's kernels would take most of the time. Ours are in namespace `ac`.
    sanitizer += ["--kernel-name", "kernel_substring=_ZN2ac"]
    # Torch's allocator hands out parts of large blocks, inside which an overrun is undetected.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name == "memcheck" else {}
    command = [*sanitizer, *make_pytest_command(*TESTS["accuracy"])]
    return Stage([command], {"OMP_NUM_THREADS": "1", **uncached})


def list_child_processes() -> list[int]:
    pids = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == os.getpid():
                pids.append(int(stat.parent.name))
    return pids


def kill_descendants() -> None:
    """Orphans become this process's children. Killing a process group would miss ninja's."""
    while pids := list_child_processes():
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def run_command(
    command: Sequence[str], environment: dict[str, str], log: TextIO, deadline: float
) -> str:
    """Return the outcome. None of the command's processes outlives this call."""
    print("$", shlex.join(command), file=log, flush=True)
    if not shutil.which(command[0]):
        return f"FAILED: {command[0]} was not found"
    # The build needs `ninja`, which is beside an environment's Python.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"} | environment
    try:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        status = process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return "TIMEOUT"
    finally:
        kill_descendants()
    return f"FAILED: exit status {status}" if status else "passed"


def run_stage(stage: Stage, log_path: Path, deadline: float) -> str:
    with log_path.open("w") as log:
        for command in stage.commands:
            if (outcome := run_command(command, stage.environment, log, deadline)) != "passed":
                break
    return outcome


def format_details(name: str, log_directory: Path, passed: bool) -> str:
    """A benchmark's finished cases, a count of tests, and the end of a failure's log."""
    parts, log = [], (log_directory / f"{name}.log").read_text(errors="replace")
    if (results := log_directory / name / "results.jsonl").exists() and results.stat().st_size:
        tables = report.markdown(record.load([results]))
        parts.append(tables.removeprefix("# Benchmark").replace("\n## ", "\n### ").strip())
    if name == "models":
        parts.append("\n".join(line for line in log.splitlines() if line.startswith("|")))
    words = Counter(log.split())
    if counts := [f"{words[w]} {w.lower()}" for w in ("PASSED", "FAILED", "ERROR") if words[w]]:
        parts.append(f"Tests: {', '.join(counts)}.")
    if not passed:
        parts.append("\n".join(f"    {line[:200]}" for line in log.splitlines()[-30:]))
    return "\n\n".join(parts)


def write_report(
    outcomes: Mapping[str, str], log_directory: Path, output_directory: Path, machine: str
) -> None:
    lines = ["# GPU check", "", machine, "", "| stage | result |", "|---|---|"]
    lines += [f"| {name} | {outcome} |" for name, outcome in outcomes.items()]
    for name, outcome in outcomes.items():
        if (log_directory / f"{name}.log").exists():
            details = format_details(name, log_directory, outcome.startswith("passed"))
            lines += ["", f"## {name}", "", details]
    (output_directory / "report.md").write_text("\n".join(lines) + "\n")
    with tarfile.open(output_directory / "logs.tar.gz", "w:gz") as archive:
        archive.add(log_directory, "logs")


def run_stages(
    stages: Mapping[str, Stage],
    log_directory: Path,
    output_directory: Path,
    machine: str,
    deadline: float,
    stage_timeout: float,
) -> bool:
    """Return whether all passed. Only a failure of the first stage stops the others."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    outcomes = dict.fromkeys(stages, "not run")
    try:
        for index, (name, stage) in enumerate(stages.items()):
            if (start := time.monotonic()) >= deadline:
                break
            outcomes[name] = "INTERRUPTED"
            write_report(outcomes, log_directory, output_directory, machine)
            print(f"{name}: ", end="", flush=True)
            stage_deadline = min(deadline, start + stage_timeout)
            outcome = run_stage(stage, log_directory / f"{name}.log", stage_deadline)
            outcomes[name] = f"{outcome}, after {time.monotonic() - start:.0f} s"
            print(outcomes[name], flush=True)
            if index == 0 and outcome != "passed":
                break
    except KeyboardInterrupt:
        print("interrupted")
    write_report(outcomes, log_directory, output_directory, machine)
    return all(outcome.startswith("passed") for outcome in outcomes.values())


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="stage", help=", ".join(["build", *STAGES]))
    add("--seconds", type=float, default=540, help="the deadline of the whole run (%(default)s)")
    add("--stage-timeout", type=float, default=STAGE_TIMEOUT, help="in seconds (%(default)s)")
    add("--no-build", action="store_true", help="use the library that is already built")
    options = parser.parse_args(arguments)
    if unknown := set(options.stages) - {"build", *STAGES}:
        parser.error(
            f"no stage named {', '.join(sorted(unknown))}; choose from {', '.join(STAGES)}"
        )
    if not torch.cuda.is_available():
        reason = "sees none" if torch.version.cuda else "was built without CUDA"
        sys.exit(
            f"gpu-check needs an NVIDIA GPU, and torch {torch.__version__} {reason}. "
            "`make test-all` checks the CUDA source without one."
        )

    output_directory = Path(os.environ.get("OUT") or ROOT / "build" / "gpu-check").resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    with tempfile.TemporaryDirectory() as temporary:
        log_directory, names = Path(temporary), ["build", *(options.stages or DEFAULT_STAGES)]
        stages = {name: make_stage(name, log_directory, not options.no_build) for name in names}
        deadline = START_TIME + options.seconds - _REPORT_SECONDS
        passed = run_stages(
            stages, log_directory, output_directory, machine, deadline, options.stage_timeout
        )
    print(f"Report: {output_directory / 'report.md'}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
