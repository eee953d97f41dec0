"""export, ONNX, fx and TorchScript see ordinary PyTorch operators."""

import io
import sys

import pytest
import torch
from harness.activations import DEFAULTS
from harness.cases import CASE, CASES, FUSED, LOOPS, ROWS
from harness.layers import DROP_IN, LAYERS, needs_torchscript
from harness.tensors import assert_near, each, randn, run
from torch.fx.experimental.proxy_tensor import make_fx

import activations_cuda as ac

pytestmark = [
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
    pytest.mark.filterwarnings("ignore:`torch.jit"),
]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def every_pointwise_function(x, weight):
    return torch.stack([*(variant(x) for variant in DEFAULTS), CASE["prelu"].ours(x, weight)])


GROUPS = {case.name: (case.ours, case.inputs) for case in ROWS + FUSED}
GROUPS["pointwise"] = (every_pointwise_function, CASE["prelu"].inputs)


def with_dynamic_batch(inputs):
    batch = inputs[0].shape[0]
    return (tuple({0: torch.export.Dim.DYNAMIC} if len(x) == batch else None for x in inputs),)


@pytest.mark.slow
@each("strict", [False, True])
@each("name", GROUPS)
def test_export(name, strict, kernel_backend):
    function, make_inputs = GROUPS[name]
    inputs = make_inputs((7, 3, 4))
    program = torch.export.export(
        Calling(function), inputs, dynamic_shapes=with_dynamic_batch(inputs), strict=strict
    )
    assert "torch.ops.activations_cuda" not in program.graph_module.code
    inputs = make_inputs((9, 3, 4))
    assert_near(program.module()(*inputs), function(*inputs))


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.skipif(
    sys.version_info[:2] == (3, 15), reason="ONNX Runtime has no build for Python 3.15"
)
def test_onnx_has_the_standard_operators():
    import onnxruntime

    groups = [(function, make_inputs()) for function, make_inputs in GROUPS.values()]
    flat = [x for _, inputs in groups for x in inputs]

    def everything(*flat):
        remaining = iter(flat)
        return [function(*(next(remaining) for _ in inputs)) for function, inputs in groups]

    model = torch.onnx.export(Calling(everything).eval(), tuple(flat), verbose=False).model_proto
    operators = {node.op_type for node in model.graph.node}
    assert {node.domain for node in model.graph.node} == {""}
    assert {"Gelu", "Sigmoid", "Tanh", "Elu", "Selu", "Softmax", "LogSoftmax"} <= operators
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feeds = {port.name: x.numpy() for port, x in zip(session.get_inputs(), flat, strict=True)}
    actual = [torch.from_numpy(y) for y in session.run(None, feeds)]
    torch.testing.assert_close(actual, everything(*flat))


@each("sample", LAYERS)
def test_fx_traces_through_a_layer(sample, backend):
    layer, inputs = sample.build(), sample.inputs()
    count = len(inputs)

    class Model(Calling):
        def forward(self, first, second, third):
            return self.function(*(first, second, third)[:count])

    traced = torch.fx.symbolic_trace(Model(layer))
    assert_near(run(lambda *xs: traced(*(3 * xs)[:3]), *inputs), run(layer, *inputs))


@pytest.mark.slow
@each("case", LOOPS)
def test_make_fx_records_forward_and_backward(case, backend):
    def step(*inputs):
        return run(case.ours, *inputs)

    traced, inputs = make_fx(step)(*case.inputs()), case.inputs()
    assert_near(traced(*inputs), step(*inputs))


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


# PyTorch cannot script its own LinearCrossEntropyLoss.
@each("sample", [sample for sample in DROP_IN if sample.name != "LinearCrossEntropyLoss"])
@needs_torchscript
def test_script(sample):
    layer, inputs = sample.build(), sample.inputs()
    assert_near(saved_and_loaded(torch.jit.script(layer))(*inputs), layer(*inputs))


@needs_torchscript
def test_script_refuses_options_that_it_would_lose():
    scripted = torch.jit.script(ac.CrossEntropyLoss(z_loss=0.1))
    with pytest.raises(torch.jit.Error, match="z_loss"):
        scripted(randn(2, 3), randn(2, 3).softmax(1))


@each("case", CASES)
@needs_torchscript
def test_trace(case, kernel_backend):
    traced, inputs = torch.jit.trace(Calling(case.ours), case.inputs()), case.inputs((5, 3, 4))
    assert_near(saved_and_loaded(traced)(*inputs), case.ours(*inputs))
