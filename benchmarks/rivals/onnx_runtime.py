"""ONNX Runtime's CPU kernels, each as a graph of one node. They have no backward."""

import torch
from torch import Tensor

from activations_cuda.ops.pointwise import catalog

from ..case import Case
from ..inputs import make_inputs, output_shape
from .contender import NO_SUCH_OP, Contender, Differentiable, import_rival, require

_OPSET, _IR_VERSION = 20, 10
_CONTRIB = {"domain": "com.microsoft"}

#: Each op's node, and its attributes.
NODES: dict[str, tuple[str, dict[str, object]]] = {
    "sigmoid": ("Sigmoid", {}),
    "tanh": ("Tanh", {}),
    "relu": ("Relu", {}),
    "leaky_relu": ("LeakyRelu", {"alpha": catalog.TABLE["leaky_relu"].defaults["negative_slope"]}),
    "elu": ("Elu", {}),
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
    "silu": (
        "QuickGelu",
        {"alpha": 1.0, **_CONTRIB},
    ),  # What its optimiser makes of x * sigmoid(x).
    "softplus": ("Softplus", {}),
    "softmax": ("Softmax", {}),
    "log_softmax": ("LogSoftmax", {}),
}


def adapt(case: Case) -> Contender:
    require(case.op in NODES, NO_SUCH_OP)
    require(case.mode == "inference", "has no backward")
    plain = (case.device, case.dtype, case.layout) == ("cpu", "float32", "contiguous")
    require(plain, "is called on contiguous float32 CPU tensors only")
    onnx, runtime = import_rival("onnx", "onnx"), import_rival("onnxruntime", "onnxruntime")
    helper, (node, attributes) = onnx.helper, NODES[case.op]
    x, y = ([helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, case.shape)] for n in "xy")
    model = helper.make_model(
        helper.make_graph([helper.make_node(node, ["x"], ["y"], **attributes)], case.op, x, y),
        opset_imports=[helper.make_opsetid("", _OPSET), helper.make_opsetid("com.microsoft", 1)],
        ir_version=_IR_VERSION,
    )
    options = runtime.SessionOptions()
    options.intra_op_num_threads = case.threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    # Its best case: input and output are bound once, and nothing is allocated or copied.
    inputs, binding = make_inputs(case), session.io_binding()
    output = torch.empty(output_shape(case))
    for bind, name, tensor in (
        (binding.bind_input, "x", inputs.activations[0]),
        (binding.bind_output, "y", output),
    ):
        bind(name, "cpu", 0, onnx.TensorProto.FLOAT, list(tensor.shape), tensor.data_ptr())

    def run(_: Tensor) -> Tensor:
        session.run_with_iobinding(binding)
        return output

    return Differentiable(case, run, inputs)
