"""On CUDA, unlike on a CPU, a 0-d float32 tensor is rounded to the half type that it multiplies."""

import pytest
import torch
from harness.cases import CASES
from harness.heads import always_chunked  # noqa: F401
from harness.tensors import HALVES, each, gradients, leaves
from torch.utils._python_dispatch import TorchDispatchMode

import activations_cuda as ac

pytestmark = pytest.mark.stand_in


class RoundedScalars(TorchDispatchMode):
    """Lists the elementwise operators that would do so."""

    def __init__(self):
        super().__init__()
        self.rounding_operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [x for x in args if torch.is_tensor(x) and x.is_cuda and x.is_floating_point()]
        wide = [x for x in tensors if x.dtype not in HALVES]
        rounds = wide and all(x.dim() == 0 for x in wide) and any(x.dim() for x in tensors)
        if rounds and torch.Tag.pointwise in func.tags:
            self.rounding_operators.append(func)
        return func(*args, **(kwargs or {}))


def test_detector_reports_a_rounded_factor(device):
    with RoundedScalars() as mode:
        torch.ones(3, dtype=torch.bfloat16, device=device).mul_(torch.ones((), device=device))
    assert mode.rounding_operators == [torch.ops.aten.mul_.Tensor]


@each("create_graph", [False, True])
@each("name", ["native", "reference"])
@each("case", CASES)
def test_no_factor_is_rounded(case, name, create_graph, always_chunked):  # noqa: F811
    inputs = leaves(case.inputs((64, 32), torch.bfloat16))
    with ac.use_backend(name), RoundedScalars() as mode:
        y = case.ours(*inputs)
        gradients(y, inputs, torch.ones_like(y), create_graph=create_graph)
    assert mode.rounding_operators == []
