"""This package, by each way in."""

from functools import partial

import torch
from torch import Tensor

import activations_cuda as ac
from activations_cuda.dispatch import backends

from ..case import Case
from ..inputs import make_inputs
from ..operations import OPERATIONS, Function
from .contender import Contender, Differentiable, require
from .pytorch import compile_and_warm


def _function(case: Case) -> Function:
    operation = OPERATIONS[case.op]
    return operation.in_place[1] if case.mode == "in_place" else operation.ours


def function(case: Case) -> Contender:
    return Differentiable(case, _function(case))


def layer(case: Case) -> Contender:
    operation, inputs = OPERATIONS[case.op], make_inputs(case)
    build = operation.in_place[2] if case.mode == "in_place" else operation.layer
    require(build, "has no layer for this op")
    module = build(*inputs.parameters)

    def call_without_parameters(*arguments: Tensor) -> Tensor:
        return module(*arguments[: len(inputs.activations)], *inputs.constants)

    return Differentiable(case, call_without_parameters if inputs.parameters else module, inputs)


def compiled(case: Case) -> Contender:
    return compile_and_warm(case, _function(case))


def triton(case: Case) -> Contender:
    require(case.device == "cuda", "needs a GPU")
    obstacle = backends.get_unavailable_reason("triton", torch.device(case.device))
    require(obstacle is None, str(obstacle))
    return Differentiable(case, _function(case), context=partial(ac.use_backend, "triton"))
