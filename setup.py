"""Builds one kernel library for each CPU instruction set, and one for CUDA if an nvcc works.

It also builds `eager`, the optional module that runs eager calls without Python.
ACTIVATIONS_CUDA_LIBRARIES, such as "cpu_avx2,cuda,eager", limits the build to those libraries.
"""

import functools
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
from importlib import metadata
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

CSRC = Path("csrc")
BINDINGS = "bindings/*.cpp"
KERNEL_HEADERS = [f"{name}/*.h" for name in ("bindings", "core", "cpu", "cuda", "math")]
# Contraction is off so that a result never depends on which copy of a loop computed it.
CXX_FLAGS = ["-std=c++20", "-O2", "-g0", "-ffp-contract=off", "-fno-strict-aliasing"]
CXX_FLAGS += ["-fvisibility=hidden", "-Wno-psabi", "-DTORCH_TARGET_VERSION=0x020B000000000000"]
# GCC 12 warns of uninitialised values inside its own AVX-512 headers.
CPU_FLAGS = ["-fno-math-errno", "-fno-trapping-math", "-Wno-uninitialized"]
GCC_FLAGS = ["-fvect-cost-model=dynamic", "-Wno-maybe-uninitialized"]
CLANG_FLAGS = ["-Wno-missing-braces"]
NVCC_FLAGS = ["-std=c++20", "-O2", "--fmad=false", "--expt-relaxed-constexpr", "-DAC_CUDA"]
# Without NDEBUG, some of torch's classes have another layout than in its libraries.
EAGER_FLAGS = ["-std=c++20", "-O2", "-g0", "-DNDEBUG", "-fvisibility=hidden"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mbmi2"]
INSTRUCTION_SETS = {"cpu_portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"cpu_avx2": AVX2, "cpu_avx512": AVX512}
# With no GPU to query. Later GPUs compile the PTX when they first load it, which takes a minute.
DEFAULT_ARCHITECTURES = "8.0;9.0+PTX"
TRIAL_SOURCE = "#include <cuda_bf16.h>\n__global__ void trial(__nv_bfloat16* x) { x[0] = x[1]; }\n"


def log(message: str) -> None:
    """Print a message whose every line `make build` can tell from the compilers' output."""
    print(textwrap.indent(message, "activations_cuda: "), flush=True)


def list_sources(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in CSRC.glob(pattern))


def get_extension_options(name: str, sources: list[str]) -> dict[str, object]:
    return {
        "name": f"activations_cuda.lib.{name}",
        "sources": sources,
        "depends": [*list_sources(*KERNEL_HEADERS, BINDINGS), "setup.py"],
        "include_dirs": [str(CSRC.resolve())],
        "py_limited_api": True,
    }


def make_cpu_extension(name: str) -> Extension:
    version = subprocess.check_output([cpp_extension.get_cxx_compiler(), "--version"], text=True)
    tuning = CPU_FLAGS + (CLANG_FLAGS if "clang" in version else GCC_FLAGS)
    return cpp_extension.CppExtension(
        **get_extension_options(name, list_sources("cpu/*.cpp")),
        extra_compile_args=[*CXX_FLAGS, *tuning, *INSTRUCTION_SETS[name]],
    )


def make_eager_extension() -> Extension:
    return cpp_extension.CppExtension(
        "activations_cuda.lib.eager",
        list_sources("eager/*.cpp"),
        depends=list_sources("eager/*.h"),
        include_dirs=[str(CSRC.resolve())],
        extra_compile_args=[*EAGER_FLAGS],
        optional=True,
    )


def get_cuda_major_version() -> str:
    return torch.version.cuda.partition(".")[0]


def find_cuda_toolkits() -> list[str]:
    """The toolkits of torch's major CUDA version: the system's, then that of NVIDIA's wheels."""
    if torch.version.cuda is None:
        return []
    home = cpp_extension.CUDA_HOME
    compilers = [shutil.which("nvcc", path=home and f"{home}/bin")]
    for wheel in metadata.distributions(name="nvidia-cuda-nvcc"):
        compilers += [file.locate() for file in wheel.files if file.match("bin/nvcc")]
    toolkits = []
    for nvcc in filter(None, compilers):
        # nvcc may be a wrapper script, so only it knows where its toolkit is.
        command = [nvcc, "--dryrun", "-E", "-x", "cu", "-"]
        plan = subprocess.run(command, capture_output=True, text=True).stderr
        major = re.search(r"__CUDACC_VER_MAJOR__=(\d+)", plan)
        bin_directory = re.search(r"^#\$ _HERE_=(.*)$", plan, re.MULTILINE)
        if major and bin_directory and major[1] == get_cuda_major_version():
            toolkits.append(str(Path(bin_directory[1]).resolve().parent))
    return list(dict.fromkeys(toolkits))


def make_cuda_extension(toolkit: str, sources: list[str]) -> Extension:
    cpp_extension.CUDA_HOME = toolkit
    if not torch.cuda.is_available():
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", DEFAULT_ARCHITECTURES)
    extension = cpp_extension.CUDAExtension(
        **get_extension_options("cuda", sources),
        extra_compile_args={"cxx": [*CXX_FLAGS, "-DUSE_CUDA"], "nvcc": NVCC_FLAGS},
    )
    # NVIDIA's wheels have no unversioned libcudart.so.
    runtime = f":libcudart.so.{get_cuda_major_version()}"
    extension.libraries = [runtime if name == "cudart" else name for name in extension.libraries]
    return extension


def build_trial_kernel(toolkit: str) -> None:
    """Compile and link one kernel in the current directory, exactly as the library would be."""
    Path("trial.cu").write_text(TRIAL_SOURCE)
    setup(
        script_args=["-q", "build_ext"],
        ext_modules=[make_cuda_extension(toolkit, ["trial.cu"])],
        cmdclass={"build_ext": Build},
    )


def get_trial_error(toolkit: str) -> str | None:
    """Why the toolkit cannot build for this compiler and these GPUs, or None if it can."""
    script = str(Path(__file__).resolve())
    program = f"import runpy; runpy.run_path({script!r})['build_trial_kernel']({toolkit!r})"
    with tempfile.TemporaryDirectory() as directory:
        trial = subprocess.run(
            [sys.executable, "-c", program],
            cwd=directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    if trial.returncode == 0:
        return None
    # The compilers' diagnostics, and the last line, which has torch's own exception.
    *lines, last_line = trial.stdout.splitlines() or [f"exit status {trial.returncode}"]
    diagnostics = [line for line in lines if re.search(r"\b(error|fatal) *:|cannot find", line)]
    return "\n".join([*diagnostics[:5], last_line])


def select_cuda_toolkit() -> str | None:
    toolkits = find_cuda_toolkits()
    for toolkit in toolkits:
        if (error := get_trial_error(toolkit)) is None:
            log(f"building the CUDA library with the toolkit in {toolkit}")
            return toolkit
        log(f"the toolkit in {toolkit} failed a trial build:\n{textwrap.indent(error, '  ')}")
    if torch.version.cuda is None:
        log("skipping the CUDA library: this build of torch has no CUDA")
    else:
        log(f"skipping the CUDA library: no nvcc {get_cuda_major_version()}.x works here")
        log("CUDA tensors will use the Triton kernels. See docs/installing.md.")
    return None


def make_extensions() -> list[Extension]:
    if sys.platform == "win32" or shutil.which(cpp_extension.get_cxx_compiler()) is None:
        log("no GCC or Clang: installing without compiled kernels")
        return []
    known_names = [*INSTRUCTION_SETS, "cuda", "eager"]
    requested = os.environ.get("ACTIVATIONS_CUDA_LIBRARIES")
    names = requested.split(",") if requested else known_names
    if not set(names) <= set(known_names):
        sys.exit(f"ACTIVATIONS_CUDA_LIBRARIES must list some of {known_names}, got {requested!r}")
    extensions = [make_cpu_extension(name) for name in names if name in INSTRUCTION_SETS]
    if "cuda" in names:
        if toolkit := select_cuda_toolkit():
            extensions.append(make_cuda_extension(toolkit, list_sources(BINDINGS, "cuda/*.cu")))
        elif requested:
            sys.exit("ACTIVATIONS_CUDA_LIBRARIES lists cuda, which cannot be built here")
    if "eager" in names:
        extensions.append(make_eager_extension())
    return extensions


class Build(cpp_extension.BuildExtension):
    """Keeps each library's objects apart, since they share sources but not flags."""

    @functools.cached_property
    def cpu_bindings(self) -> list[str]:
        """The bindings' objects. They hold no vector code, so all CPU libraries share them."""
        return self.compiler.compile(
            list_sources(BINDINGS),
            output_dir=os.path.join(self.build_temp, "cpu_bindings"),
            include_dirs=[str(CSRC.resolve()), *cpp_extension.include_paths()],
            extra_postargs=CXX_FLAGS,
        )

    def get_ext_filename(self, name: str) -> str:
        """The name that the package loads. setuptools' own suffix depends on Python's version."""
        path = os.path.join(*name.split("."))
        if os.path.basename(path) != "eager":
            return f"{path}.abi3.so"
        build = f"torch-{torch.__version__}-{torch.version.git_version[:8]}"
        return f"{path}.{build}{sysconfig.get_config_var('EXT_SUFFIX')}"

    def build_extension(self, extension: Extension) -> None:
        if ".cpu_" in extension.name:
            extension.extra_objects = self.cpu_bindings
        shared = self.build_temp
        self.build_temp = os.path.join(shared, extension.name)
        try:
            super().build_extension(extension)
        except RuntimeError as error:  # setuptools ignores only its own errors, not ninja's.
            if not extension.optional:
                raise
            log(f"skipping {extension.name}, so eager calls will run in Python: {error}")
        finally:
            self.build_temp = shared


if __name__ == "__main__":
    setup(
        ext_modules=make_extensions(),
        cmdclass={"build_ext": Build},
        options={"bdist_wheel": {"py_limited_api": "cp312"}},
    )
