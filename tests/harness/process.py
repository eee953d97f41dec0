"""A fresh interpreter, for what depends on the environment or would spoil this process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import activations_cuda as ac


def run_python(source, **environment):
    """Runs `source` with `torch`, `ac` and `AF` imported, and returns the finished process."""
    imports = "import torch, activations_cuda as ac, activations_cuda.functional as AF\n"
    return subprocess.run(
        [sys.executable, "-c", imports + textwrap.dedent(source)],
        cwd=Path(ac.__file__).parent.parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
