"""Benchmark activations_cuda beside its rivals. See `python benchmarks/run.py --help`."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parent.parent))

from benchmarks import report, selection
from benchmarks.harness import measure
from benchmarks.record import Record, describe_machine, load
from benchmarks.rivals import RIVALS
from benchmarks.suites import Job
from benchmarks.timing import configure_allocator, import_seconds


def run(jobs: Sequence[Job], budget: float, record: Record, path: Path) -> None:
    record.save(path)
    # There is no way back to the default heap, so its cases go first.
    for number, job in enumerate(sorted(jobs, key=lambda job: job.case.heap != "default"), 1):
        print(f"[{number}/{len(jobs)}] {job.case}", file=sys.stderr, flush=True)
        if job.case.device == "cpu":
            configure_allocator(job.case.heap)
        rivals = {name: RIVALS[name] for name in job.rivals}
        record.add(measure(job.suite, job.case, rivals, budget if job.timed else None), path)


def write_report(record: Record, output_directory: Path, with_plot: bool) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    record.save(output_directory / "results.jsonl")
    text = report.markdown(record)
    (output_directory / "results.md").write_text(text)
    if with_plot:
        from benchmarks import plot

        with_plot = plot.draw(record, output_directory / "speed.png")
    names = f"results.md, results.jsonl{' and speed.png' * with_plot}"
    print(f"{text}\nWrote {names} in {output_directory}")


def main(arguments: Sequence[str]) -> int:
    """Returns 1 if a result of ours was wrong. A missed target is reported, and is no failure."""
    parser = selection.make_parser()
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    try:
        earlier = load(options.report) if options.report else None
        jobs = selection.select(options)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if earlier:
        write_report(earlier, options.out, options.plot)
        return 0
    if not jobs:
        parser.error("no case matches these options")
    if options.list:
        for job in jobs:
            print(f"{job.suite}: {job.case}: {', '.join(job.rivals)}")
        return 0

    machine = describe_machine(options.device, torch.get_num_threads())
    record = Record(machine, [shlex.join(["python", "benchmarks/run.py", *arguments])])
    if any(job.suite == "entry_points" for job in jobs):
        record.import_seconds = import_seconds()
    options.out.mkdir(parents=True, exist_ok=True)
    try:
        run(jobs, options.seconds, record, options.out / "results.jsonl")
    finally:  # An interrupted run keeps what it has measured.
        write_report(record, options.out, options.plot)
    rejected = {name for result in record.results for name in result.rejected}
    return int(any(name.startswith("ours") for name in rejected))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
