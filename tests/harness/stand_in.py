"""What a step costs on the stand-in GPUs of tests/stand_in/run.py: all but values and GPU time."""

import ctypes
from typing import NamedTuple

import torch

_PROCESS = ctypes.CDLL(None)
IS_LOADED = hasattr(_PROCESS, "stand_in_start_log")
if IS_LOADED:
    _PROCESS.stand_in_stop_log.restype = ctypes.c_char_p
    # The stand-in has none of cuDNN's convolutions or attention, so torch must use its own.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)

#: Among the default GPUs, after two H100s.
T4 = torch.device("cuda", 2)


class Launch(NamedTuple):
    """A kernel, a copy, a fill, or one call of cuBLAS or cuDNN."""

    name: str
    device: int
    #: As `torch.cuda.Stream.cuda_stream`.
    stream: int


class Cost(NamedTuple):
    launches: list[Launch]
    #: The calls in which the host waited for a GPU.
    syncs: list[str]
    #: On the current device, above what was allocated before the step.
    peak_bytes: int

    @property
    def ours(self):
        """The launches of this project's CUDA kernels."""
        return [launch for launch in self.launches if " ac::" in launch.name.partition("<")[0]]


# Autograd's own threads free a step's tensors at some time after it has returned.
@torch.autograd.set_multithreading_enabled(False)
def cost(step, warm_up=True):
    """The cost of `step()`. A first call loads our library, and whatever torch caches."""
    if not IS_LOADED:
        raise RuntimeError("start Python with tests/stand_in/run.py")
    if warm_up:
        step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    _PROCESS.stand_in_start_log()
    try:
        step()
    finally:
        log = _PROCESS.stand_in_stop_log().decode()
    entries = [line.split("\t") for line in log.splitlines()]
    return Cost(
        [Launch(name, int(gpu), int(on)) for kind, gpu, on, name in entries if kind == "launch"],
        [name for kind, _, _, name in entries if kind == "sync"],
        torch.cuda.max_memory_allocated() - before,
    )
