"""The host build aborts when threads meet at different barriers or shuffles."""

import subprocess
from pathlib import Path

import pytest

PROGRAM = Path(__file__).parents[2] / "build" / "cuda_host" / "divergent_kernels"

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("cuda_host_backend")]


@pytest.mark.parametrize(
    ("primitive", "split", "expected_error"),
    [
        ("barrier", 0, ""),
        ("barrier", 5, "different barriers"),
        ("barrier", 32, "different barriers"),
        ("shuffle", 5, "different shuffles"),
        ("shuffle", 32, ""),  # Each warp is uniform.
    ],
)
def test_only_divergent_synchronization_aborts(primitive, split, expected_error):
    process = subprocess.run([PROGRAM, primitive, str(split)], capture_output=True, text=True)
    assert expected_error in process.stderr
    assert bool(process.returncode) == bool(expected_error)
