"""distillation_loss keeps the bounds of docs/heads.md, in its value and its gradient."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import head_oracle
from harness.bounds import assert_within
from harness.tensors import (
    assert_near,
    assert_same,
    each,
    each_dtype,
    factors_like,
    leaf,
    randn,
    run,
    tensor,
)

import activations_cuda.functional as AF

pytestmark = pytest.mark.usefixtures("backend")
kernel = pytest.mark.kernel
each_beta = each("beta", [0.0, 0.3, 1.0])


def check(student, teacher, reduction="none", **options):
    student = leaf(student)
    loss = AF.distillation_loss(student, teacher, reduction=reduction, **options)
    assert loss.dtype == torch.promote_types(student.dtype, torch.float32)
    upstream = factors_like(loss)
    exact = head_oracle.distillation(student, teacher, upstream, reduction=reduction, **options)
    assert_within(loss, exact[0], "loss")
    assert not (loss < 0).any()
    assert_within(torch.autograd.grad(loss, student, upstream)[0], exact[1], "gradient")


@kernel
@each_dtype
@each_beta
@each("classes", [1, 7, 301, 5121, 33_001])
def test_loss_and_gradient(classes, beta, dtype):
    spread = tensor([0.01, 1, 4, 20, 3], dtype)[:, None]
    student, teacher = (randn(5, classes, dtype=dtype) * spread for _ in range(2))
    teacher[-1] = student[-1] + teacher[-1] / 100
    check(student, teacher, beta=beta)


@each("beta", [1e-40, 1e-6, 0.01, 0.5, 0.99, 1 - 1e-6])
def test_any_mixture(beta):
    check(randn(4, 50, scale=6), randn(4, 50, scale=6), beta=beta)


def test_beta_means_what_the_definition_says():
    student, teacher = (randn(3, 9, dtype=torch.float64) for _ in range(2))
    s, t = (student / 2).log_softmax(1), (teacher / 2).log_softmax(1)
    m = (0.3 * t.exp() + 0.7 * s.exp()).log()

    def kl(log_p, log_q):
        return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)

    for beta, expected in {0: kl(t, s), 1: kl(s, t), 0.3: 0.3 * kl(t, m) + 0.7 * kl(s, m)}.items():
        assert_near(AF.distillation_loss(student, teacher, beta=beta, temperature=2), expected, 1)


@kernel
@each_beta
@each("reduction", ["mean", "sum"])
@each(
    "options",
    [
        {"temperature": 1.7},
        {"logit_scale": 0.7, "teacher_softcap": 4.0},
        {"softcap": 5.0, "logit_scale": 1.3, "teacher_logit_scale": 0.4, "temperature": 0.8},
    ],
)
def test_options_combine(options, reduction, beta):
    student, teacher, mask = randn(4, 301, scale=4), randn(4, 301, scale=4), tensor([1, 0, 1, 1])
    check(student, teacher, reduction, beta=beta, mask=mask, **options)


@kernel
@each_beta
@each("classes", [9, 20_001])
def test_confident_student_and_teacher_keep_relative_accuracy(classes, beta):
    student, teacher = randn(4, classes), randn(4, classes)
    student[:, 5], teacher[:, 5] = tensor([12.0, 20, 35, 60]), tensor([15.0, 18, 36, 30])
    check(student, teacher, beta=beta)


@each_beta
def test_a_million_classes(beta, emulated):
    classes = 2**17 + 1 if emulated else 2**20
    check(randn(1, classes, scale=2), randn(1, classes, scale=2), beta=beta)


@each_beta
def test_identical_logits_give_zero_loss(beta):
    logits = randn(3, 301, scale=4)
    loss, gradient = run(lambda x: AF.distillation_loss(x, logits, beta=beta), logits)
    assert loss == 0
    assert gradient.abs().max() < 1e-7


@each_beta
@each("leading", [(), (0,), (2, 3), (2, 1, 3)])
def test_any_leading_dimensions(leading, beta):
    check(randn(*leading, 11), randn(*leading, 11), beta=beta, mask=randn(*leading) > -0.5)


@kernel
@each_beta
@each("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)])
def test_each_side_has_its_own_dtype_and_layout(dtypes, beta):
    shifted = randn(2, 4, 71, dtype=dtypes[0])[:, :-1, 1:]
    transposed = randn(70, 3, 2, dtype=dtypes[1]).permute(2, 1, 0)
    check(shifted, transposed, beta=beta)
    check(transposed, shifted, beta=beta)


def test_a_float64_teacher_makes_the_loss_float64():
    student, teacher = randn(3, 9), randn(3, 9, dtype=torch.float64)
    assert_same(*(AF.distillation_loss(x, teacher) for x in (student, student.double())))


@kernel
@each_beta
@each("classes", [40, 20_001])
def test_classes_at_minus_infinity_on_both_sides_add_zero(classes, beta):
    student, teacher = randn(3, classes), randn(3, classes)
    for logits in (student, teacher):
        logits[0, 3:], logits[1, :-2], logits[2, ::2] = -math.inf, -math.inf, -math.inf
    check(student, teacher, beta=beta)


@kernel
@each("classes", [40, 20_001])
def test_classes_at_minus_infinity_on_one_side(classes):
    whole, truncated = randn(2, classes), randn(2, classes)
    truncated[0, 3:], truncated[1, :-2] = -math.inf, -math.inf
    check(whole, truncated, beta=0.0)
    check(truncated, whole, beta=1.0)
    check(whole, truncated, beta=0.3)
    check(truncated, whole, beta=0.3)
    for sides, beta in [((truncated, whole), 0.0), ((whole, truncated), 1.0)]:
        assert AF.distillation_loss(*sides, beta=beta, reduction="none").isposinf().all()


@each_beta
@each("side", [0, 1])
def test_nan_reaches_the_loss(side, beta):
    sides = [randn(2, 40), randn(2, 40)]
    sides[side][0, 7] = math.nan
    loss = AF.distillation_loss(*sides, beta=beta, reduction="none")
    assert loss.isnan().tolist() == [True, False]


@kernel
@each_beta
@each("options", [{}, {"softcap": 4.0}])
def test_a_masked_token_gives_zeros_whatever_it_holds_or_is_sent(options, beta):
    student, teacher, mask = leaf(randn(3, 9)), randn(3, 9), tensor([False] * 3)
    student.data[0, 0], student.data[1], teacher[2, 4] = math.nan, -math.inf, math.inf
    total = AF.distillation_loss(student, teacher, beta=beta, mask=mask, reduction="sum", **options)
    mean = AF.distillation_loss(student, teacher, beta=beta, mask=mask, **options)
    assert total == 0 and mean.isnan()
    (total / 0 + mean).backward()
    assert_same(student.grad, torch.zeros_like(student))


def test_the_teacher_gets_no_gradient():
    student, teacher = leaf(randn(3, 9)), leaf(randn(3, 9))
    AF.distillation_loss(student, teacher, beta=0.5).backward()
    assert student.grad is not None and teacher.grad is None
