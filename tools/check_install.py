"""Installs the package in new environments outside the checkout, in each way that a user might.

It downloads several builds of torch. uv finds or fetches the Pythons. The older CPU is emulated,
which needs qemu-user.
"""

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from checkout import copy_to

from activations_cuda.dispatch import native

OLDEST_TORCH, OLDEST_PYTHON, NEWEST_PYTHON = "torch==2.11.*", "3.12", "3.15"
CLANG = os.environ.get("CLANG", "clang")
BUILD_TOOLS = ("pip", "setuptools", "ninja")
#: Only the wheel is built whole.
ONE_LIBRARY = {"ACTIVATIONS_CUDA_LIBRARIES": f"{native.get_library_name('cpu')},eager"}

#: Trains a small network, then prints the backend that served it.
TRAIN = """
import torch
import activations_cuda as ac

torch.manual_seed(0)
x = torch.randn(256, 8)
labels = (x[:, 0] * x[:, 1] > 0).long()
model = torch.nn.Sequential(torch.nn.Linear(8, 16), ac.GELU(), ac.GatedMLP(16, 32, 2))
optimizer = torch.optim.Adam(model.parameters(), 0.02)
for _ in range(60):
    optimizer.zero_grad()
    loss = ac.CrossEntropyLoss()(model(x), labels)
    loss.backward()
    optimizer.step()
assert loss < 0.2, loss
print("served by", ac.backend_for(x))
"""


class CheckError(Exception):
    """A step did not do what a user would expect."""


def run_command(*command: object, cwd: Path, should_fail: bool = False, **variables: str) -> str:
    """The output of a command that must succeed, or must fail."""
    process = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if bool(process.returncode) != should_fail:
        raise CheckError(
            f"{command[:6]} ended with status {process.returncode}:\n{process.stdout[-3000:]}"
        )
    return process.stdout


def assert_contains(output: str, text: str, times: int = 1) -> None:
    if output.count(text) != times:
        raise CheckError(f"expected {text!r} {times} time(s) in:\n{output[-3000:]}")


class Checks:
    """Each public method is one check."""

    def __init__(self, directory: Path, cpu_torch: str | None) -> None:
        self._directory, self._cpu_torch = directory, cpu_torch

    def _make_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._directory))

    def _make_environment(self, *requirements: object, python: str = sys.executable) -> Path:
        """The Python of a new environment. uv links packages from its cache, which is quick."""
        home = self._make_directory()
        run_command("uv", "venv", "--python", python, home, cwd=home)
        run_command("uv", "pip", "install", "--python", home, *requirements, cwd=home)
        return home / "bin" / "python"

    def _make_torch_environment(self) -> Path:
        return self._make_environment(f"torch=={torch.__version__.partition('+')[0]}", *BUILD_TOOLS)

    def _pip_install(self, python: Path, *arguments: object, **options: object) -> str:
        """`pip install`, with the environment activated."""
        path = {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
        install = (python, "-m", "pip", "install", "-v")
        return run_command(*install, *arguments, cwd=self._directory, **path | options)

    def _train(self, *python: object, backend: str = "native", cwd: Path | None = None) -> str:
        output = run_command(*python, "-c", TRAIN, cwd=cwd or self._directory)
        assert_contains(output, f"served by {backend}")
        assert_contains(output, "activations_cuda serves", times=backend != "native")
        return output

    @functools.cached_property
    def _distributions(self) -> Path:
        """An sdist, and the wheel built from it in isolation."""
        tree = copy_to(self._make_directory())
        run_command("uv", "build", cwd=tree)
        return tree / "dist"

    def _train_wheel(self, *requirements: object, python: str = sys.executable) -> None:
        self._train(
            self._make_environment(*self._distributions.glob("*.whl"), *requirements, python=python)
        )

    def directory_in_isolation(self) -> None:
        python, tree = self._make_torch_environment(), copy_to(self._make_directory())
        self._pip_install(python, tree, **ONE_LIBRARY)
        self._train(python)
        assert_contains(self._train(python, backend="reference", cwd=tree), "start it elsewhere")

    def git_url_without_isolation(self) -> None:
        python, tree = self._make_torch_environment(), copy_to(self._make_directory())
        run_command("git", "init", cwd=tree)
        run_command("git", "add", ".", cwd=tree)
        run_command(
            "git", "-c", "user.name=check", "-c", "user.email=", "commit", "-m", "Copy", cwd=tree
        )
        self._pip_install(python, "--no-build-isolation", f"git+{tree.as_uri()}", **ONE_LIBRARY)
        self._train(python)

    def sdist_with_uv(self) -> None:
        python = self._make_torch_environment()
        (sdist,) = self._distributions.glob("*.tar.gz")
        run_command(
            "uv", "pip", "install", "--python", python, sdist, cwd=self._directory, **ONE_LIBRARY
        )
        self._train(python)

    def wheel_with_pip(self) -> None:
        python = self._make_torch_environment()
        self._pip_install(python, *self._distributions.glob("*.whl"))
        self._train(python)

    def wheel_on_oldest_torch(self) -> None:
        self._train_wheel(OLDEST_TORCH, python=OLDEST_PYTHON)

    def wheel_on_newest_torch(self) -> None:
        for python in (OLDEST_PYTHON, NEWEST_PYTHON):
            self._train_wheel(python=python)

    def wheel_on_cpu_torch(self) -> None:
        self._train_wheel(self._cpu_torch or "--torch-backend=cpu")

    def wheel_on_an_older_cpu(self) -> None:
        python = self._make_torch_environment()
        self._pip_install(python, *self._distributions.glob("*.whl"))
        for model in ("Nehalem", "Haswell"):
            self._train("qemu-x86_64", "-cpu", model, python)

    def clang_on_newest_python(self) -> None:
        """A source install, and the kernel tests on the installed package. `.ci/run` runs this."""
        tree = copy_to(self._make_directory())
        test_group = f"--group={tree / 'pyproject.toml'}:test"
        python = self._make_environment("pip", test_group, python=NEWEST_PYTHON)
        compilers = {"CC": CLANG, "CXX": CLANG.replace("clang", "clang++")}
        output = self._pip_install(python, "--no-build-isolation", tree, **ONE_LIBRARY, **compilers)
        if f"{compilers['CXX']} -MMD" not in output:
            raise CheckError(f"the build did not use {compilers['CXX']}:\n{output[-3000:]}")
        self._train(python)
        shutil.rmtree(tree / "activations_cuda")
        tests = ("-q", "-n", "auto", "-m", "kernel", "--backend", "native")
        run_command(python, "-m", "pytest", *tests, cwd=tree, OMP_NUM_THREADS="1")

    def nvcc_from_wheels(self) -> None:
        """With the system's toolkit hidden, an isolated build still gives the CUDA library."""
        python, tree = self._make_torch_environment(), copy_to(self._make_directory())
        variables = {"CUDA_HOME": str(self._make_directory()), "TORCH_CUDA_ARCH_LIST": "9.0"}
        self._pip_install(python, tree, ACTIVATIONS_CUDA_LIBRARIES="cuda", **variables)
        output = run_command(python, tree / "tools" / "check_libraries.py", cwd=self._directory)
        assert_contains(output, "activations_cuda: the ")

    def no_nvcc(self) -> None:
        """With neither a toolkit nor its wheels, the build says so and gives the CPU libraries."""
        python, tree = self._make_torch_environment(), copy_to(self._make_directory())
        hidden = {"CUDA_HOME": str(self._make_directory())}
        output = self._pip_install(python, "--no-build-isolation", tree, **hidden)
        if "skipping the CUDA library" not in output:
            raise CheckError(f"the build did not report the missing nvcc:\n{output[-3000:]}")
        self._train(python)

    def no_compiler(self) -> None:
        python = self._make_torch_environment()
        self._pip_install(
            python, "--no-build-isolation", copy_to(self._make_directory()), PATH=str(python.parent)
        )
        assert_contains(self._train(python, backend="reference"), "install a C++ compiler")

    def compile_error(self) -> None:
        tree = copy_to(self._make_directory())
        (tree / "csrc" / "core" / "storage.h").write_text("#error planted\n")
        output = self._pip_install(
            self._make_torch_environment(), "--no-build-isolation", tree, should_fail=True
        )
        if "#error planted" not in output:
            raise CheckError(f"the install did not show the compiler's error:\n{output[-3000:]}")


def main() -> int:
    names = [name for name in vars(Checks) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", nargs="+", choices=names, default=names)
    parser.add_argument("--cpu-torch", help="a CPU-only torch's wheel (default: uv finds one)")
    options, failures = parser.parse_args(), 0
    if not shutil.which("uv"):
        sys.exit("uv was not found: `make install-check` installs it.")
    with tempfile.TemporaryDirectory() as directory:
        checks = Checks(Path(directory), options.cpu_torch)
        for name in options.check:
            start, result = time.monotonic(), "passed"
            try:
                getattr(checks, name)()
            except (CheckError, OSError) as failure:
                result, failures = f"FAILED: {failure}", failures + 1
            print(f"{name} ({time.monotonic() - start:.0f} s): {result}", flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
