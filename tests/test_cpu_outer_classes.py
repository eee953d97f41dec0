"""Classes in an outer dimension, where the CPU kernels take groups of rows in batches."""

import pytest
import torch
from harness import checks, row_shapes
from harness.tensors import each

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("native_backend")]


@pytest.fixture(params=[1, 2, 3], autouse=True)
def thread_count(request):
    original = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(original)


# Each has over 512 classes, so several segments. The rows make part of a batch, one batch for each
# of two threads, and a whole batch with a remainder.
@each("shape", [(1, 600, 37), (2, 530, 70), (1, 520, 1061)])
def test_batches_of_segmented_rows(shape):
    x = row_shapes.logits(shape, torch.float32)
    checks.check_softmax(x, 1, log=False)
    checks.check_cross_entropy(x, row_shapes.labels(x), reduction="none")
