"""Cross-compiles the Arm library, and runs the accuracy tests on it under qemu-user.

It needs Debian's g++-aarch64-linux-gnu, qemu-user and mmdebstrap. The Arm Python and its packages
are kept in build/arm. On an Arm machine, `make test` covers all of this.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from checkout import ROOT, copy_to

import setup

SYSTEM = ROOT / "build" / "arm" / "system"
PACKAGES = ROOT / "build" / "arm" / "packages"
COMPILER = "aarch64-linux-gnu-g++"
#: The first release of Debian whose Python is new enough.
RELEASE = "trixie"


def run_command(*command: object, **options: object) -> None:
    subprocess.run([str(word) for word in command], check=True, **options)


def install_system() -> None:
    if not SYSTEM.exists():
        SYSTEM.parent.mkdir(parents=True, exist_ok=True)
        packages = "--include=python3,libstdc++6"
        run_command("mmdebstrap", "--variant=extract", "--arch=arm64", packages, RELEASE, SYSTEM)
    version = next(SYSTEM.glob("usr/bin/python3.*")).name.removeprefix("python")
    run_command(
        *("uv", "pip", "install", "-q", "--target", PACKAGES, "--python-version", version),
        *("--python-platform", "aarch64-manylinux_2_36"),
        *("torch==2.11.*", "hypothesis", "mpmath", "pytest", "scipy"),
    )


def build_library(tree: Path) -> None:
    torch = PACKAGES / "torch"
    flags = [*setup.CXX_FLAGS, *setup.CPU_FLAGS, *setup.GCC_FLAGS, "-fPIC", "-Icsrc"]
    sources = [*tree.glob("csrc/cpu/*.cpp"), *tree.glob("csrc/bindings/*.cpp")]

    def compile_one(source: Path) -> str:
        run_command(
            COMPILER, *flags, f"-I{torch}/include", "-c", source, "-o", f"{source}.o", cwd=tree
        )
        return f"{source}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sources))
    library = tree / "activations_cuda" / "lib" / "cpu_portable.abi3.so"
    run_command(COMPILER, "-shared", *objects, f"-L{torch}/lib", "-ltorch_cpu", "-o", library)


def main() -> int:
    for program in (COMPILER, "qemu-aarch64", "mmdebstrap"):
        if not shutil.which(program):
            sys.exit(f"{program} was not found.\n{__doc__}")
    install_system()
    with tempfile.TemporaryDirectory() as directory:
        tree = copy_to(Path(directory))
        build_library(tree)
        python = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", SYSTEM, SYSTEM / "usr/bin/python3"]
        tests = sys.argv[1:] or sorted(tree.glob("tests/**/test_*_accuracy.py"))
        return subprocess.call(
            [*python, "-m", "pytest", "-q", "-m", "kernel", "--backend", "native", *tests],
            cwd=tree,
            env={"PYTHONPATH": str(PACKAGES), "OMP_NUM_THREADS": "1"}
            | {"PATH": os.environ["PATH"]},
        )


if __name__ == "__main__":
    sys.exit(main())
