"""cuDNN's graph API, through nvidia-cudnn-frontend. Unlike the C API, it has GELU."""

import functools
from typing import Any

import torch
from torch import Tensor

from activations_cuda.ops.pointwise import catalog

from ..case import Case
from ..operations import Function
from .contender import NO_SUCH_OP, Contender, Differentiable, Unavailable, import_rival, require
from .cudnn import differentiable, require_plain

#: Each op's node in the graph API.
_NODES = {
    **{name: name for name in ("sigmoid", "tanh", "relu", "leaky_relu", "elu", "gelu", "softplus")},
    "gelu_tanh": "gelu_approx_tanh",
    "silu": "swish",
}


@functools.cache
def _get_graph_handle(cudnn: Any) -> int:
    handle = cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    return handle


def _build_graph(cudnn: Any, case: Case, node: str, *operands: str) -> Function:
    """A graph of one pointwise node, built and ready to run on tensors in `operands`' order."""
    handle, wide = _get_graph_handle(cudnn), cudnn.data_type.FLOAT
    graph = cudnn.pygraph(intermediate_data_type=wide, compute_data_type=wide, handle=handle)
    # Its pointwise engines require channels last, which a matrix already is.
    width = case.shape[-1]
    rows = case.elements // width
    dim, stride = [1, width, rows, 1], [rows * width, 1, width, width]
    inputs = {name: graph.tensor(dim, stride, case.torch_dtype, name=name) for name in operands}
    options = catalog.TABLE[case.op].defaults if case.op == "leaky_relu" else {}
    try:
        output = getattr(graph, node)(**inputs, **options)
    except TypeError:
        if node != "swish":
            raise
        # Frontend 1.18 swaps the names of the last two arguments, so their defaults do not fit.
        output = graph.swish(inputs["input"], wide, 1.0)
    output.set_output(True).set_dim(dim).set_stride(stride).set_data_type(case.torch_dtype)
    try:
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    except cudnn.cudnnGraphNotSupportedError as error:
        raise Unavailable(f"has no engine for {node} in {case.dtype}") from error
    workspace = torch.empty(graph.get_workspace_size(), dtype=torch.uint8, device=case.device)

    def run(*tensors: Tensor) -> Tensor:
        result = torch.empty_like(tensors[0])
        buffers = dict(zip([*inputs.values(), output], [*tensors, result], strict=True))
        graph.execute(buffers, workspace, handle=handle)
        return result

    return run


def adapt(case: Case) -> Contender:
    require(case.op in _NODES, NO_SUCH_OP)
    require_plain(case)
    cudnn, node = import_rival("cudnn", "nvidia-cudnn-frontend"), _NODES[case.op]
    forward = _build_graph(cudnn, case, node, "input")
    backward = _build_graph(cudnn, case, f"{node}_backward", "loss", "input")
    return Differentiable(case, differentiable(forward, backward, saves="x"))
