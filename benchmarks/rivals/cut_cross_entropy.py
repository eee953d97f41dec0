"""Cut Cross-Entropy, at its defaults, which drop small gradients."""

from functools import partial

from ..case import Case
from ..operations import REDUCTIONS
from .contender import NO_SUCH_OP, Contender, Differentiable, gpu_library, require


def adapt(case: Case) -> Contender:
    library = gpu_library(case, "cut_cross_entropy", "cut-cross-entropy")
    require(case.op in REDUCTIONS, NO_SUCH_OP)
    require(case.torch_dtype.itemsize == 2, "its backward takes only half types")
    function = partial(library.linear_cross_entropy, reduction=REDUCTIONS[case.op])
    return Differentiable(case, function)
