"""What `dispatch` derives from an `Operation`, and what the code under ops/ may not do."""

import pickle
import re
from pathlib import Path

import pytest
import torch
from harness.cases import CASE
from harness.tensors import each, leaf, randn

import activations_cuda as ac
import activations_cuda.functional as AF
from activations_cuda.ops.pointwise.catalog import DEFAULTS
from activations_cuda.ops.pointwise.operation import (
    ActivateWithStockGradient,
)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gelu", "Activate"), ("softmax", "Softmax"), ("cross_entropy", "CrossEntropy")],
)
def test_grad_fn_is_named_after_the_operation(name, expected, kernel_backend):
    x, *others = CASE[name].inputs()
    assert CASE[name].ours(leaf(x), *others).grad_fn.name() == f"{expected}Backward"


@each("name", ["sigmoid", "tanh"])
def test_activation_with_stock_gradient_saves_its_output(name, kernel_backend):
    x = leaf(randn(9))
    y = ActivateWithStockGradient.apply(DEFAULTS[name], x)
    assert y.grad_fn.saved_tensors[0].data_ptr() == y.data_ptr()
    expected = torch.autograd.grad(getattr(torch, name)(x).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x), expected)


def test_ops_do_not_test_the_mode_or_compare_backend_names():
    forbidden = re.compile(
        r"is_(dynamo_)?compiling|is_transformed|is_first_order|is_eager|is_exporting|is_tracing"
        r"|functorch_active|forward_ad|dispatch_modes|onnx\.|REFERENCE|Differentiable\b"
        r"|backend [!=]=|\"(native|triton|reference)\""
    )
    matches = [
        f"{path.parent.name}/{path.name}: {line}"
        for path in (Path(ac.__file__).parent / "ops").rglob("*.py")
        for line in path.read_text().splitlines()
        if forbidden.search(line)
    ]
    assert matches == []


@pytest.mark.parametrize(
    ("module", "name"),
    [("pointwise", "gelu"), ("pointwise", "activate"), ("fused", "swiglu"), ("rows", "softmax")],
)
def test_function_pickled_in_format_2_loads(module, name):
    pickled = f"cactivations_cuda.functional.{module}\n{name}\n.".encode()
    assert pickle.loads(pickled) is getattr(AF, name)
