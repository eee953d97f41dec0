"""Every head gives the same results under every schedule, and spends the matmuls that it should."""

import math
from functools import partial

import pytest
import torch
from harness.heads import HEAD, HEADS, SCHEDULES, force, small_chunks  # noqa: F401
from harness.tensors import (
    HALVES,
    assert_near,
    assert_same,
    each,
    factors_like,
    gradients,
    label,
    leaf,
    randint,
    randn,
    tensor,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import activations_cuda.functional as AF
from activations_cuda.ops.linear_head import matmul

pytestmark = pytest.mark.usefixtures("backend")
each_head, each_schedule = each("head", HEADS), each("schedule", SCHEDULES)
IGNORING = [head for head in HEADS if "soft" not in head.name]


def layer(tokens=11, classes=19, dtype=torch.float32, features=6):
    """An input, weight and bias whose logits every dtype holds exactly."""
    shapes = {2: (tokens, features), 4: (classes, features), 8: (classes,)}
    return [leaf(((randint(9, *shape) - 4) / step).to(dtype)) for step, shape in shapes.items()]


def compare(head, operands):
    """With the stock code in float64."""
    others = head.others(*operands[:2])
    actual = head.ours(*operands, *others)
    upstream = factors_like(actual)
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in operands]
    exact = head.stock(*wide, *(x.double() if x.is_floating_point() else x for x in others))
    assert_near(actual, exact.to(actual.dtype))
    expected = [x.to(operands[0].dtype) for x in gradients(exact, wide, upstream.double())]
    assert_near(gradients(actual, operands, upstream), expected)


@pytest.mark.kernel
@each_head
@each_schedule
def test_results_and_gradients(head, schedule, monkeypatch):
    force(monkeypatch, schedule)
    compare(head, layer())


@each_head
@each_schedule
@each("dtype", [*HALVES, torch.float64])
def test_other_dtypes(dtype, head, schedule, monkeypatch):
    force(monkeypatch, schedule, 9)
    compare(head, layer(20, 45, dtype, 9))


@each("name", ["cross_entropy", "log_probs_entropy", "log_probs_top_k", "mixture_none"])
@each("schedule", SCHEDULES[:4])
@each("frozen", [(0,), (1,), (0, 1), (1, 2)])
def test_frozen_operands(frozen, schedule, name, monkeypatch):
    force(monkeypatch, schedule)
    operands = layer(features=20)
    for index in frozen:
        operands[index].requires_grad_(False)
    compare(HEAD[name], operands)


@each("head", IGNORING)
@each_schedule
@each("skips", [False, True])
def test_an_ignored_token_may_hold_anything(skips, head, schedule, monkeypatch):
    """A CPU leaves such tokens out. Under a dispatch mode it does as a GPU does, and masks them."""
    force(monkeypatch, schedule)
    x, weight, bias = layer(features=20)
    others = head.others(x, weight)
    expected = gradients(head.stock(x, weight, bias, *others).sum(), [x, weight, bias], None)
    x.data[1::3] = math.nan
    for x in (x, x.detach()):  # noqa: B020
        with torch.enable_grad() if skips else FlopCounterMode(display=False):
            actual = gradients(head.ours(x, weight, bias, *others).sum(), [x, weight, bias], None)
        assert_near(actual, expected[-len(actual) :])


@each("head", IGNORING)
@each_schedule
@each("dtype", [torch.float32, torch.float16])
def test_fully_ignored_batch_has_zero_gradients(dtype, head, schedule, monkeypatch):
    """A trainer divides the summed loss by the number of supervised tokens, even when that is 0."""
    force(monkeypatch, schedule)
    operands = layer(dtype=dtype)
    *others, labels = head.others(*operands[:2])
    labels = torch.full_like(labels, False if labels.dtype == torch.bool else -100)
    loss = head.ours(*operands, *others, labels).sum() / 0
    assert_same(gradients(loss, operands, None), [torch.zeros_like(x) for x in operands])


@each("head", [HEAD[name] for name in ("cross_entropy_none", "log_probs_top_k", "mixture_none")])
@each_schedule
def test_an_ignored_token_has_no_gradient_whatever_it_is_sent(head, schedule, monkeypatch):
    force(monkeypatch, schedule)
    operands = layer()
    actual = head.ours(*operands, *head.others(*operands[:2]))
    upstream = factors_like(actual)
    expected = gradients(actual, operands, upstream, retain_graph=True)
    upstream[1::6], upstream[4::6] = math.nan, math.inf
    assert_same(gradients(actual, operands, upstream), expected)


@each("name", ["cross_entropy", "log_probs_top_k", "log_probs_entropy", "forward_kl"])
@each_schedule
def test_backward_can_run_twice_and_under_checkpointing(name, schedule, monkeypatch):
    force(monkeypatch, schedule)
    head, operands = HEAD[name], layer()
    inputs = [*operands, *head.others(*operands[:2])]
    loss = head.ours(*inputs).sum() / 3
    first = gradients(loss, operands, None, retain_graph=True)
    kept = [gradient.clone() for gradient in first]
    assert_same([first, gradients(loss, operands, None)], [kept, kept])
    loss = checkpoint(head.ours, *inputs, use_reentrant=False).sum() / 3
    assert_same(gradients(loss, operands, None), kept)
    saving_everything = partial(create_selective_checkpoint_contexts, lambda *_, **__: True)
    loss = checkpoint(head.ours, *inputs, use_reentrant=False, context_fn=saving_everything)
    assert_near(gradients(loss.sum() / 3, operands, None), kept)


@each("name", ["cross_entropy_soft", "log_probs_entropy", "log_probs_top_k", "mixture_none"])
@each("schedule", ["unfused", "early"])
def test_second_derivatives(name, schedule, monkeypatch):
    force(monkeypatch, schedule)
    head, operands = HEAD[name], layer(dtype=torch.float64)
    others = head.others(*operands[:2])

    def second(function):
        first = gradients(
            function(*operands, *others).square().sum(), operands, None, create_graph=True
        )
        return gradients(sum(gradient.square().sum() for gradient in first), operands, None)

    assert_near(second(head.ours), second(head.stock))


@pytest.mark.slow
@each("name", ["cross_entropy", "log_probs", "log_probs_entropy", "log_probs_top_k", "forward_kl"])
@each("schedule", ["early", "all_late_by_class"])
def test_compiled(name, schedule, monkeypatch, kernel_backend):
    force(monkeypatch, schedule)
    torch.compiler.reset()
    head, operands = HEAD[name], layer()
    inputs = [*operands, *head.others(*operands[:2])]
    compiled = torch.compile(
        head.ours, backend="aot_eager", fullgraph=True, dynamic=schedule == "early"
    )
    actual, expected = compiled(*inputs), head.ours(*inputs)
    assert_near(actual, expected)
    upstream = factors_like(actual)
    assert_near(*(gradients(y, operands, upstream) for y in (actual, expected)))


@pytest.mark.slow
def test_new_shapes_and_options_do_not_compile_again(kernel_backend):
    torch.compiler.reset()

    def loss(x, weight, target, softcap):
        return AF.linear_cross_entropy(x, weight, target, softcap=softcap, dtype=torch.float32)

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, softcap, stance in [(70, 3.0, "default"), (90, 4.0, "fail_on_recompile")]:
        operands, target = layer(tokens, 200, torch.float16)[:2], randint(200, tokens)
        operands[1].requires_grad_(False)
        with torch.compiler.set_stance(stance):
            actual = compiled(*operands, target, softcap)
        expected = loss(*operands, target, softcap)
        assert_near(*([y, *gradients(y, operands, None)] for y in (actual, expected)))


@each("schedule", SCHEDULES[1:])
def test_class_weights_and_z_loss_hold_in_every_chunk_of_classes(schedule, monkeypatch):
    operands, weight = layer(), randn(19).abs()
    options = {"weight": weight, "label_smoothing": 0.2, "z_loss": 0.1, "softcap": 3.0}

    def step(target, **more):
        loss = AF.linear_cross_entropy(*operands[:2], target, **options, **more)
        return gradients(loss, operands, None)

    for target, more in [(randint(5, 11) * 4, {"ignore_index": 8}), (randn(11, 19).abs(), {})]:
        force(monkeypatch, "unfused")
        expected = step(target, **more)
        force(monkeypatch, schedule)
        assert_near(step(target, **more), expected)


@each("schedule", SCHEDULES[1:])
@each("dtype", HALVES)
def test_no_sum_is_held_in_16_bits(dtype, schedule, monkeypatch):
    """Each chunk's product, 2049 or -2048, would round so that the two cancel."""
    force(monkeypatch, schedule, 2)
    x = leaf(tensor([[2048.0], [1], [-2048], [0]] * 5, dtype))
    weight, target = leaf(tensor([[0.0], [0]], dtype)), tensor([1] * 20)
    AF.linear_cross_entropy(x, weight, target, reduction="sum").backward()
    assert_same(weight.grad, tensor([[2.5], [-2.5]], dtype))


@each("start", ["nothing", "row", "itself"])
@each("result", [torch.bfloat16, torch.float32])
def test_a_product_in_tiles_is_rounded_once(result, start):
    left, right = (randint(9, *shape).bfloat16() for shape in [(70, 100), (100, 45)])
    out = randint(9, 70, 45).to(result)
    start = {"nothing": None, "row": out[0].clone(), "itself": out}[start]
    expected = left.double() @ right.double() + (0 if start is None else start.double())
    matmul.multiply(out, left, right, start, 12 * 32**2)
    assert_same(out, expected.to(result))


def matmuls(head, tokens, features, classes, dtype=torch.float32, trainable=True):
    """How many a step takes, as `FlopCounterMode` counts them, the teacher's first aside."""
    x, weight = leaf(randn(tokens, features, dtype=dtype)), randn(classes, features, dtype=dtype)
    others = head.others(x, weight.requires_grad_(trainable))
    with FlopCounterMode(display=False) as counter:
        head.ours(x, weight, None, *others).sum().backward()
    teacher = (head.sides - 1) * (features + 2)
    return (counter.get_total_flops() / (2 * tokens * classes) - teacher) / features


@pytest.mark.slow
@pytest.mark.cpu
@each_head
@each("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.usefixtures("small_chunks")
def test_a_frozen_weight_takes_two_matmuls_or_three_with_the_entropy(dtype, head, backend):
    needs_backward = "entropy" in head.name.removeprefix("cross_entropy")
    needs_backward |= backend == "reference" and "top_k" in head.name
    # Nothing bounds these gradients, so they cannot be scaled to suit float16 in advance.
    needs_backward |= dtype == torch.float16 and head.name in ("cross_entropy_soft", "reverse_kl")
    again = 1 + (head.sides - 1) * 10 / 8
    assert matmuls(head, 512, 8, 256, dtype, trainable=False) == 2 + needs_backward * again


@pytest.mark.cpu
@pytest.mark.usefixtures("kernel_backend", "small_chunks")
@pytest.mark.parametrize(
    ("name", "dtype", "shape", "expected"),
    [
        ("cross_entropy", torch.float32, (512, 64, 512), 3),
        ("cross_entropy", torch.bfloat16, (1024, 8, 256), 3),
        ("cross_entropy", torch.bfloat16, (512, 128, 2048), 4),
        ("cross_entropy", torch.bfloat16, (64, 256, 512), 3),
        ("log_probs", torch.float32, (512, 16, 512), 4),
        ("log_probs", torch.float32, (64, 256, 512), 3),
        ("log_probs_entropy", torch.bfloat16, (512, 16, 512), 4),
        ("forward_kl", torch.float32, (512, 16, 512), 3),
    ],
    ids=label,
)
def test_logits_are_recomputed_only_for_a_large_memory_saving(name, dtype, shape, expected):
    assert matmuls(HEAD[name], *shape, dtype) == expected
