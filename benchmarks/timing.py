"""Clocks, and the interleaved rounds that make ratios hold on a machine whose speed drifts."""

import collections
import ctypes
import itertools
import math
import platform
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

import activations_cuda

from .case import Case, K, M
from .modes import Step

#: Runs a step so many times, and returns the seconds a call.
Clock = Callable[[int], float]

#: From this many elements, a GPU case has a device time and inputs that L2 does not hold.
DEVICE_TIMED = 64 * K

#: A round repeats a quick step for this long.
_BATCH_SECONDS = 4e-3
_MOST_ROUNDS = 15
#: Rounds slower than these, in seconds, lower the least count from three to two, then to one.
_SLOW_ROUNDS = (0.2, 3.0)
#: The driver blocks the host once about a thousand launches are queued.
_MOST_QUEUED_CALLS = 16
#: Roughly a GPU's clock. The head start has a margin, and is checked.
_CYCLES_PER_SECOND = 2e9
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # Of glibc's malloc.h.
#: A round in which a kept heap still grew is run again, so many times at most, if its page faults
#: could have taken a twentieth of its time.
_MOST_RETRIES, _FAULT_SECONDS = 6, 2e-6

_heap_is_kept = False


def configure_allocator(heap: str = "kept") -> None:
    """Put malloc in a state that does not depend on earlier cases. "kept" cannot be undone.

    A "kept" heap never returns its pages, so a new tensor takes no page faults. The "default" one
    maps fresh pages for every large block until it has freed one as large, up to 32 MiB.
    """
    global _heap_is_kept
    if heap == "default" or platform.libc_ver()[0] != "glibc":
        torch.empty(31 * M, dtype=torch.uint8)
    else:
        _heap_is_kept = True
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)


def rotate_buffers(case: Case, step: Step, on_new_buffers: Callable[[], Step]) -> Step:
    """`step`, taking turns with enough copies that it finds no input or output in a GPU's L2."""
    if case.device != "cuda" or case.elements < DEVICE_TIMED:
        return step
    turns = math.ceil(2 * torch.cuda.get_device_properties().L2_cache_size / case.nbytes)
    steps = itertools.cycle([step, *(on_new_buffers() for _ in range(turns - 1))])
    # The allocator would hand a freed result straight back.
    live_results: collections.deque[object] = collections.deque(maxlen=turns - 1)

    def next_step() -> tuple[()]:
        live_results.append(next(steps)())
        return ()

    for _ in range(turns + 1):  # So that no timed call waits for `cudaMalloc`.
        next_step()
    return next_step


def wall_seconds(case: Case, step: Step, calls: int) -> float:
    """The time a call that a loop of them takes, whether the host or the device sets the pace."""
    wait = torch.cuda.synchronize if case.device == "cuda" else lambda: None
    if calls > 1:
        step()  # The rival before may have left the caches cold, or the threads asleep.
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return (time.perf_counter() - start) / calls


def device_seconds(step: Step, wall: float) -> float | None:
    """The GPU's own time a call, for a step whose wall time is known. None if it synchronises.

    The GPU sleeps while the host queues the calls, so that it then runs them without a gap.
    """
    batch = min(math.ceil(_BATCH_SECONDS / wall), _MOST_QUEUED_CALLS)
    for calls, margin in ((batch, 2), (1, 8)):
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(margin * (calls * wall + 1e-3) * _CYCLES_PER_SECOND))
        begin.record()
        for _ in range(calls):
            step()
        end.record()
        is_sleeping = not begin.query()
        end.synchronize()
        if is_sleeping:
            return begin.elapsed_time(end) / 1e3 / calls
    return None


def _time_round_without_faults(clock: Clock, calls: int) -> float:
    """glibc cannot reuse a freed block for an aligned one of the same size, so the heap grows."""
    for _ in range(1 + _MOST_RETRIES * _heap_is_kept):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        seconds = clock(calls)
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        if 20 * faults * _FAULT_SECONDS < seconds * calls:
            break
    return seconds


def interleave(clocks: Mapping[str, Clock], budget: float) -> dict[str, list[float]]:
    """Each rival's seconds a call in each round, in about `budget` seconds. All must be warm."""
    names = list(clocks)
    start = time.perf_counter()
    first = {name: clocks[name](1) for name in names}
    calls = {name: math.ceil(_BATCH_SECONDS / first[name]) for name in names}
    # The first call only sizes the batch, and grows the heap. But a very slow one has to count.
    slowness = sum(sum(first.values()) > limit for limit in _SLOW_ROUNDS)
    rounds = {name: [first[name]] * (slowness == len(_SLOW_ROUNDS)) for name in names}
    min_rounds = 3 - slowness
    for turn in range(1, _MOST_ROUNDS):
        if time.perf_counter() - start > budget and all(
            len(r) >= min_rounds for r in rounds.values()
        ):
            break
        shift = turn % max(len(names), 1)
        for name in names[shift:] + names[:shift]:
            rounds[name].append(_time_round_without_faults(clocks[name], calls[name]))
    return rounds


def import_seconds() -> float:
    """What `import activations_cuda` adds to `import torch`: the best of two new processes."""
    program = (
        "import time, torch; start = time.perf_counter(); import activations_cuda; "
        "print(time.perf_counter() - start)"
    )
    package_parent = Path(activations_cuda.__file__).parent.parent
    command = [sys.executable, "-c", program]
    return min(float(subprocess.check_output(command, cwd=package_parent)) for _ in range(2))
