"""The heads' raw operators pass `opcheck`, and refuse any tensor that they could overrun."""

import pytest
import torch
from harness.tensors import assert_same, each, randn
from test_raw_operators import MALFORMED, operator, tensor_arguments

pytestmark = pytest.mark.usefixtures("native_backend")

each_name = each(
    "name",
    [
        *("entropy", "entropy_backward", "entropy_backward_", "kl_divergence"),
        *("mixture_divergence", "divergence_backward", "divergence_backward_"),
    ],
)


def valid_arguments(name):
    values = {key: randn(3, 4, 7) for key in ("logits", "student", "teacher")}
    values |= {"upstream": randn(2, 3, 4), "dloss": randn(3, 4)}
    values |= {"saved": randn(3 if "entropy" in name else 5, 3, 4).abs() + 5, "beta": 0.5}
    values |= {"scale": 1.0, "softcap": 0.0, "teacher_scale": 1.0, "teacher_softcap": 2.0}
    return {argument.name: values[argument.name] for argument in operator(name)._schema.arguments}


@pytest.mark.slow
@each_name
def test_opcheck(name):
    results = torch.library.opcheck(operator(name), tuple(valid_arguments(name).values()))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.kernel
@each("fault", [*MALFORMED, "float64"])
@each_name
def test_a_malformed_tensor_is_rejected_before_any_write(name, fault):
    if name == "entropy" and fault in ("short_last", "short_first", "lower_rank", "float64"):
        fault = "scalar"  # Its only tensor may have any shape that ends in classes.
    for key in tensor_arguments(name):
        arguments = valid_arguments(name)
        arguments[key] = MALFORMED.get(fault, torch.Tensor.double)(arguments[key])
        if key == "logits" and fault == "short_last":  # Any number of classes fits the others.
            continue
        given = [arguments[key] for key in tensor_arguments(name)]
        before = [x.clone() for x in given]
        with pytest.raises((RuntimeError, ValueError)):
            operator(name)(**arguments)
        assert_same(given, before)
