"""DTensors, DDP, FSDP2 and tensor parallelism, on two gloo processes over loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import two_processes

import activations_cuda as ac


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """Each process's traceback for each check. They meet through a file, so no port is fixed."""
    output_directory = tmp_path_factory.mktemp("gloo")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join(str(Path(f).parents[1]) for f in (ac.__file__, __file__)),
    }
    processes = [
        subprocess.Popen(
            [sys.executable, two_processes.__file__, rank, output_directory], env=environment
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((output_directory / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.slow
@pytest.mark.parametrize("name", two_processes.CHECKS)
def test_two_processes_match_one(failures, name):
    for tracebacks in failures:
        assert not tracebacks[name], tracebacks[name]
