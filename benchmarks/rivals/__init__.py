"""One adapter for each rival. An adapter takes a case, and gives a contender or says why not."""

from . import (
    copying,
    cudnn,
    cudnn_graph,
    cut_cross_entropy,
    liger,
    onnx_runtime,
    ours,
    pytorch,
    trl,
)
from .contender import NO_SUCH_OP, Contender, Rival, Unavailable

RIVALS: dict[str, Rival] = {
    "eager": pytorch.eager,
    "ours": ours.function,
    "ours_layer": ours.layer,
    "ours_compiled": ours.compiled,
    "ours_triton": ours.triton,
    "compile": pytorch.compiled,
    "onnxruntime": onnx_runtime.adapt,
    "torch_chunked": pytorch.chunked_linear_loss,
    "cudnn": cudnn.adapt,
    "cudnn_graph": cudnn_graph.adapt,
    "liger": liger.adapt,
    "cut_cross_entropy": cut_cross_entropy.adapt,
    "trl": trl.adapt,
    "copy": copying.Copy,
}

#: The rivals that take seconds to compile for each case.
COMPILING = ("compile", "ours_compiled")

__all__ = ["COMPILING", "NO_SUCH_OP", "RIVALS", "Contender", "Rival", "Unavailable"]
