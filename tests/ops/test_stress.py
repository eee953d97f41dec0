"""Threads, worker processes, running out of memory, and long runs."""

import ctypes
import gc
import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness.cases import CASE, LOOPS
from harness.process import run_python
from harness.tensors import assert_near, assert_same, each, randn, run
from torch.utils.data import DataLoader

import activations_cuda as ac
import activations_cuda.functional as AF

KERNELS = [case for case in LOOPS if "linear" not in case.name]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.cpu
@each("shape", [(1, 300_002), (300, 1002), (7, 40, 1002)])
@each("case", KERNELS)
def test_any_number_of_threads(case, shape, native_backend, set_threads):
    inputs = case.inputs(shape)
    upstream = case.upstream(inputs)
    set_threads(1)
    alone = run(case.ours, *inputs, upstream=upstream)
    set_threads(3)
    shared = run(case.ours, *inputs, upstream=upstream)
    assert_near(shared, alone)
    if case.elementwise:
        assert_same(shared[:2], alone[:2])
    assert_same(run(case.ours, *inputs, upstream=upstream), shared)


@each("shape", [(2, 100_002), (2000, 130), (50, 21, 200)])
@each(
    "case",
    [case for case in KERNELS if case.name in ("prelu", "bias_activation") or not case.elementwise],
)
def test_a_reduction_repeats_bit_for_bit(case, shape, kernel_backend):
    inputs = case.inputs(shape)
    assert_same(run(case.ours, *inputs), run(case.ours, *inputs))


def test_calls_from_several_python_threads(backend):
    jobs = [
        (case, case.inputs((8, 9, 500), dtype))
        for case in LOOPS
        for dtype in (torch.float32, torch.float16)
    ]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda job: run(job[0].ours, *job[1]), jobs * 2))
    assert_near(actual, [run(case.ours, *inputs) for case, inputs in jobs] * 2)


@pytest.mark.slow
@pytest.mark.cpu
def test_threads_race_to_make_the_first_call(native_backend):
    process = run_python(
        """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        x, start = torch.randn(300_000).bfloat16(), threading.Barrier(8)
        def call(_):
            start.wait()
            return AF.mish(x)
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(call, range(8)))
        print(all(torch.equal(y, AF.mish(x)) for y in results), ac.backend_for(x))
        """
    )
    assert process.stdout.split() == ["True", "native"], process.stderr


@pytest.mark.cpu
def test_kernels_restore_the_subnormal_mode(native_backend, set_threads):
    set_threads(2)
    for case in KERNELS:
        run(case.ours, *case.inputs((300, 1002)))
    assert (torch.full((300_000,), 1e-30) * 1e-10).view(torch.int32).all()


def squash(x):
    """At module level, for a spawned worker to import."""
    return ac.backend_for(x), AF.softmax(AF.gelu(x), 1)


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@each("method", ["fork", "spawn"])
def test_data_loader_workers(method, native_backend, set_threads):
    set_threads(2)
    items = list(randn(2, 400, 500))
    expected = [squash(x) for x in items]  # The thread pool is running before the fork.
    options = {"num_workers": 1, "multiprocessing_context": method, "timeout": 200}
    actual = list(DataLoader(items, batch_size=None, collate_fn=squash, **options))
    assert [name for name, _ in actual] == ["native"] * 2
    assert_near([y for _, y in actual], [y for _, y in expected])


@each("name", ["gelu", "leaky_relu", "softmax", "swiglu", "bias_activation", "cross_entropy"])
def test_normal_use_after_running_out_of_memory(name, backend):
    case = CASE[name]
    inputs = case.inputs((1, 4))
    expected = run(case.ours, *inputs)
    vast = [x.expand(2**56, *x.shape[1:]) if len(x) == 1 else x for x in inputs]
    with pytest.raises(RuntimeError, match=r"memory|allocate"):
        run(case.ours, *vast)
    assert_same(run(case.ours, *inputs), expected)


def malloc_bytes():
    """What C and C++ hold. Resident memory also moves when Linux assembles a huge page."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = type(
        "Info", (ctypes.Structure,), {"_fields_": [("of", ctypes.c_size_t * 10)]}
    )
    counts = mallinfo().of
    return counts[4] + counts[7]  # In blocks of their own, and in the heap.


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc what it has allocated")
def test_memory_does_not_grow(native_backend, device):
    """Each step leaking even one small object would pass a limit."""
    steps = 100_000 if os.environ.get("HYPOTHESIS_PROFILE") == "long" else 4000
    jobs = [(case.ours, case.inputs((4, 8, 32))) for case in LOOPS]
    jobs.append((lambda x: AF.bias_activation(x, activation="elu", dropout=0.1), jobs[0][1]))
    jobs.append((lambda x: AF.silu(x.clone(), inplace=True), jobs[0][1]))

    def usage_after(count):
        for step in range(count):
            function, inputs = jobs[step % len(jobs)]
            run(function, *inputs)
        gc.collect()
        # The type cache keeps thousands of the names that C code looks up.
        sys._clear_internal_caches() if sys.version_info >= (3, 13) else sys._clear_type_cache()
        on_device = torch.cuda.memory_allocated() if device.type == "cuda" else 0
        return malloc_bytes(), sys.getallocatedblocks(), on_device

    before, after = usage_after(1000), usage_after(steps)
    assert after[0] - before[0] < 2**16
    assert after[1] - before[1] < 100
    assert after[2] == before[2]
