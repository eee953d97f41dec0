"""What is installed, which backend serves each device, and why the others do not."""

import os
import platform
import warnings
from importlib import metadata
from pathlib import Path

import torch

from ..dispatch import backends, eager, native

_OVERRIDE = "ACTIVATIONS_CUDA_BACKEND"


def _get_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe_device(device: torch.device, hardware: str) -> list[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The lines below say the same.
            selected = backends.resolve_backend(os.environ.get(_OVERRIDE) or None, device)
    except RuntimeError:
        selected = f"nothing, because {_OVERRIDE} names an absent backend"
    lines = ["", f"{device} ({hardware}): served by {selected}"]
    for name in backends.NAMES:
        if (reason := backends.get_unavailable_reason(name, device)) is not None:
            state = f"unavailable: {reason}"
        else:
            state = "in use" if name == selected else "available"
            state += f" ({native.get_library_path(device.type).name})" if name == "native" else ""
        lines.append(f"  {name:<10} {state}")
    return lines


def _describe_eager_path() -> str:
    if eager.module is None:
        return f"eager calls: Python, which is slower on small tensors. {eager.unavailable_reason}"
    return f"eager calls: C++ on the native backend ({eager.get_module_path().name})"


def describe() -> str:
    """The text of `python -m activations_cuda info`."""
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    versions = {
        "activations_cuda": f"{_get_version('activations_cuda')} ({Path(__file__).parents[1]})",
        "torch": f"{torch.__version__} ({build})",
        "triton": _get_version("triton"),
        "python": f"{platform.python_version()} ({platform.system()} {platform.machine()})",
    }
    lines = [f"{name:<17} {version}" for name, version in versions.items()]
    if os.environ.get(_OVERRIDE):
        lines.append(f"{_OVERRIDE}={os.environ[_OVERRIDE]} overrides the choice of backend")
    lines += ["", _describe_eager_path()]
    lines += _describe_device(torch.device("cpu"), torch.backends.cpu.get_cpu_capability())
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        lines += _describe_device(
            torch.device("cuda", index), f"{gpu.name}, sm_{gpu.major}{gpu.minor}"
        )
    if not torch.cuda.device_count():
        lines += ["", "cuda: torch finds no GPU"]
    return "\n".join(lines)
