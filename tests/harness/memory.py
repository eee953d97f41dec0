"""How much memory a call keeps and allocates."""

import torch

from benchmarks.memory import recording_cpu_bytes

from . import tensors


def saved_bytes(call, beyond=()):
    """The memory that `call()` saves for backward, other than that of the tensors `beyond`."""
    storages = {}

    def pack(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        call()
    for x in beyond:
        storages.pop(x.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def peak_bytes(call):
    """The most tensor memory that `call()` holds at once."""
    call()  # Libraries make their workspaces on first use.
    if tensors.DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        call()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    return max(_cpu_bytes_over_time(call))


def live_bytes(call):
    """The CPU memory that the result of `call()` holds on to, its graph included."""
    return _cpu_bytes_over_time(call)[-1]


def _cpu_bytes_over_time(call):
    with recording_cpu_bytes() as held:
        _result = call()
    assert any(held), "the profiler saw no allocation"
    return held
