"""The registered operators pass `opcheck`, and no malformed call to a raw one touches memory."""

import pytest
import torch
from harness.cases import LOOPS
from harness.layouts import transposed
from harness.tensors import assert_same, each, rand, randint, randn, run, tensor
from torch.utils._python_dispatch import TorchDispatchMode

import activations_cuda.functional as AF
from activations_cuda.dispatch import kernels
from activations_cuda.ops.cross_entropy.reference import CrossEntropyOptions
from activations_cuda.ops.gated.reference import GateOptions

kernel = pytest.mark.kernel
#: The kernels whose arguments `valid_arguments` can build.
NAMES = [
    name
    for name in vars(kernels)
    if name.startswith(("activate", "mask", "prelu", "gated", "bias", "cross_entropy"))
] + ["softmax", "softmax_backward"]


def valid_arguments(name):
    """A right call with every optional tensor, by keyword."""
    shape = (3, 5, 7)
    values = {key: randn(*shape) for key in ["x", "y", "dy", "gate", "up", "logits"]}
    values |= {"weight": rand(5), "bias": randn(7), "seed": tensor(1), "dropout": 0.5}
    values |= {"saved": randn(3, 3, 7), "dloss": randn(3, 7), "row_scale": tensor(0.5)}
    values |= {"target": randint(5, 3, 7), "detailed": True, "mean": True, "strides": [35, 7, 1]}
    values |= {"mask": rand(*shape) < 0.5 if name == "softmax" else randint(256, 14).byte()}
    values |= {"name": "leaky_relu", "a": 0.5, "b": 0.0, "c": 0.0, "dtype": torch.float32}
    values |= {"up_needs_grad": True, "bias_needs_grad": True}
    values |= GateOptions()._asdict() | CrossEntropyOptions()._asdict()
    values |= {"dim": 2, "log": False, "diagonal": None, "zero_empty": True}
    return {argument.name: values[argument.name] for argument in operator(name)._schema.arguments}


def operator(name):
    return getattr(torch.ops.activations_cuda, name).default


def tensor_arguments(name):
    return [a.name for a in operator(name)._schema.arguments if "Tensor" in str(a.type)]


def assert_refused(name, /, **changes):
    arguments = valid_arguments(name) | changes
    given = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    before = [x.clone() for x in given]
    with pytest.raises((RuntimeError, ValueError, IndexError)):
        operator(name)(**arguments)
    assert_same(given, before)


@kernel
@each("name", NAMES)
def test_valid_call_mutates_only_the_declared_arguments(name, native_backend):
    arguments = valid_arguments(name)
    before = {key: arguments[key].clone() for key in tensor_arguments(name)}
    operator(name)(**arguments)
    changed = {key for key in before if not torch.equal(arguments[key], before[key])}
    assert changed == {a.name for a in operator(name)._schema.arguments if a.is_write}


@each("name", NAMES)
def test_opcheck_of_raw_operators(name, native_backend):
    results = torch.library.opcheck(operator(name), tuple(valid_arguments(name).values()))
    assert set(results.values()) == {"SUCCESS"}


MALFORMED = {
    "short_last": lambda x: x[..., :-1].clone() if x.dim() else x.new_empty(0),
    "short_first": lambda x: x[:-1].clone() if x.dim() else x.new_empty(0),
    "empty": lambda x: x.new_empty(0),
    "scalar": lambda x: x.new_zeros(()) if x.dim() else x.new_empty(0, 1),
    "lower_rank": lambda x: x[0].clone() if x.dim() else x.new_empty(1, 0),
    "one_byte": lambda x: x.to(torch.int8),
    "int32": lambda x: x.int(),
}


def is_still_valid(name, key, fault):
    """Whether the changed tensor only describes another right call."""
    if fault in ("one_byte", "int32"):
        return False
    if tensor_arguments(name) == ["x"]:
        return True
    return fault in {
        ("prelu", "x"): ("short_last", "short_first"),
        ("bias_activate", "x"): ("short_first", "lower_rank"),
        ("softmax", "mask"): ("scalar", "lower_rank"),
        ("cross_entropy_backward", "dloss"): ("scalar",),
        ("cross_entropy_backward_", "dloss"): ("scalar",),
    }.get((name, key), ())


@kernel
@each("fault", MALFORMED)
@each("name", NAMES)
def test_a_malformed_tensor_is_rejected(name, fault, native_backend):
    for key in tensor_arguments(name):
        change = {key: MALFORMED[fault](valid_arguments(name)[key])}
        if is_still_valid(name, key, fault):
            operator(name)(**valid_arguments(name) | change)
        else:
            assert_refused(name, **change)


@kernel
@each("name", [name for name in NAMES if len(tensor_arguments(name)) > 1])
def test_a_narrower_float_is_rejected_where_types_must_agree(name, native_backend):
    arguments = valid_arguments(name)
    for key in tensor_arguments(name):
        free = key in ("logits", "dloss") or name in ("softmax", "mask_backward")
        if arguments[key].is_floating_point() and not free:
            assert_refused(name, **{key: arguments[key].half()})


@kernel
def test_a_mask_of_bits_must_be_contiguous(native_backend):
    mask = valid_arguments("mask_backward")["mask"]
    assert_refused("mask_backward", mask=mask[:1].clone().expand_as(mask))


@kernel
@pytest.mark.parametrize(("shape", "dim"), [((3, 5), 1), ((4, 4), 2), ((4, 4), -3), ((), -1)])
def test_a_packed_gate_must_have_two_halves(shape, dim, native_backend):
    assert_refused("gated", gate=randn(*shape), up=None, dim=dim)


@each("function", [AF.relu, lambda x: AF.softmax(x, 0)])
def test_a_result_too_large_for_memory_raises_torchs_own_error(function, native_backend):
    x = randn(1).expand(2**60)
    with pytest.raises(RuntimeError) as stock:
        torch.empty_like(x)
    with pytest.raises(stock.type, match="allocate"):
        function(x)


@kernel
@each("formula", ["", "gleu"])
@each("name", [name for name in NAMES if "str name" in str(operator(name)._schema)])
def test_an_unknown_formula_is_rejected(name, formula, native_backend):
    assert_refused(name, name=formula)


@kernel
@each("name", ["activate_masked", "mask_backward"])
def test_smooth_formula_has_no_mask(name, native_backend):
    assert_refused(name, name="gelu")


@kernel
@each("dim", [3, -4, 2**32 + 1, -(2**63)])
@each("name", ["softmax", "softmax_backward"])
def test_a_dimension_out_of_range_is_rejected(name, dim, native_backend):
    assert_refused(name, dim=dim)


@kernel
@pytest.mark.parametrize(
    ("diagonal", "seen"), [(2**63 - 1, 1), (2**32, 1), (-(2**63), 0), (-(2**32), 0)]
)
def test_any_diagonal_stays_inside_the_row(diagonal, seen, native_backend):
    arguments = valid_arguments("softmax") | {"mask": None}
    y = operator("softmax")(**arguments | {"diagonal": diagonal})
    torch.testing.assert_close(y, arguments["x"].softmax(2) * seen)


@kernel
def test_backward_only_compares_with_a_label(native_backend):
    def gradient(label):
        torch.manual_seed(0)
        arguments = valid_arguments("cross_entropy_backward") | {"weight": None}
        arguments["target"].fill_(label)
        return operator("cross_entropy_backward")(**arguments)

    assert_same([gradient(label) for label in (-1, 2**32 + 1, -(2**63))], [gradient(5)] * 3)


@kernel
@each("name", [name for name in NAMES if name.startswith(("cross_entropy", "bias"))])
def test_scalars_are_rejected_where_a_dimension_is_indexed(name, native_backend):
    arguments = valid_arguments(name)
    assert_refused(name, **{key: arguments[key].flatten()[0] for key in tensor_arguments(name)})


class Recording(TorchDispatchMode):
    """Records each call to one of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.namespace == "activations_cuda":
            copies = [x.detach().clone() if torch.is_tensor(x) else x for x in arguments]
            self.calls.append((function, copies))
        return function(*arguments, **options or {})


@each("case", LOOPS)
def test_opcheck_of_the_calls_that_functions_make(case, kernel_backend):
    inputs = [transposed(x) for x in case.inputs(dtype=torch.bfloat16)]
    with Recording() as recording:
        run(case.ours, *inputs)
    assert recording.calls
    for function, arguments in recording.calls:
        assert set(torch.library.opcheck(function, arguments).values()) == {"SUCCESS"}
