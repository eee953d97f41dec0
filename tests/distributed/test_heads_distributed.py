"""Heads on DTensors give what one process computes alone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import activations_cuda as ac


@pytest.mark.slow
@pytest.mark.cpu
def test_two_processes_match_one(tmp_path):
    script = Path(__file__).with_name("two_process_heads.py")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join(str(Path(f).parents[1]) for f in (ac.__file__, __file__)),
    }
    processes = [
        subprocess.Popen([sys.executable, script, rank, tmp_path / "store"], env=environment)
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
