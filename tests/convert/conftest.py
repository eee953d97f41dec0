"""These models are tiny, so the tests name a backend: `convert` then uses it at any size."""

import pytest
import transformers

import activations_cuda as ac
from activations_cuda.conversion import policy

pytest.register_assert_rewrite("comparison")


@pytest.fixture(autouse=True)
def _quiet():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


@pytest.fixture
def kernels():
    with ac.use_backend("native"):
        yield


@pytest.fixture
def hooked_gates(monkeypatch):
    """Removes the one size threshold that `use_backend` does not."""
    monkeypatch.setattr(policy, "HOOKED_GATE", (0, 0))
