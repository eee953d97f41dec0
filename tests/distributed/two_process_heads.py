"""Heads on DTensors, in each of two gloo processes: `python two_process_heads.py RANK STORE`."""

import datetime
import functools
import itertools
import math
import sys

import pytest
import torch
import torch.distributed as dist
from harness.heads import (
    HEAD,
    HEADS,
    SCALED_HEADS,
    SUPPORT_HEADS,
    draw_support,
    force,
    force_gather,
)
from harness.memory import peak_bytes
from harness.tensors import assert_near
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import activations_cuda.functional as AF


def numbers(*shape):
    return torch.randn(shape, dtype=torch.float64)


def compare(function, tensors, placements, mesh, learners):
    """Holds `function` of DTensors against plain ones. Returns how often forward communicated."""
    plain = [x.detach().requires_grad_(i < learners) for i, x in enumerate(tensors)]
    sharded = [
        x if p is None else distribute_tensor(x.detach(), mesh, [p], src_data_rank=None)
        for x, p in zip(tensors, placements, strict=True)
    ]
    for x in sharded[:learners]:
        x.requires_grad_()
    with CommDebugMode() as traffic:
        function(*sharded)
    expected, actual = function(*plain), function(*sharded)
    upstream = torch.rand_like(expected)
    actual = actual.full_tensor()
    assert_close(actual, expected, rtol=1e-12, atol=1e-14)
    assert_close(
        [g.full_tensor() for g in torch.autograd.grad(actual, sharded[:learners], upstream)],
        list(torch.autograd.grad(expected, plain[:learners], upstream)),
        rtol=1e-11,
        atol=1e-13,
    )
    return traffic.get_total_counts()


def every_head_and_schedule(mesh):
    whole, split = Replicate(), Shard(0)
    layouts = [(whole, split), (split, whole), (split, split)]
    for head, schedule in itertools.product(
        [*HEADS, *SCALED_HEADS], ["unfused", "early", "all_late_by_class"]
    ):
        layer = [numbers(11, 6), numbers(19, 6), numbers(19)]
        others = head.others(*layer[:2])
        with pytest.MonkeyPatch.context() as patch:
            force(patch, schedule)
            for tokens, classes in layouts if schedule == "early" else layouts[:1]:
                rest = [tokens, classes, None] if head.sides == 2 else [None] * len(others)
                compare(head.ours, [*layer, *others], [tokens, classes, classes, *rest], mesh, 3)


def class_weights_and_a_sharded_sequence(mesh):
    x, weight, target = numbers(2, 5, 6), numbers(19, 6), torch.randint(19, (2, 5))
    options = {"weight": numbers(19).abs(), "label_smoothing": 0.2, "z_loss": 0.1}
    options |= {"softcap": 3.0, "ignore_index": int(target[0, 0])}

    def loss(x, weight):
        return AF.linear_cross_entropy(x, weight, target, **options)

    for schedule, placement in itertools.product(
        ["early", "late_by_class"], [Shard(0), Replicate()]
    ):
        with pytest.MonkeyPatch.context() as patch:
            force(patch, schedule)
            compare(loss, [x, weight], [Shard(1), placement], mesh, 2)


def logits_with_a_shard_of_padding(mesh):
    logits, teacher, index = numbers(2, 3, 8), numbers(2, 3, 8), torch.randint(4, (2, 3, 2))
    logits[0, 0, 4:] = teacher[0, 0, 4:] = -math.inf
    logits[0, 1, 6] = teacher[0, 1, 6] = 40

    def log_probs(x):
        return torch.add(*AF.token_log_probs(x, index[..., 0], return_entropy=True))

    for placement in (Shard(1), Shard(2)):
        exchanges = int(placement == Shard(2))
        assert compare(log_probs, [logits], [placement], mesh, 1) == exchanges
        for ids in (index, index[..., 0]):
            compare(lambda x, i=ids: AF.token_log_probs(x, i), [logits], [placement], mesh, 1)
        for beta in (0, 0.3, 1):
            loss = functools.partial(AF.distillation_loss, beta=beta, mask=index[..., 0] > 0)
            compare(loss, [logits, teacher], [placement] * 2, mesh, 1)
    for label in (8, -1):
        with pytest.raises(RuntimeError, match="out of bounds"):
            sharded = distribute_tensor(logits, mesh, [Shard(2)], src_data_rank=None)
            AF.token_log_probs(sharded, torch.full_like(index, label))


def check_support_and_token_scales(mesh):
    whole, split = Replicate(), Shard(0)
    layer = [numbers(21, 6), numbers(19, 6), numbers(19)]
    for head, is_gathered in itertools.product(SUPPORT_HEADS[:2], [False, True]):
        others = head.others(*layer[:2])
        with pytest.MonkeyPatch.context() as patch:
            force_gather(patch, is_gathered)
            for tokens, classes in [(whole, split), (split, whole), (split, split)]:
                placements = [tokens, classes, classes, *[None] * (len(others) - 1), tokens]
                exchange_count = compare(head.ours, [*layer, *others], placements, mesh, 3)
                assert exchange_count == 1 or tokens == split

    logits, index, scales = numbers(6, 9), torch.randint(9, (6,)), numbers(6).exp()
    logits[0, 5:], index[0] = -math.inf, 1
    for support_ids, softcap in itertools.product([None, draw_support(index, 9, 5)], [None, 3.0]):
        options = {"support_ids": support_ids, "softcap": softcap, "return_entropy": True}

        def compute_results(x, scales, options=options):
            return torch.add(*AF.token_log_probs(x, index, logit_scale=scales, **options))

        for placements in ([Shard(1), None], [split, split]):
            compare(compute_results, [logits, scales], placements, mesh, 1)


def check_float32_logits(mesh):
    x, weight = torch.randn(21, 6), torch.randn(19, 6).bfloat16()
    for name, schedule, dtype in itertools.product(
        ["cross_entropy", "log_probs_entropy", "small_support"],
        ["unfused", "late_by_class"],
        [torch.bfloat16, torch.float32],
    ):
        head, layer = HEAD[name], [x.to(dtype), weight]
        others = head.others(*layer)
        wide = [tensor.detach().float().requires_grad_() for tensor in layer]
        sharded = [
            distribute_tensor(tensor, mesh, [placement], src_data_rank=None).requires_grad_()
            for tensor, placement in zip(layer, [Replicate(), Shard(0)], strict=True)
        ]
        with pytest.MonkeyPatch.context() as patch:
            force(patch, schedule)
            actual = head.ours(*sharded, None, *others, logits_dtype=torch.float32).full_tensor()
        expected = head.stock(*wide, None, *others)
        assert_close(actual, expected)
        gradients = [g.full_tensor() for g in torch.autograd.grad(actual.sum(), sharded)]
        expected_gradients = torch.autograd.grad(expected.sum(), wide)
        assert_near(
            gradients, [g.to(t.dtype) for g, t in zip(expected_gradients, layer, strict=True)]
        )


def each_process_chunks_its_own_classes(mesh):
    """The shards differ in size, and must still agree on their chunks."""
    tokens, classes = 4096, 2047
    x = distribute_tensor(torch.randn(tokens, 8), mesh, [Replicate()]).requires_grad_()
    weight = distribute_tensor(torch.randn(classes, 8), mesh, [Shard(0)]).requires_grad_()
    for name in ("cross_entropy", "log_probs_entropy"):
        others = HEAD[name].others(x, weight)

        def step(head=HEAD[name], others=others):
            head.ours(x, weight, None, *others).sum().backward()

        assert peak_bytes(step) < tokens * classes / 2 * 4 / 4


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store, limit = dist.FileStore(sys.argv[2], 2), datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=int(sys.argv[1]), world_size=2, timeout=limit)
    mesh = init_device_mesh("cpu", (2,))
    every_head_and_schedule(mesh)
    class_weights_and_a_sharded_sequence(mesh)
    logits_with_a_shard_of_padding(mesh)
    check_support_and_token_scales(mesh)
    check_float32_logits(mesh)
    each_process_chunks_its_own_classes(mesh)
    dist.destroy_process_group()
