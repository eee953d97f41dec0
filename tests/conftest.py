"""Options and fixtures of the suite: one set of tests, run on each backend that is asked for."""

import importlib.util
import os
from pathlib import Path

import pytest
import torch

import activations_cuda as ac
from activations_cuda.dispatch import eager, native

pytest.register_assert_rewrite("harness")

from harness import stand_in, tensors  # noqa: E402

BACKENDS = ("native", "reference", "triton", "cuda-host")
CUDA_HOST_LIBRARY = Path(__file__).parent.parent / "build" / "cuda_host" / "cuda_host.so"

#: The backends that a test runs on, by the fixture that it asks for.
BACKENDS_BY_FIXTURE = {
    "backend": BACKENDS,
    "kernel_backend": ("native", "triton", "cuda-host"),
    "native_backend": ("native", "cuda-host"),
    "cuda_host_backend": ("cuda-host",),
}

if importlib.util.find_spec("hypothesis"):  # The tests that `make gpu-check` runs do without it.
    import hypothesis

    for profile, examples in {"default": 60, "long": 3000}.items():
        hypothesis.settings.register_profile(
            profile,
            max_examples=examples,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
    hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "default"))


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=BACKENDS,
        help="a backend to test; repeatable (default: native and reference). "
        "cuda-host is the CUDA source compiled for the CPU",
    )
    device = "cuda" if stand_in.IS_LOADED else "cpu"
    parser.addoption("--device", choices=("cpu", "cuda"), default=device, help="where tensors go")
    parser.addoption(
        "--eager-path",
        choices=("default", "python", "replay"),
        default="default",
        help="python runs without the C++ module. replay runs each test twice, so that the second "
        "run replays the calls that the first recorded",
    )
    parser.addoption("--huge", action="store_true", help="add tensors past 2**32 elements (20 GiB)")


def _get_backends(config):
    return list(dict.fromkeys(config.getoption("backend") or ["native", "reference"]))


def pytest_configure(config):
    config.addinivalue_line("markers", "kernel: exercises kernel code, and is small")
    config.addinivalue_line("markers", "slow: runs in `make test-all`, and not in `make test`")
    config.addinivalue_line("markers", "cpu: runs only with --device cpu")
    config.addinivalue_line("markers", "cuda: runs only with --device cuda")
    config.addinivalue_line("markers", "stand_in: runs only under tests/stand_in/run.py")
    config.addinivalue_line("markers", "huge: runs only with --huge")
    backends, device = _get_backends(config), config.getoption("device")
    if device == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda needs a GPU")
    tensors.DEVICE = torch.device(device)
    if config.getoption("eager_path") == "python":
        eager.module, eager.unavailable_reason = None, "--eager-path is python"
    elif eager.module is not None:
        eager.module.set_recording_interval(1)
    if "triton" in backends and device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    if "cuda-host" in backends:
        if "native" in backends or device != "cpu":
            raise pytest.UsageError("cuda-host replaces native, on the CPU")
        native.get_library_path = lambda device_type: CUDA_HOST_LIBRARY


def pytest_generate_tests(metafunc):
    supported = [
        BACKENDS_BY_FIXTURE[name] for name in BACKENDS_BY_FIXTURE if name in metafunc.fixturenames
    ]
    if supported:
        names = [
            name for name in _get_backends(metafunc.config) if all(name in s for s in supported)
        ]
        metafunc.parametrize("backend", names or [None], indirect=True)


def pytest_collection_modifyitems(config, items):
    """Deselect what these options rule out, so that a skip always deserves a look."""
    excluded = {"cpu", "cuda"} - {config.getoption("device")}
    excluded |= set() if config.getoption("huge") else {"huge"}
    excluded |= set() if stand_in.IS_LOADED else {"stand_in"}

    def is_selected(item):
        has_no_backend = (
            hasattr(item, "callspec") and item.callspec.params.get("backend", "") is None
        )
        return not has_no_backend and excluded.isdisjoint(mark.name for mark in item.iter_markers())

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)


def seed_generators():
    # `torch.manual_seed` records a stack trace for each kind of device that is not in use.
    torch.default_generator.manual_seed(0)
    if tensors.DEVICE.type == "cuda":
        torch.cuda.manual_seed_all(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if item.config.getoption("eager_path") == "replay":
        assert eager.module is not None, eager.unavailable_reason
        item.runtest()
        seed_generators()
    return (yield)


@pytest.fixture(autouse=True)
def _seed_generators():
    seed_generators()


@pytest.fixture(autouse=True)
def _disable_replay_under_monkeypatch(request):
    """A replayed call runs no Python, so it would ignore the test's patches."""
    if "monkeypatch" in request.fixturenames:
        request.getfixturevalue("monkeypatch").setattr(eager, "module", None)


@pytest.fixture
def device():
    return tensors.DEVICE


@pytest.fixture
def backend(request, device):
    """Runs the test on each backend in turn, and yields its name. A missing one is a failure."""
    name = "native" if request.param == "cuda-host" else request.param
    with ac.use_backend(name):
        assert ac.backend_for(torch.empty(1, device=device)) == name
        yield name


@pytest.fixture
def kernel_backend(backend):
    """`backend`, without the reference."""
    return backend


@pytest.fixture
def native_backend(backend):
    """`backend`, where it implements `torch.ops.activations_cuda`."""
    return backend


@pytest.fixture
def cuda_host_backend(backend):
    """`backend`, where it is the CUDA source compiled for the CPU."""
    return backend


@pytest.fixture
def emulated(request, backend, device):
    """Whether GPU code is running on the CPU, so slowly that big cases need trimming."""
    name = request.node.callspec.params["backend"]
    return device.type == "cpu" and name in ("triton", "cuda-host")
