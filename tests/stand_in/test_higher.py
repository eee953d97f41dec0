"""Higher derivatives through the real CUDA library's host half."""

import pytest
import torch
from harness.cases import CASE
from harness.stand_in import cost
from harness.tensors import each, leaf

pytestmark = pytest.mark.stand_in


def double_backward(function, x, *others):
    x = leaf(x)
    y = function(x, *others)
    (dx,) = torch.autograd.grad(y, x, leaf(torch.empty_like(y)), create_graph=True)
    return torch.autograd.grad(dx, x, torch.empty_like(dx))


@each("name", ["tanh", "gelu", "silu", "softmax", "cross_entropy"])
def test_a_double_backward_has_no_sync_and_no_higher_peak_than_stock(name, device):
    case = CASE[name]
    with torch.device(device):
        inputs = case.inputs((8192, 4096), torch.bfloat16)
    ours, stock = (cost(lambda f=f: double_backward(f, *inputs)) for f in (case.ours, case.stock))
    assert ours.syncs == [] and len(ours.ours) >= 3
    assert ours.peak_bytes <= stock.peak_bytes + 2**21
    assert len(ours.launches) == 3 or not case.elementwise
