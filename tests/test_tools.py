"""The logic of the checks in tools/, which are too slow to run here, or need a GPU."""

import importlib
import re
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest
import torch

from benchmarks.suites import Planner
from tools import gpu_check


def test_each_mutation_matches_the_source_once(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.syspath_prepend(gpu_check.ROOT / "tools")
    for name, fault in importlib.import_module("check_mutations").FAULTS.items():
        assert (gpu_check.ROOT / fault.path).read_text().count(fault.original) == 1, name


def test_gpu_stages_cover_every_benchmark_suite_once() -> None:
    staged = [suite for suites in gpu_check.BENCHMARKS.values() for suite in suites]
    assert sorted(staged) == sorted({job.suite for job in Planner("cuda", 1, 0).jobs()})


def test_gpu_check_exits_without_a_gpu(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs an NVIDIA GPU"):
        gpu_check.main([])


def start_stages(
    output_directory: Path, seconds: float, stage_timeout: float = 60, **programs: str
) -> subprocess.Popen:
    """In a process of their own, since the check ends all of its process's children."""
    script = f"""
import sys, time
from pathlib import Path
from tools.gpu_check import Stage, run_stages
commands = {{name: [sys.executable, "-c", text] for name, text in {programs}.items()}}
stages = {{n: Stage([["absent"] if n == "lost" else c], {{}}) for n, c in commands.items()}}
out = Path({str(output_directory)!r})
(out / "logs").mkdir()
deadline = time.monotonic() + {seconds}
sys.exit(not run_stages(stages, out / "logs", out, "a machine", deadline, {stage_timeout}))
"""
    return subprocess.Popen([sys.executable, "-c", script], cwd=gpu_check.ROOT)


#: Starts a grandchild in a session of its own, prints its number, and hangs.
HANGING_PROGRAM = (
    "import subprocess, time; print('PASSED pid', "
    "subprocess.Popen(['sleep', '60'], start_new_session=True).pid); time.sleep(60)"
)


def assert_no_process_remains(report: str) -> None:
    assert not Path("/proc", re.search(r"PASSED pid (\d+)", report)[1]).exists()


@pytest.mark.slow
def test_each_stage_gets_its_outcome_within_one_deadline(tmp_path: Path) -> None:
    wrong = "raise SystemExit('wrong ' + 'value')"
    check = start_stages(
        tmp_path, 3, build="pass", wrong=wrong, lost="", slow=HANGING_PROGRAM, late="pass"
    )
    assert check.wait() == 1
    report = (tmp_path / "report.md").read_text()
    for expected in (
        *("build | passed", "wrong | FAILED: exit status 1", "wrong value", "absent was not found"),
        *("slow | TIMEOUT", "late | not run"),
    ):
        assert expected in report
    assert_no_process_remains(report)
    with tarfile.open(tmp_path / "logs.tar.gz") as archive:
        assert "logs/slow.log" in archive.getnames()


@pytest.mark.slow
def test_hung_stage_times_out_and_later_stages_run(tmp_path: Path) -> None:
    check = start_stages(
        tmp_path, 60, stage_timeout=3, build="pass", hung=HANGING_PROGRAM, late="pass"
    )
    assert check.wait() == 1
    report = (tmp_path / "report.md").read_text()
    assert "hung | TIMEOUT" in report and "late | passed" in report
    assert_no_process_remains(report)


def test_report_is_written_after_sigterm(tmp_path: Path) -> None:
    check, log = start_stages(tmp_path, 60, build=HANGING_PROGRAM), tmp_path / "logs" / "build.log"
    while check.poll() is None and not (log.exists() and log.read_text().count("\n") == 2):
        time.sleep(0.05)
    check.terminate()
    assert check.wait() == 1
    report = (tmp_path / "report.md").read_text()
    assert "build | INTERRUPTED" in report
    assert_no_process_remains(report)
