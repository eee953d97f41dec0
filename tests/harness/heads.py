"""Each fused head beside the stock code that it replaces, and ways to choose its schedule."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import activations_cuda.functional as AF
from activations_cuda.ops.linear_head import operation as linear_head
from activations_cuda.ops.linear_head import plan, selected
from activations_cuda.ops.linear_head.plan import Plan

SCHEDULES = ("unfused", "early", "late_by_token", "late_by_class", "all_late_by_class")


def force(monkeypatch, schedule, chunk=4):
    """Makes every head follow this schedule as nearly as its criterion can, whatever its size."""

    def choose_plan(layers, needs, _, *, per_token, uniform, splits_classes, **memory_options):
        if schedule == "unfused":
            return None
        if schedule == "early" and uniform and per_token:
            return Plan(needs, False, chunk)
        early_dx = needs[0] and per_token and schedule != "all_late_by_class"
        return Plan((early_dx, False, False), "class" in schedule and splits_classes, chunk)

    monkeypatch.setattr(linear_head, "choose_plan", choose_plan)


@pytest.fixture
def always_chunked(monkeypatch):
    """For tiny models, whose heads would be left unfused since chunks save them nothing."""
    force(monkeypatch, "early", 64)


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks of 64 tokens or 32 classes, so that small shapes are planned as large ones are."""
    sizes = plan._CPU._replace(
        fewest_tokens=64, enough_tokens=64, token_chunk=0, class_chunk=0, classes=32
    )
    monkeypatch.setattr(plan, "_CPU", sizes)


@dataclass(frozen=True)
class Head:
    name: str
    #: Both take the input, the weight, the bias, and what `others` gave. They return one tensor.
    ours: Callable
    stock: Callable
    #: From the input and the weight to the other arguments. Every third token is ignored.
    others: Callable
    #: The layers whose logits it takes.
    sides: int = 1

    def __str__(self):
        return self.name


def _ids(*k):
    def others(x, weight):
        index = torch.randint(len(weight), (len(x), *k), device=x.device)
        index[1::3] = -100
        return (index,)

    return others


def _cross_entropy(name, others=None, chunk=None, **options):
    chunks = None if chunk is None else SimpleNamespace(batch_chunk_size=chunk)
    return Head(
        name,
        lambda x, w, b, y, **more: AF.linear_cross_entropy(
            x, w, y, linear_bias=b, options=chunks, **options, **more
        ),
        lambda x, w, b, y: F.cross_entropy(F.linear(x, w, b), y, **options),
        others or _ids(),
    )


def _probabilities(x, weight):
    return (torch.randn(len(x), len(weight), device=x.device, dtype=x.dtype).softmax(1),)


def _log_probs(name, k, entropy=False, softcap=None):
    def ours(x, w, b, index, **options):
        options |= {"linear_bias": b, "return_entropy": entropy, "softcap": softcap}
        actual = AF.linear_token_log_probs(x, w, index, **options)
        return torch.column_stack(actual if entropy else [actual])

    def stock(x, w, b, index):
        log_p = F.linear(x, w, b)
        log_p = (softcap * (log_p / softcap).tanh() if softcap else log_p).log_softmax(1)
        index = index.view(len(x), -1)
        actual = [log_p.gather(1, index.clamp(min=0)) * (index >= 0)]
        if entropy:
            actual.append(-(log_p.exp() * log_p).sum(1) * (index >= 0).any(1))
        return torch.column_stack(actual)

    return Head(name, ours, stock, _ids(*k))


def draw_support(index, class_count, id_count):
    """`[tokens, id_count]` with repeats and padding. It holds each id of `index` that counts."""
    support_ids = torch.randint(class_count, (len(index), id_count), device=index.device)
    support_ids[::2, id_count // 2 :] = -1
    support_ids[:, 0] = index
    return support_ids


def _create_sampler_head(name, count_support_ids=None, has_scales=False, entropy=False):
    """`count_support_ids` gives the size of the support from the number of classes."""

    def draw_arguments(x, weight):
        (index,) = _ids()(x, weight)
        support_ids = scales = None
        if count_support_ids:
            support_ids = draw_support(index, len(weight), count_support_ids(len(weight)))
        if has_scales:
            scales = torch.randint(2, 12, (len(x),), device=x.device) / 5
        return *[tensor for tensor in (support_ids, scales) if tensor is not None], index

    def name_options(tensors):
        names = ["support_ids"] * bool(count_support_ids) + ["logit_scale"] * has_scales
        return dict(zip(names, tensors, strict=True))

    def ours(x, w, b, *tensors, **options):
        options |= name_options(tensors[:-1]) | {"linear_bias": b, "return_entropy": entropy}
        actual = AF.linear_token_log_probs(x, w, tensors[-1], **options)
        return torch.stack(actual if entropy else [actual], 1)

    def stock(x, w, b, *tensors):
        options, index = name_options(tensors[:-1]), tensors[-1][:, None]
        log_p = F.linear(x, w, b)
        log_p = log_p.to(torch.promote_types(log_p.dtype, torch.float32))
        if has_scales:
            log_p = log_p * options["logit_scale"][:, None]
        if count_support_ids:
            ids = options["support_ids"]
            is_excluded = torch.ones_like(log_p, dtype=torch.bool).scatter(
                1, torch.where(ids < 0, index.clamp(min=0), ids), False
            )
            log_p = log_p.masked_fill(is_excluded, -1e4)
        log_p = log_p.log_softmax(1)
        expected = [log_p.gather(1, index.clamp(min=0))[:, 0]]
        if entropy:
            expected.append(-(log_p.exp() * log_p).sum(1))
        return torch.stack(expected, 1) * (index >= 0)

    return Head(name, ours, stock, draw_arguments)


def _teacher(x, weight):
    features = x.shape[1] + 2
    teacher = [(len(x), features), (len(weight), features)]
    inputs = [torch.randint(-4, 5, s, device=x.device, dtype=x.dtype) / 4 for s in teacher]
    return *inputs, torch.arange(len(x), device=x.device) % 3 != 1


def _distillation(name, beta, reduction):
    def ours(x, w, b, teacher_x, teacher_w, mask, **options):
        options |= {"linear_bias": b, "beta": beta, "mask": mask, "reduction": reduction}
        return AF.linear_distillation_loss(x, w, teacher_x, teacher_w, **options)

    def kl(log_p, log_q):
        return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(1)

    def stock(x, w, b, teacher_x, teacher_w, mask):
        s = F.linear(x, w, b).log_softmax(1)
        t = F.linear(teacher_x, teacher_w).detach().log_softmax(1)
        if beta in (0, 1):
            losses = kl(s, t) if beta else kl(t, s)
        else:
            m = (beta * t.exp() + (1 - beta) * s.exp()).log()
            losses = beta * kl(t, m) + (1 - beta) * kl(s, m)
        return losses * mask if reduction == "none" else (losses * mask).sum() / mask.sum()

    return Head(name, ours, stock, _teacher, 2)


HEADS = [
    _cross_entropy("cross_entropy"),
    _cross_entropy("cross_entropy_none", reduction="none"),
    _cross_entropy("cross_entropy_smoothed", label_smoothing=0.1, reduction="sum"),
    _cross_entropy("cross_entropy_soft", _probabilities, label_smoothing=0.1),
    _log_probs("log_probs", ()),
    _log_probs("log_probs_entropy", (), entropy=True),
    _log_probs("log_probs_top_k", (5,)),
    _log_probs("log_probs_top_k_capped", (5,), softcap=3.0),
    _distillation("forward_kl", 0.0, "mean"),
    _distillation("reverse_kl", 1.0, "mean"),
    _distillation("mixture_none", 0.3, "none"),
]
SCALED_HEADS = [
    _create_sampler_head("scaled", has_scales=True),
    _create_sampler_head("scaled_entropy", has_scales=True, entropy=True),
]
SUPPORT_HEADS = [
    _create_sampler_head("small_support", lambda count: min(max(count // 64, 3), 50), True, True),
    _create_sampler_head("large_support", lambda count: count // 5),
    _create_sampler_head("full_support", lambda count: count),
]
HEAD = {head.name: head for head in [*HEADS, *SCALED_HEADS, *SUPPORT_HEADS]}
CHUNKED_BY_HAND = [_cross_entropy(f"chunks_of_{size}", chunk=size) for size in (8, 10**6)]


def use_float32_logits(head):
    """`head` with `logits_dtype`, beside stock code that widens its operands."""

    def stock(x, weight, bias, *others):
        others = [t.float() if t.is_floating_point() else t for t in others]
        with torch.autocast(x.device.type, enabled=False):
            return head.stock(x.float(), weight.float(), bias, *others)

    ours = partial(head.ours, logits_dtype=torch.float32)
    return replace(head, name=f"{head.name}_float32_logits", ours=ours, stock=stock)


def force_gather(monkeypatch, is_gathered):
    """Makes a head with a support gather the weight's rows, or multiply by all of them."""
    monkeypatch.setattr(selected, "should_gather_rows", lambda *_: is_gathered)


def steps(head, shape, dtype, learns, autocast=False, device="cpu"):
    """Our step and stock's, where "both", the "input", the "weight" or "nothing" `learns`."""
    tokens, features, classes = shape
    x, weight = (
        torch.randn(n, features, dtype=dtype, device=device) / 4 for n in (tokens, classes)
    )
    others = head.others(x, weight)
    x.requires_grad_(learns in ("both", "input"))
    weight.requires_grad_(learns in ("both", "weight"))

    def step(function):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            loss = function(x, weight, None, *others).sum()
        if loss.requires_grad:
            loss.backward()
            x.grad = weight.grad = None

    return lambda: step(head.ours), lambda: step(head.stock)
