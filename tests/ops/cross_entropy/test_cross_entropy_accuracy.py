"""cross_entropy: the bounds in each kernel regime, its options together, and special values."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from harness.checks import check_cross_entropy
from harness.layouts import off_boundary
from harness.row_shapes import INNER, LARGE, LAST, REGIMES, labels, logits, trimmed
from harness.tensors import (
    HALVES,
    assert_near,
    assert_same,
    each,
    each_dtype,
    rand,
    randint,
    randn,
    run,
    tensor,
)

import activations_cuda.functional as AF

pytestmark = pytest.mark.usefixtures("backend")
kernel = pytest.mark.kernel
each_reduction = each("reduction", ["none", "mean", "sum"])


def probabilities(x):
    return randn(*x.shape, scale=2).softmax(1).to(x.dtype)


def class_weights(x):
    return rand(x.shape[1], dtype=x.dtype) + 0.5


@kernel
@each_dtype
@each("shape", LAST + INNER)
def test_loss_and_gradient(shape, dtype, emulated):
    x = logits(trimmed(shape, emulated), dtype)
    check_cross_entropy(x, labels(x), reduction="none")


@kernel
@each("shape", LARGE)
@each("options", [{}, {"label_smoothing": 0.1, "z_loss": 0.01}])
def test_large_inputs(shape, options, emulated):
    x = logits(trimmed(shape, emulated), torch.float32)
    check_cross_entropy(x, labels(x), **options)


@kernel
@each("dtype", [torch.float32, torch.bfloat16])
@each("shape", [*REGIMES, (3, 1024), (2, 16384)])
def test_a_base_off_the_16_byte_boundary(shape, dtype):
    x = off_boundary(logits(shape, dtype))
    check_cross_entropy(x, off_boundary(labels(x)), reduction="none")


@kernel
@each("width", [5, 27, 301, 2051, 33_001])
def test_the_first_and_last_classes_can_be_targets(width):
    check_cross_entropy(randn(4, width), tensor([0, width - 1, 1, width - 2]), reduction="none")


def check_options(x, soft, weighted, **options):
    target = probabilities(x) if soft else labels(x)
    if not soft:
        target[1] = options["ignore_index"] = 1
    check_cross_entropy(x, target, weight=class_weights(x) if weighted else None, **options)


COMBINATIONS = [
    dict(zip(("soft", "weighted", "label_smoothing", "softcap", "z_loss"), values, strict=True))
    for values in itertools.product([False, True], [False, True], [0, 0.2], [None, 5], [0, 0.01])
]


@kernel
@each_reduction
@each("options", COMBINATIONS)
def test_all_options_combine(options, reduction):
    check_options(logits((6, 19), torch.float32), reduction=reduction, **options)


@kernel
@each_dtype
@each("shape", REGIMES)
@each("soft", [False, True])
@each("extras", [{}, {"softcap": 30.0, "z_loss": 1e-4}])
def test_options_in_each_regime(extras, soft, shape, dtype):
    check_options(logits(shape, dtype), soft, True, reduction="none", label_smoothing=0.1, **extras)


@each_reduction
@each("shape", [(7,), (6, 7), (3, 7, 4), (2, 7, 3, 2)])
@each("soft", [False, True])
@each("label_smoothing", [0.0, 0.3, 1.0])
def test_options_mean_what_they_do_in_stock(label_smoothing, soft, shape, reduction):
    x = randn(*shape, dtype=torch.float64)
    target = rand(*shape, dtype=x.dtype) if soft else randint(7, *x.sum(min(x.dim() - 1, 1)).shape)
    options = {"reduction": reduction, "label_smoothing": label_smoothing}
    options |= {"weight": rand(7, dtype=x.dtype), "ignore_index": -100 if soft else 2}
    assert_near(
        run(lambda x: AF.cross_entropy(x, target, **options), x),
        run(lambda x: F.cross_entropy(x, target, **options), x),
    )


def test_probabilities_and_their_weights_get_gradients():
    x = randn(5, 7)
    inputs = (x, probabilities(x), class_weights(x))
    assert_near(run(AF.cross_entropy, *inputs), run(F.cross_entropy, *inputs))


@kernel
@each("dtypes", itertools.permutations([torch.float32, torch.bfloat16, torch.float64], 2))
def test_probabilities_of_another_dtype_promote(dtypes):
    x = randn(5, 40, dtype=dtypes[0])
    target, promoted = probabilities(x).to(dtypes[1]), torch.promote_types(*dtypes)
    loss, dx = run(lambda x: AF.cross_entropy(x, target), x)
    expected = run(lambda x: F.cross_entropy(x.to(promoted), target.to(promoted)), x)
    assert loss.dtype == F.cross_entropy(x, target).dtype
    assert_near((loss, dx), expected)


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@each("legacy", [{"size_average": False}, {"reduce": False}, {"size_average": True}])
def test_legacy_reductions(legacy):
    x, target = randn(5, 7), randint(7, 5)
    assert_near(AF.cross_entropy(x, target, **legacy), F.cross_entropy(x, target, **legacy))


@kernel
def test_quoted_values():
    assert AF.cross_entropy(tensor([15.0, 0]), tensor(0)).item() == pytest.approx(
        3.05902e-7, 2e-6, 0
    )
    x, target = tensor([[0.0, 1, 2], [5, 0, 0], [1, 1, 0]]), tensor([2, -100, 0])
    loss = AF.cross_entropy(x, target, tensor([1.0, 2, 4]), label_smoothing=0.2)
    assert loss.item() == pytest.approx(0.623950, abs=1e-6)


@kernel
@each("dtype", HALVES)
@each("shape", REGIMES)
def test_half_logits_give_a_float32_loss(shape, dtype):
    x = logits(shape, dtype)
    check_cross_entropy(x, labels(x), dtype=torch.float32)


def test_no_sum_or_count_is_held_in_float16():
    loss = AF.cross_entropy(tensor(torch.zeros(20_000, 64), torch.float16), randint(64, 20_000))
    assert loss.item() == pytest.approx(4.159, abs=2e-3)


@kernel
def test_float16_gradients_meet_the_loss_scale_before_rounding():
    x, target = randn(16, 2000, dtype=torch.float16, scale=4), randint(2000, 16)
    _, actual = run(lambda x: AF.cross_entropy(x, target, dtype=torch.float32) * 65536, x)
    _, exact = run(lambda x: F.cross_entropy(x, target) * 65536, x.double())
    torch.testing.assert_close(actual.double(), exact, rtol=2**-10, atol=2**-24)


@kernel
@each_reduction
@each("poison", [math.nan, math.inf, -math.inf])
@each("shape", REGIMES)
def test_an_ignored_row_counts_for_nothing_whatever_it_holds(shape, poison, reduction):
    x = logits(shape, torch.float32)
    target = labels(x)
    x[1], target[1] = poison, -100
    check_cross_entropy(x, target, reduction=reduction, label_smoothing=0.1, z_loss=0.1)


@kernel
@each("options", [{}, {"label_smoothing": 0.1, "z_loss": 0.1, "softcap": 3.0}])
@each("weighted", [False, True])
def test_the_mean_of_ignored_rows_is_nan_with_zero_gradient(weighted, options):
    x, target = randn(4, 9), tensor([-100] * 4)
    weight = class_weights(x) if weighted else None
    loss, dx = run(lambda x: AF.cross_entropy(x, target, weight, **options), x)
    assert loss.isnan()
    assert_same(dx, torch.zeros_like(x))


@kernel
@each_dtype
@each("soft", [False, True])
@each("shape", REGIMES)
def test_a_class_without_mass_may_be_minus_infinity(shape, soft, dtype):
    x = logits(shape, dtype)
    x[:, : shape[1] // 2] = -math.inf
    target = probabilities(x).masked_fill(x.isinf(), 0) if soft else x.argmax(1)
    check_cross_entropy(x, target, reduction="none", z_loss=0.01)


@kernel
@each("cause", ["target", "smoothing", "probability"])
@each("shape", REGIMES)
def test_a_class_with_mass_at_minus_infinity_makes_the_loss_infinite(shape, cause):
    x = randn(*shape)
    x[1, 2] = -math.inf
    target = torch.full_like(labels(x), 2 if cause == "target" else 0)
    target = probabilities(x) if cause == "probability" else target
    options = {"reduction": "none", "label_smoothing": 0.1 if cause == "smoothing" else 0.0}
    assert (AF.cross_entropy(x, target, **options)[1] == math.inf).all()
    check_cross_entropy(x, target, **options)


@kernel
@each_dtype
@each("shape", REGIMES)
def test_the_largest_finite_logits(shape, dtype):
    x, largest = logits(shape, dtype), torch.finfo(dtype).max
    x[0, 1], x[0, 3], x[1] = largest, -largest, -largest
    check_cross_entropy(x, labels(x), reduction="none")


@kernel
def test_a_softcap_makes_infinite_logits_finite():
    x = tensor([[math.inf, 0, -math.inf], [-math.inf] * 3])
    check_cross_entropy(x, tensor([2, 0]), reduction="none", softcap=4.0)


@kernel
@each("shape", REGIMES)
def test_nan_affects_only_its_own_row(shape):
    x = randn(*shape)
    x[1, -2] = math.nan
    loss, dx = run(lambda x: AF.cross_entropy(x, torch.zeros_like(labels(x)), reduction="none"), x)
    assert loss[1].isnan().all() and loss.isnan().sum() == loss[1].numel()
    assert dx[0].isfinite().all() and dx[2:].isfinite().all()


@kernel
@each("upstream", [math.inf, math.nan])
@each("options", [{}, {"label_smoothing": 0.1, "softcap": 4.0, "z_loss": 0.1}])
@each("shape", [(4, 7), (4, 200), (4, 1001), (4, 5, 33)])
@each_reduction
def test_an_ignored_row_has_zero_gradient_whatever_arrives(reduction, shape, options, upstream):
    for ignored in (slice(0, 2), slice(None)):
        x, target = randn(*shape).requires_grad_(), randint(shape[1], shape[0], *shape[2:])
        target[ignored] = -100
        loss = AF.cross_entropy(x, target, rand(shape[1]), reduction=reduction, **options)
        for create_graph in (False, True):
            arriving = torch.full_like(loss, upstream)
            (dx,) = torch.autograd.grad(loss, x, arriving, True, create_graph)
            assert (dx[ignored] == 0).all()


@kernel
@each("reduction", ["mean", "sum"])
@each("rows", [511, 513, 8193, 2**17 + 3])
def test_the_sum_over_many_rows(rows, reduction):
    x = logits((rows, 2), torch.float32)
    check_cross_entropy(x, labels(x), weight=rand(2), reduction=reduction)


@each("options", [{}, {"label_smoothing": 0.1, "softcap": 4.0, "z_loss": 0.1}])
@each("shape", [(5, 7), (3, 4, 6)])
@each_reduction
def test_a_target_that_requires_grad(reduction, shape, options):
    x, target = randn(*shape, dtype=torch.float64), rand(*shape, dtype=torch.float64)
    weight = rand(shape[1], dtype=torch.float64)

    def loss(x, target):
        return AF.cross_entropy(x, target, weight, reduction=reduction, **options)

    inputs = x.requires_grad_(), target.requires_grad_()
    assert torch.autograd.gradcheck(loss, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, inputs, fast_mode=True)
