"""Stock PyTorch: eager, compiled, and its own chunked linear layer with loss."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from ..case import Case
from ..operations import OPERATIONS, REDUCTIONS, Function
from .contender import NO_SUCH_OP, Contender, Differentiable, require, require_first_order


def eager(case: Case) -> Contender:
    operation = OPERATIONS[case.op]
    function = operation.in_place[0] if case.mode == "in_place" else operation.stock
    return Differentiable(case, function)


def compile_and_warm(case: Case, function: Function) -> Contender:
    """`function` compiled for this shape alone, which is the compiler's best case."""
    require_first_order(case)
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    # Many cases share one code object, and a pool of compilers would disturb the timings.
    dynamo.recompile_limit = dynamo.accumulated_recompile_limit = 10_000
    inductor.compile_threads = 1
    contender = Differentiable(case, torch.compile(function, fullgraph=True, dynamic=False))
    contender.step()
    return contender


def compiled(case: Case) -> Contender:
    return compile_and_warm(case, OPERATIONS[case.op].stock)


def chunked_linear_loss(case: Case) -> Contender:
    require(case.op in REDUCTIONS, NO_SUCH_OP)
    require(hasattr(nn, "LinearCrossEntropyOptions"), "needs torch 2.14")
    require_first_order(case)
    options = {"reduction": REDUCTIONS[case.op], "options": nn.LinearCrossEntropyOptions()}
    return Differentiable(case, partial(F.linear_cross_entropy, **options))
