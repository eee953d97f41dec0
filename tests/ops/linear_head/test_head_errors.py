"""A bad argument to a head gets an error that names it."""

import math

import pytest
import torch
from harness.tensors import randint, randn

import activations_cuda.functional as AF


def log_probs(logits=(4, 6), index=(4,), ids=torch.int64, **options):
    return AF.token_log_probs(randn(*logits), randint(6, *index).to(ids), **options)


def linear_log_probs(weight=(6, 3), index=(4,), **options):
    return AF.linear_token_log_probs(randn(4, 3), randn(*weight), randint(6, *index), **options)


def score_mixed_dtypes(input_dtype, weight_dtype, logits_dtype):
    layer = randn(4, 3, dtype=input_dtype), randn(6, 3, dtype=weight_dtype)
    return AF.linear_token_log_probs(*layer, randint(6, 4), logits_dtype=logits_dtype)


def distill(teacher=(4, 6), **options):
    return AF.distillation_loss(randn(4, 6), randn(*teacher), **options)


def linear_distill(teacher_input=(4, 5), teacher_weight=(6, 5), **options):
    teacher = randn(*teacher_input), randn(*teacher_weight)
    return AF.linear_distillation_loss(randn(4, 3), randn(6, 3), *teacher, **options)


def unbatched_with_a_many_dimensional_weight():
    return AF.linear_cross_entropy(randn(3), randn(6, 2, 3), randint(6, 2))


MISTAKES = [
    (RuntimeError, r"index must have shape \[4\].*\[5\]", lambda: log_probs(index=(5,))),
    (RuntimeError, r"index must have shape.*\[4, 2, 2\]", lambda: log_probs(index=(4, 2, 2))),
    (RuntimeError, "index must hold token ids.*float32", lambda: log_probs(ids=torch.float32)),
    (TypeError, "index must be a Tensor", lambda: AF.token_log_probs(randn(2, 3), [0, 1])),
    (IndexError, r"logits must end in.*\[4, 0\]", lambda: log_probs(logits=(4, 0))),
    (RuntimeError, "logits must be floating", lambda: AF.token_log_probs(*randint(2, 2, 3))),
    (ValueError, "logit_scale.*0", lambda: log_probs(logit_scale=0)),
    (ValueError, "softcap.*-1", lambda: linear_log_probs(softcap=-1)),
    (TypeError, "ignore_index", lambda: log_probs(ignore_index=0.5)),
    (RuntimeError, r"linear_weight must be.*\[6, 2\]", lambda: linear_log_probs(weight=(6, 2))),
    (IndexError, r"linear_weight must have a row", lambda: linear_log_probs(weight=(0, 3))),
    (RuntimeError, r"linear_bias.*\[5\]", lambda: linear_log_probs(linear_bias=randn(5))),
    (
        RuntimeError,
        r"support_ids must have shape \[4\].*\[4\]",
        lambda: log_probs(support_ids=randint(6, 4)),
    ),
    (RuntimeError, "support_ids must hold.*float32", lambda: log_probs(support_ids=randn(4, 2))),
    (TypeError, "support_ids must be a Tensor", lambda: linear_log_probs(support_ids=[[0]])),
    (
        RuntimeError,
        r"logit_scale must broadcast to \[4\].*\[4, 1\]",
        lambda: log_probs(logit_scale=randn(4, 1)),
    ),
    (
        TypeError,
        "logit_scale gets no gradient",
        lambda: log_probs(logit_scale=randn(4).requires_grad_()),
    ),
    (
        ValueError,
        "logits_dtype must be.*float16",
        lambda: linear_log_probs(logits_dtype=torch.float16),
    ),
    (
        ValueError,
        "float64 input",
        lambda: score_mixed_dtypes(torch.float64, torch.float64, torch.float32),
    ),
    (
        RuntimeError,
        "linear_weight must have dtype torch.float32",
        lambda: score_mixed_dtypes(torch.float32, torch.bfloat16, None),
    ),
    (
        RuntimeError,
        "linear_weight must have dtype torch.float16",
        lambda: score_mixed_dtypes(torch.float16, torch.bfloat16, torch.float32),
    ),
    (RuntimeError, r"teacher_logits must have shape \[4, 6\]", lambda: distill((4, 7))),
    (ValueError, "beta must be between 0 and 1, got 1.5", lambda: distill(beta=1.5)),
    (ValueError, "temperature.*nan", lambda: distill(temperature=math.nan)),
    (ValueError, "teacher_softcap.*0", lambda: distill(teacher_softcap=0)),
    (ValueError, "reduction.*batchmean", lambda: distill(reduction="batchmean")),
    (RuntimeError, r"mask must have shape \[4\]", lambda: distill(mask=randint(2, 4, 1))),
    (RuntimeError, "mask must hold booleans", lambda: distill(mask=randn(4))),
    (RuntimeError, r"teacher_input must have shape \[4, 5\]", lambda: linear_distill((3, 5))),
    (RuntimeError, r"teacher_weight.*\[7, 5\]", lambda: linear_distill(teacher_weight=(7, 5))),
    (RuntimeError, r"teacher_bias.*\[5\]", lambda: linear_distill(teacher_bias=randn(5))),
    (RuntimeError, "needs an input with a dimension", unbatched_with_a_many_dimensional_weight),
]


@pytest.mark.parametrize(("error", "message", "call"), MISTAKES, ids=[m[1] for m in MISTAKES])
def test_invalid_head_arguments_raise(error, message, call):
    with pytest.raises(error, match=message):
        call()
