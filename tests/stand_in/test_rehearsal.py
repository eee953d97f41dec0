"""`make demo` and `make gpu-check`, as far as they go where every value reads as zero."""

import os
import re
import runpy
import subprocess
import sys
import tarfile

import pytest
from harness.stand_in import cost

from tools.gpu_check import ROOT

pytestmark = pytest.mark.stand_in


def test_the_demo_reaches_our_kernels(capsys):
    demo = runpy.run_path(str(ROOT / "examples" / "demo.py"))
    names = " ".join({launch.name for launch in cost(demo["main"], warm_up=False).ours})
    assert all(part in names for part in ("Gelu", "Mish", "CrossEntropyBackward"))
    assert "Stand-in H100" in capsys.readouterr().out


def test_the_default_gpu_check_runs_every_stage_on_a_bare_machine(tmp_path):
    bare, out = tmp_path / "bare", tmp_path / "out"
    bare.mkdir()
    absent = (
        "playwright",
        "transformers",
        "hypothesis",
        "scipy",
        "matplotlib",
        "tabulate",
    )
    (bare / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    )
    # A T4's small cache means few buffers to rotate.
    environment = {
        "OUT": str(out),
        "PYTHONPATH": f"{bare}:{os.environ['PYTHONPATH']}",
        "STAND_IN_GPUS": "T4",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "xdist.plugin,pytest_timeout",
    }
    command = [sys.executable, "tools/gpu_check.py", "--no-build"]
    assert subprocess.run(command, cwd=ROOT, env=os.environ | environment).returncode == 1

    assert sorted(path.name for path in out.iterdir()) == ["logs.tar.gz", "report.md"]
    report = (out / "report.md").read_text()
    assert re.findall(r"^\| (\w+) \| (passed|FAILED)", report, re.MULTILINE) == [
        ("build", "passed"),
        ("accuracy", "FAILED"),
        ("streams", "FAILED"),
        ("headline", "passed"),
    ]
    assert "native backend" in report and "pointwise: speed / cuDNN" in report
    # Each test got as far as comparing values.
    with tarfile.open(out / "logs.tar.gz") as archive:
        for stage in ("accuracy", "streams"):
            log = archive.extractfile(f"logs/{stage}.log").read().decode()
            errors = re.findall(r"^/\S+:\d+: (\w+)", log, re.MULTILINE)
            assert len(errors) == log.split().count("FAILED") > 20 and " ERROR " not in log
            assert set(errors) <= {"AssertionError", "assert"}
