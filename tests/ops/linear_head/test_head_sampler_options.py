"""Linear heads with `support_ids`, a tensor `logit_scale` and `logits_dtype`, on every route."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness.bounds import Exact, assert_within, widen
from harness.head_oracle import compute_sampler_log_probs
from harness.heads import HEAD, SCALED_HEADS, SCHEDULES, draw_support, force, force_gather
from harness.tensors import (
    HALVES,
    assert_near,
    assert_same,
    each,
    each_dtype,
    factors_like,
    gradients,
    leaf,
    rand,
    randint,
    randn,
    tensor,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import activations_cuda as ac
import activations_cuda.functional as AF
from activations_cuda.ops.linear_head import plan

pytestmark = pytest.mark.usefixtures("backend")
each_route = each("is_gathered", [False, True])
#: The dtypes of an input and its layer.
MIXED_DTYPES = [(torch.bfloat16,) * 2, (torch.float16,) * 2, (torch.float32, torch.bfloat16)]


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    sizes = plan._CPU._replace(fewest_tokens=8, enough_tokens=8, token_chunk=0)
    monkeypatch.setattr(plan, "_CPU", sizes)


def create_exact_layer(dtype=torch.float32, token_count=27, class_count=19):
    """An input, weight and bias whose logits every dtype holds exactly."""
    shapes = {2: (token_count, 6), 4: (class_count, 6), 8: (class_count,)}
    return [leaf(((randint(9, *shape) - 4) / step).to(dtype)) for step, shape in shapes.items()]


def create_random_layer(input_dtype, weight_dtype):
    parameters = randn(19, 9, dtype=weight_dtype), randn(19, dtype=weight_dtype)
    return [leaf(t) for t in (randn(20, 9, dtype=input_dtype, scale=0.5), *parameters)]


def compare_with_float64(head, layer, **options):
    others = head.others(*layer[:2])
    actual = head.ours(*layer, *others, **options)
    upstream = factors_like(actual)
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in layer]
    expected = head.stock(*wide, *(x.double() if x.is_floating_point() else x for x in others))
    assert_near(actual, expected.to(torch.promote_types(layer[0].dtype, torch.float32)))
    dtypes = [x.dtype for x in layer if x.requires_grad]
    expected_gradients = gradients(expected, wide, upstream.double())
    expected_gradients = [g.to(dtype) for g, dtype in zip(expected_gradients, dtypes, strict=True)]
    assert_near(gradients(actual, layer, upstream), expected_gradients)


@pytest.mark.kernel
@each_dtype
@each_route
@each("shape", [(3, 19), (27, 19), (12, 150)])
def test_support_results_and_gradients(shape, is_gathered, dtype, monkeypatch):
    force_gather(monkeypatch, is_gathered)
    for name in ("small_support", "full_support"):
        compare_with_float64(HEAD[name], create_exact_layer(dtype, *shape))


@each_route
@each("frozen", [(0,), (1,), (0, 1), (1, 2)])
def test_support_with_frozen_operands(frozen, is_gathered, monkeypatch):
    force_gather(monkeypatch, is_gathered)
    layer = create_exact_layer()
    for index in frozen:
        layer[index].requires_grad_(False)
    compare_with_float64(HEAD["large_support"], layer)


@each("head", SCALED_HEADS)
@each("schedule", SCHEDULES)
@each("dtype", [torch.float32, torch.float16])
def test_token_scales_in_every_schedule(dtype, schedule, head, monkeypatch):
    force(monkeypatch, schedule, 9)
    compare_with_float64(head, create_exact_layer(dtype))


def test_large_token_scale_does_not_overflow_float16(monkeypatch):
    force(monkeypatch, "late_by_token")
    x, weight = leaf(tensor([[0.0]], torch.float16)), tensor([[1.0], [0]], torch.float16)
    AF.linear_token_log_probs(x, weight, tensor([1]), logit_scale=tensor([64.0])).backward()
    assert_same(x.grad, tensor([[-32.0]], torch.float16))


@each("dtypes", MIXED_DTYPES)
@each("schedule", SCHEDULES[:4])
@each("name", ["cross_entropy", "cross_entropy_soft", "log_probs_top_k", "scaled", "forward_kl"])
def test_float32_logits_in_every_schedule(name, schedule, dtypes, monkeypatch):
    force(monkeypatch, schedule, 9)
    compare_with_float64(HEAD[name], create_random_layer(*dtypes), logits_dtype=torch.float32)


@each("dtypes", MIXED_DTYPES)
@each_route
def test_float32_logits_with_support(is_gathered, dtypes, monkeypatch):
    force_gather(monkeypatch, is_gathered)
    layer = create_random_layer(*dtypes)
    compare_with_float64(HEAD["small_support"], layer, logits_dtype=torch.float32)


@pytest.mark.kernel
@each("dtypes", MIXED_DTYPES)
@each("route", ["no_support", "gather", "matmul"])
def test_float32_logits_error_bound(route, dtypes, monkeypatch):
    force_gather(monkeypatch, route == "gather")
    x, weight = randn(5, 4096, dtype=dtypes[0]), randn(40, 4096, dtype=dtypes[1], scale=0.1)
    index, scales = randint(40, 5, 1), rand(5) + 0.5
    support_ids = None if route == "no_support" else draw_support(index[:, 0], 40, 12)
    options = {"support_ids": support_ids, "logit_scale": scales}
    actual = AF.linear_token_log_probs(x, weight, index, logits_dtype=torch.float32, **options)
    logits = torch.from_numpy(widen(x) @ widen(weight).T)
    expected = compute_sampler_log_probs(logits, index, [torch.ones_like(actual)], **options)[0]
    magnitude = (abs(widen(x)) @ abs(widen(weight)).T).max(1) * widen(scales)
    assert_within(actual, Exact(expected.value, expected.slack + 16 * magnitude[:, np.newaxis]))


@each("name", ["cross_entropy", "log_probs", "small_support", "forward_kl"])
@each("weight_dtype", [torch.float32, torch.bfloat16])
def test_float32_logits_under_autocast(weight_dtype, name, device):
    """Autocast rounds the operands, but not their product."""
    head, layer = HEAD[name], create_random_layer(torch.float32, weight_dtype)
    others = head.others(*layer[:2])
    with torch.autocast(device.type, torch.bfloat16), torch.no_grad():
        actual = head.ours(*layer, *others, logits_dtype=torch.float32)
    assert_near(actual, head.stock(*(x.bfloat16().float() for x in layer), *others))


def test_layers_pass_logits_dtype(device):
    options = {"logits_dtype": torch.float32, "dtype": torch.bfloat16, "device": device}
    x, index, teacher = randn(5, 9), randint(19, 5), [randn(5, 3), randn(19, 3)]
    layer = ac.LinearTokenLogProbs(9, 19, **options)
    logits = F.linear(x, layer.linear.weight.float())
    assert_near(layer(x, index), -F.cross_entropy(logits, index, reduction="none"))
    loss, distillation = (
        layer_type(9, 19, **options)
        for layer_type in (ac.LinearCrossEntropyLoss, ac.LinearDistillationLoss)
    )
    loss.linear = distillation.linear = layer.linear
    assert_near(loss(x, index), F.cross_entropy(logits, index))
    assert_near(distillation(x, *teacher), AF.distillation_loss(logits, F.linear(*teacher)))


@each_route
def test_ignored_token_with_support_may_hold_nan(is_gathered, monkeypatch):
    force_gather(monkeypatch, is_gathered)
    head, layer = HEAD["small_support"], create_exact_layer()
    others = head.others(*layer[:2])
    expected = gradients(head.stock(*layer, *others).sum(), layer, None)
    layer[0].data[1::3] = math.nan
    assert_near(gradients(head.ours(*layer, *others).sum(), layer, None), expected)


@each_route
@each("dtype", HALVES)
def test_support_sums_are_not_held_in_16_bits(dtype, is_gathered, monkeypatch):
    """In a half type, 2048 + 1 would round to 2048."""
    force_gather(monkeypatch, is_gathered)
    x = tensor([[2048.0], [1], [-2048], [0]] * 5, dtype)
    weight, support_ids = leaf(tensor([[0.0], [0], [0]], dtype)), tensor([[0, 1]] * 20)
    AF.linear_token_log_probs(x, weight, tensor([1] * 20), support_ids=support_ids).sum().backward()
    assert_same(weight.grad, tensor([[-2.5], [2.5], [0]], dtype))


@each("token_shape", [(), (0,), (2, 0), (2, 3)])
def test_support_with_any_leading_dimensions(token_shape):
    x, weight = leaf(randn(*token_shape, 4)), leaf(randn(4, 300).T)
    support_ids = randint(300, *token_shape, 3)
    options = {"index": support_ids[..., 0], "support_ids": support_ids}
    results = (
        AF.linear_token_log_probs(x, weight, **options),
        AF.token_log_probs(F.linear(x, weight), **options),
    )
    assert_near(*([y, *gradients(y.sum(), [x, weight], None)] for y in results), 1.0)


@pytest.mark.cpu
@pytest.mark.parametrize(("id_count", "expected_count"), [(4, 4), (512, 3 * 1024)])
def test_matmul_cost_follows_support_size(id_count, expected_count):
    x, weight, index = leaf(randn(32, 8)), leaf(randn(1024, 8)), randint(1024, 32)
    support_ids = draw_support(index, 1024, id_count)
    with FlopCounterMode(display=False) as counter:
        AF.linear_token_log_probs(x, weight, index, support_ids=support_ids).sum().backward()
    assert counter.get_total_flops() == 2 * x.numel() * expected_count


@each("name", ["small_support", "scaled_entropy"])
def test_transforms_and_checkpointing(name, monkeypatch):
    force(monkeypatch, "late_by_class")
    head, layer = HEAD[name], create_exact_layer(torch.float64)
    others = head.others(*layer[:2])

    def compute_derivatives(function):
        def compute_loss(*layer):
            return function(*layer, *others).square().sum()

        context_fn = partial(create_selective_checkpoint_contexts, lambda *_, **__: True)
        loss = checkpoint(compute_loss, *layer, use_reentrant=False, context_fn=context_fn)
        first = gradients(compute_loss(*layer), layer, None, create_graph=True)
        return [
            gradients(loss, layer, None),
            gradients(sum(gradient.square().sum() for gradient in first), layer, None),
            torch.func.grad(compute_loss)(*layer),
            torch.func.jvp(compute_loss, tuple(layer), tuple(layer)),
            torch.vmap(function, (0, None, None, *[0] * len(others)))(
                layer[0][None], *layer[1:], *(tensor[None] for tensor in others)
            ),
        ]

    assert_near(compute_derivatives(head.ours), compute_derivatives(head.stock))


@pytest.mark.slow
@each("schedule", ["unfused", "late_by_class"])
@each("name", ["small_support", "scaled"])
def test_compiled_with_dynamic_shapes(name, schedule, monkeypatch):
    force(monkeypatch, schedule)
    force_gather(monkeypatch, schedule == "unfused")
    torch.compiler.reset()
    head, layer = HEAD[name], create_random_layer(torch.float32, torch.bfloat16)
    inputs = [*layer, *head.others(*layer[:2])]
    function = partial(head.ours, logits_dtype=torch.float32)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    results = compiled(*inputs), function(*inputs)
    assert_near(*([y, *gradients(y.sum(), layer, None)] for y in results))
