"""Autocast gives the dtypes that stock PyTorch gives."""

import pytest
import torch
from harness.cases import CASE, CASES
from harness.tensors import HALVES, assert_near, each, gradients, leaves, randint, randn, run

import activations_cuda as ac

pytestmark = pytest.mark.usefixtures("backend")

#: The stock composition of these has float32 steps of its own under autocast, or lacks them.
COMPOSED = ("squared_relu", "derivative", "cross_entropy_capped", "linear_cross_entropy_capped")


def under_autocast(function, device, dtype):
    return torch.autocast(device.type, dtype)(function)


@each("given", ["float32", "half", "float64"])
@each("dtype", HALVES)
@each("case", [case for case in CASES if case.name not in COMPOSED])
def test_dtypes_and_values(case, dtype, given, device):
    inputs = case.inputs((3, 4, 6), dtype if given == "half" else getattr(torch, given))
    ours, stock = (under_autocast(function, device, dtype) for function in (case.ours, case.stock))
    upstream = torch.randn_like(stock(*inputs))
    actual, expected = (run(function, *inputs, upstream=upstream) for function in (ours, stock))
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    assert_near([x.to(dtype) for x in actual], [x.to(dtype) for x in expected], scale=4)


@each("name", ["prelu", "activation_linear", "linear_cross_entropy", "cross_entropy_soft"])
def test_a_half_input_meets_float32_parameters(name, device):
    x, *others = CASE[name].inputs()
    actual, expected = (
        run(under_autocast(function, device, torch.bfloat16), x.bfloat16(), *others)
        for function in (CASE[name].ours, CASE[name].stock)
    )
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    assert_near([x.bfloat16() for x in actual], [x.bfloat16() for x in expected], scale=4)


@each("name", ["activation_linear", "activation_linear_gated", "linear_cross_entropy_capped"])
def test_only_the_backward_inside_autocast(name, device):
    inputs = leaves(CASE[name].inputs())
    loss = CASE[name].ours(*inputs).sum()
    expected = gradients(loss, inputs, None, retain_graph=True)
    with torch.autocast(device.type, torch.bfloat16):
        actual = gradients(loss, inputs, None)
    assert all(gradient.dtype == torch.float32 for gradient in actual)
    assert_near([x.bfloat16() for x in actual], [x.bfloat16() for x in expected])


@each("dtype", HALVES)
def test_a_network_trains_with_a_gradient_scaler(dtype, device):
    body = torch.nn.Sequential(ac.MLP(8, 32), ac.PReLU(), ac.GatedMLP(8, 32)).to(device)
    head = ac.LinearCrossEntropyLoss(8, 4, device=device)
    optimizer = torch.optim.Adam([*body.parameters(), *head.parameters()], lr=0.01)
    scaler, x, target = torch.amp.GradScaler(device.type), randn(16, 8), randint(4, 16)
    for _ in range(60):
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype):
            loss = head(body(x), target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert loss.dtype == torch.float32
    assert loss < 0.1
