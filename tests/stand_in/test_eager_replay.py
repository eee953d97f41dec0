"""Replayed calls on CUDA tensors: the type of an allocation error."""

import pytest
import torch
from harness.tensors import each

import activations_cuda.functional as AF

pytestmark = pytest.mark.stand_in


@each("direction", ["forward", "backward"])
def test_replay_raises_out_of_memory_error(direction, device):
    x = torch.empty(1, device=device).expand(2**30 + 1).requires_grad_()
    y = AF.gelu(x)
    calls = {
        "forward": lambda: AF.gelu(x),
        "backward": lambda: torch.autograd.grad(y, x, y, retain_graph=True),
    }
    calls[direction]()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.001)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            calls[direction]()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
