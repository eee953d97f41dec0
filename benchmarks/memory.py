"""Bytes, as torch's allocator and autograd count them."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd import profiler

from .case import Figures

# Otherwise the profiler logs a line each time that it starts or stops.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")


@contextlib.contextmanager
def recording_cpu_bytes() -> Iterator[list[int]]:
    """After the block, the list has how much of its own memory it held at each moment.

    The profiler also reports freeing what an earlier profile saw allocated, which the garbage
    collector can do at any time. So each free is matched to an allocation by its address.
    """
    held = [0]
    with profiler.profile(profile_memory=True) as profile:
        yield held
    events = list(profile.kineto_results.experimental_event_tree())
    for event in events:
        events += event.children
    sizes: dict[int, int] = {}
    for event in sorted(events, key=lambda event: event.start_time_ns):
        if (size := getattr(event.extra_fields, "alloc_size", 0)) > 0:
            sizes[event.extra_fields.ptr] = size
            held.append(held[-1] + size)
        elif size < 0:
            held.append(held[-1] - sizes.pop(event.extra_fields.ptr, 0))


@contextlib.contextmanager
def recording_peak(figures: Figures, device: str) -> Iterator[None]:
    """Record the most that the block holds at once, beyond what was held before it."""
    if device == "cuda":
        time.sleep(1e-3)  # Autograd's thread needs the GIL to free the last step's gradients.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield
        figures.peak_bytes = torch.cuda.max_memory_allocated() - before
        return
    with recording_cpu_bytes() as held:
        yield
    figures.peak_bytes = max(held)


@contextlib.contextmanager
def recording_saved(figures: Figures, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Record what the block saves for backward, counting each tensor once and no parameter."""
    sizes: dict[int, int] = {}

    def pack(tensor: Tensor) -> Tensor:
        sizes[tensor.data_ptr()] = max(tensor.nbytes, sizes.get(tensor.data_ptr(), 0))
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield
    for parameter in parameters:
        sizes.pop(parameter.data_ptr(), None)
    figures.saved_bytes = sum(sizes.values())
