"""The limit that memory sets: copying as many bytes as a fused kernel must read and write."""

import torch

from ..case import Case, Figures
from ..inputs import make_inputs, output_shape
from ..modes import Step
from ..operations import LINEAR_FAMILIES, OPERATIONS
from .contender import NO_SUCH_OP, Contender, require, require_first_order


def _elements_moved(case: Case) -> int:
    operation, inputs = OPERATIONS[case.op], make_inputs(case)
    read, written = sum(x.numel() for x in inputs.activations), output_shape(case).numel()
    if case.mode != "train":
        return read + written
    return 2 * (read + written) + (read if operation.rereads else 0)


class Copy(Contender):
    def __init__(self, case: Case) -> None:
        require(OPERATIONS[case.op].family not in LINEAR_FAMILIES, NO_SUCH_OP)
        require(case.layout == "contiguous", "is defined for contiguous cases")
        require_first_order(case)
        self.case, self.count = case, _elements_moved(case) // 2
        self.step = self.on_new_buffers()

    def on_new_buffers(self) -> Step:
        source = torch.ones(self.count, dtype=self.case.torch_dtype, device=self.case.device)
        destination = torch.empty_like(source)
        return lambda: [destination.copy_(source)]

    def observe(self, figures: Figures) -> None:
        self.step()
