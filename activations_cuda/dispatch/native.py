"""The compiled kernels: one library for each CPU instruction set, and one for CUDA."""

import functools
from pathlib import Path

import torch

from .registry import kernels

LIBRARIES = Path(__file__).parent.parent / "lib"
_CLONE = LIBRARIES.parent.parent
_IS_CLONE = (_CLONE / "csrc").is_dir()
_BUILD = "python setup.py build_ext --inplace"
_INSTALL = "pip install -v --no-build-isolation --no-cache-dir ."
_REBUILD = f"then reinstall with `{_INSTALL}`"
#: How to build for the running torch and Python.
REBUILD = f"run `{_BUILD}` in {_CLONE}" if _IS_CLONE else f"reinstall with `{_INSTALL}`"


def get_library_name(device_type: str) -> str:
    """The library for this kind of device on this machine."""
    if device_type != "cpu":
        return device_type
    capability = torch.backends.cpu.get_cpu_capability()
    return {"AVX512": "cpu_avx512", "AVX2": "cpu_avx2"}.get(capability, "cpu_portable")


def get_library_path(device_type: str) -> Path:
    return LIBRARIES / f"{get_library_name(device_type)}.abi3.so"


@functools.cache
def get_unavailable_reason(device: torch.device) -> str | None:
    """Why these kernels cannot run on `device`, or None once they are loaded and can."""
    path = get_library_path(device.type)
    if device.type == "cuda" and torch.version.hip is not None:
        return "the CUDA library does not build for ROCm, and no backend has been tested there"
    if device.type == "cuda" and torch.version.cuda is None:
        return "this build of torch has no CUDA"
    if not path.exists():
        if _IS_CLONE:
            return (
                f"{path} was not built, and Python is importing this clone's sources: start it "
                f"elsewhere to use an installed copy, or run `{_BUILD}` in {_CLONE}"
            )
        if device.type == "cuda":
            return f"{path} was not built: reinstall with `{_INSTALL}`, and read the build's output"
        return f"{path} was not built: install a C++ compiler, {_REBUILD}"
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        return f"{path} does not load ({error.__cause__}): keep this torch, {_REBUILD}"
    if device.type == "cuda":
        probe = torch.empty(1, device=device, dtype=torch.float32)
        try:
            kernels.activate_("native", probe, "relu")
        except RuntimeError as error:
            return f"{path} does not run on {device} ({error}): on this machine, {_REBUILD}"
    return None
