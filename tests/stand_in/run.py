"""Runs Python on a machine with no GPU, with a torch that finds some. See docs/stand-in.md.

    python tests/stand_in/run.py SCRIPT [ARGUMENT ...]
    python tests/stand_in/run.py -m MODULE [ARGUMENT ...]

STAND_IN_GPUS lists the GPUs, from H100, A100 and T4.
"""

import os
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = ROOT / "build" / "stand_in" / "libcuda.so.1"
GPUS = ("H100", "A100", "T4")


def restart_with_the_library():
    gpus = os.environ.setdefault("STAND_IN_GPUS", "H100,H100,T4")
    if not set(gpus.split(",")) <= set(GPUS):
        sys.exit(f"STAND_IN_GPUS must list some of {', '.join(GPUS)}; got {gpus!r}")
    make = ["make", "-s", "-f", "tests/stand_in/Makefile", f"PYTHON={sys.executable}"]
    if subprocess.run(make, cwd=ROOT).returncode:
        sys.exit("The stand-in did not build. It needs nvcc, and a CUDA build of torch.")
    for name, first in {"LD_PRELOAD": LIBRARY, "PYTHONPATH": ROOT / "tests"}.items():
        os.environ[name] = ":".join(filter(None, [str(first), os.environ.get(name)]))
    os.environ["TRITON_LIBCUDA_PATH"] = str(LIBRARY.parent)
    # Tuning results from these GPUs must never reach the caches that a real one reads.
    os.environ["TRITON_CACHE_DIR"] = str(LIBRARY.parent / "triton")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(LIBRARY.parent / "inductor")
    os.execv(sys.executable, sys.orig_argv)


def main():
    if sys.argv[1:] in ([], ["-m"], ["-h"], ["--help"]):
        sys.exit(__doc__)
    if str(LIBRARY) not in os.environ.get("LD_PRELOAD", ""):
        restart_with_the_library()
    runpy.run_path(str(ROOT / "tests/harness/stand_in.py"))  # It turns cuDNN off.

    if sys.argv[1] == "-m":
        sys.argv, sys.path[0] = sys.argv[2:], os.getcwd()
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = sys.argv[1:]
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
