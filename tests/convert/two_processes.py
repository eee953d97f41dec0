"""Checks that run in each of two gloo processes: `python two_processes.py RANK OUTPUT_DIRECTORY`.

Each compares a distributed result with that of a single process. `test_distributed.py` starts
the processes once, and reports each check as a test.
"""

import contextlib
import copy
import datetime
import itertools
import json
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from architectures import create_causal_model, create_text_batch, run_step
from comparison import copy_and_convert, count_recomputed_activations, get_node_names, is_fused
from fine_tuning import create_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import activations_cuda as ac
import activations_cuda.functional as AF
from activations_cuda.conversion import policy

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


class CollectiveSizes(TorchDispatchMode):
    """The number of elements that this process puts into each collective."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in function.namespace and function.__name__.startswith(("all_", "reduce_")):
            self.sizes.append(args[0].numel())
        return function(*args, **kwargs or {})


def gather(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def distribute(x, mesh, *placements):
    return distribute_tensor(x.detach(), mesh, placements, src_data_rank=None).requires_grad_()


def compare_with_local(function, tensors, mesh, *placements):
    """Compares `function` of DTensors and of plain tensors. Returns its result and collectives."""
    tensors = [x.detach().requires_grad_() for x in tensors]
    sharded = [distribute(x, mesh, *placements) for x in tensors]
    expected = function(*tensors)
    upstream = torch.rand_like(expected)
    with CollectiveSizes() as collectives:
        actual = function(*sharded)
        gradient = distribute(upstream, mesh, *actual.placements)
        gradients = torch.autograd.grad(actual, sharded, gradient)
    assert_close(gather(actual), expected, rtol=1e-13, atol=1e-300)
    expected_values = torch.autograd.grad(expected, tensors, upstream)
    assert_close([gather(g) for g in gradients], list(expected_values), rtol=1e-12, atol=1e-15)
    return actual, collectives.sizes


def create_values(*shape):
    return 3 * torch.randn(shape, dtype=torch.float64)


@check
def pointwise_and_gated_use_the_local_shard(mesh):
    cases = [
        (AF.gelu, 1, "Activate"),
        (lambda x: AF.silu(x * 1, inplace=True), 1, "Activate"),
        (lambda x: AF.step(x, "sigmoid"), 1, "Activate"),
        (AF.swiglu, 2, "Gated"),
    ]
    for (function, inputs, node), placement in itertools.product(
        cases, [Shard(0), Shard(1), Replicate()]
    ):
        tensors = [create_values(5, 7) for _ in range(inputs)]
        actual, collectives = compare_with_local(function, tensors, mesh, placement)
        assert (actual.placements, collectives) == ((placement,), [])
        assert node in get_node_names(actual)


@check
def inputs_with_other_placements_are_redistributed(mesh):
    x, up = create_values(5, 6), create_values(5, 6)
    assert compare_with_local(AF.swiglu, [x], mesh, Shard(0))[1] == []
    compare_with_local(AF.swiglu, [x], mesh, Shard(1))
    compare_with_local(lambda x: AF.glu(x.T, 0), [x], mesh, Shard(0))
    compare_with_local(
        lambda x: AF.bias_activation(x, x[0], activation="gelu"), [x], mesh, Shard(1)
    )
    assert_close(gather(AF.gelu(DTensor.from_local(x / 2, mesh, [Partial()]))), AF.gelu(x))
    mixed = AF.geglu(distribute(x, mesh, Shard(1)), distribute(up, mesh, Shard(0)))
    assert_close(gather(mixed), AF.geglu(x, up))


@check
def class_sharded_loss_with_every_option(mesh):
    logits, indices = create_values(6, 101), torch.tensor([0, 50, 51, 100, 3, 54])
    options = [
        {},
        {"ignore_index": 3},
        {"weight": create_values(101).abs(), "label_smoothing": 0.2, "ignore_index": 54},
        {"softcap": 2.0, "z_loss": 0.1},
        {"weight": create_values(101).abs(), "label_smoothing": 0.1, "softcap": 4.0, "z_loss": 0.1},
    ]
    targets = [indices, create_values(6, 101).softmax(1)]
    for option_set, target, reduction in itertools.product(
        options, targets, ["mean", "sum", "none"]
    ):
        if target is indices or "ignore_index" not in option_set:
            loss = ac.CrossEntropyLoss(reduction=reduction, **option_set)
            _, collectives = compare_with_local(
                lambda x, f=loss, t=target: f(x, t), [logits], mesh, Shard(1)
            )
            assert collectives == [4 * len(logits)]


@check
def class_sharded_loss_at_the_edges(mesh):
    def loss(target):
        return lambda x: AF.cross_entropy(x, torch.tensor(target), reduction="none")

    inf, nan = torch.inf, torch.nan
    rows = [[40, 0, 1, 2], [0, 1, 2, 60], [1, 2, -inf, -inf], [nan, inf, 0, 0], [1e9, 0, 1e9, 1]]
    compare_with_local(
        loss([0, 3, 1, -100, 2]), [torch.tensor(rows, dtype=torch.float64)], mesh, Shard(1)
    )
    compare_with_local(loss([0, 0]), [create_values(2, 1)], mesh, Shard(1))
    compare_with_local(loss([[0, 4], [2, 3]]), [create_values(2, 5, 2)], mesh, Shard(1))
    compare_with_local(loss(3), [create_values(5)], mesh, Shard(0))
    for label in (5, -1):
        with pytest.raises(IndexError):
            loss([0, label])(distribute(create_values(2, 5), mesh, Shard(1)))


@check
def ignored_rows_have_zero_gradient_whatever_arrives(mesh):
    reductions, placements = ["sum", "mean", "none"], [Shard(0), Shard(1)]
    for target, reduction, placement in itertools.product(
        [torch.full((4,), -100), torch.tensor([-100, 1, 4, -100])], reductions, placements
    ):
        x = distribute(create_values(4, 5), mesh, placement)
        loss = AF.cross_entropy(x, target, reduction=reduction, label_smoothing=0.1, z_loss=0.1)
        (loss / 0).sum().backward()
        assert (gather(x.grad)[target == -100] == 0).all()


@check
def loss_under_other_placements(mesh):
    logits, target = create_values(5, 7, 3), torch.randint(7, (5, 3))
    target[0] = -100
    loss = ac.CrossEntropyLoss(create_values(7).abs())
    for placement in (Shard(0), Shard(2), Replicate()):
        _, collectives = compare_with_local(lambda x: loss(x, target), [logits], mesh, placement)
        assert set(collectives) <= {1}
    for shape in [(1, 2), (2, 1)]:
        compare_with_local(
            lambda x: loss(x, target), [logits], init_device_mesh("cpu", shape), Shard(0), Shard(1)
        )
    with ac.use_backend("reference"):
        compare_with_local(lambda x: loss(x, target), [logits], mesh, Shard(1))


@check
def fusions_with_a_sharded_linear_layer(mesh):
    x, weight, target = (
        create_values(6, 4),
        create_values(51, 4),
        torch.tensor([0, 25, 26, 50, -100, 3]),
    )
    with CollectiveSizes() as collectives:
        operands = distribute(x, mesh, Replicate()), distribute(weight, mesh, Shard(0))
        loss = AF.linear_cross_entropy(*operands, target)
    assert collectives.sizes == [4 * len(x)]
    assert_close(gather(loss), AF.linear_cross_entropy(x, weight, target))
    operands = distribute(x, mesh, Shard(1)), distribute(weight, mesh, Shard(1))
    y = AF.activation_linear(*operands, activation="gelu")
    assert_close(gather(y), AF.activation_linear(x, weight, activation="gelu"))


def create_llama():
    return create_causal_model("llama", tie_word_embeddings=False, num_hidden_layers=1)


def assert_same_results(actual, expected):
    actual = {name.removeprefix("module."): gather(value) for name, value in actual.items()}
    assert_close(actual, expected)


def train_on_halves(ours, gathered=contextlib.nullcontext):
    """Each process takes half of a batch, and the gradients are those of all of it."""
    batch = create_text_batch(batch=4)
    count = (batch["labels"][:, 1:] != -100).sum()
    half = {key: value.chunk(2)[dist.get_rank()] for key, value in batch.items()}

    def loss(model):
        value = model(**half, num_items_in_batch=count / 2).loss
        assert is_fused(model) and count_recomputed_activations(model) == 1
        return value

    ours.zero_grad()
    (value := loss(ours)).backward()
    with gathered():
        actual = {name: p.grad.clone() for name, p in ours.named_parameters()}
    actual["loss"] = value.detach()
    dist.all_reduce(actual["loss"])
    actual["loss"] /= 2
    assert_same_results(actual, run_step(create_llama(), lambda model: model(**batch).loss))


@check
def ddp(mesh):
    for unused in (False, True):
        model = copy_and_convert(create_llama(), fuse_loss=True)
        train_on_halves(DistributedDataParallel(model, find_unused_parameters=unused))


@check
def fsdp2(mesh):
    """The head is in the root's unit, in one with the last norm as accelerate has it, or alone."""
    for first, units, reshard in itertools.product([True, False], range(3), [True, False]):
        model = copy_and_convert(create_llama(), fuse_loss=True) if first else create_llama()
        layer, last = model.model.layers[0], [model.model.norm, model.lm_head][2 - units :]
        for unit in (layer.input_layernorm, layer.mlp, layer, *([last] if last else []), model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=reshard)
        ac.convert(model, fuse_loss=True)
        for _ in range(2):
            train_on_halves(model)
        torch.testing.assert_close(
            model(**create_text_batch()).logits, create_llama()(**create_text_batch()).logits
        )


@check
def fsdp1(mesh):
    for first, head_alone in itertools.product([True, False], repeat=2):
        model = copy_and_convert(create_llama(), fuse_loss=True) if first else create_llama()
        layer = model.model.layers[0]
        units = {layer, layer.input_layernorm, *([model.lm_head] if head_alone else [])}
        model = FullyShardedDataParallel(
            model,
            auto_wrap_policy=lambda module, recurse, nonwrapped_numel, u=units: (
                recurse or module in u
            ),
            device_id=torch.device("cpu"),
            use_orig_params=True,
        )
        ac.convert(model, fuse_loss=True)
        train_on_halves(model, lambda m=model: m.summon_full_params(m, with_grads=True))


@check
def lora_and_tiles_under_ddp_and_fsdp(mesh):
    """Both processes have the same batch, so the mean of their gradients is that of one."""
    for kind, lora, checkpointing, tile_mlp in itertools.product(
        ["ddp", "fsdp2", "fsdp2 of adapters", "fsdp1"], [None, {}], [None, False], [False, 4]
    ):
        if lora is None and (not tile_mlp or kind == "fsdp2 of adapters"):
            continue
        stock = create_model(lora=lora, checkpointing=checkpointing)
        report = ac.convert(model := copy.deepcopy(stock), tile_mlp=tile_mlp)
        suffixes = ("lora_A.default", "lora_B.default") * (kind == "fsdp2 of adapters")
        suffixes += ("mlp", "layers.0")
        units = [m for name, m in model.named_modules() if name.endswith(suffixes)][::-1]
        wrapper, gathered = model, contextlib.nullcontext()
        if kind == "ddp":
            wrapper = DistributedDataParallel(model)
        elif kind == "fsdp1":
            wrapper = FullyShardedDataParallel(
                model,
                auto_wrap_policy=ModuleWrapPolicy({type(units[-1])}),
                device_id=torch.device("cpu"),
                use_orig_params=True,
            )
            gathered = wrapper.summon_full_params(wrapper, with_grads=True)
        else:
            for unit in (*units, model):
                fully_shard(unit, mesh=mesh)
        for _ in range(2):
            wrapper.zero_grad()
            wrapper(**create_text_batch()).loss.backward()
        with gathered:
            actual = [gather(p.grad).clone() for p in model.parameters() if p.requires_grad]
        assert_close(actual, [*run_step(stock).values()][1:])
        is_fast = kind in ("ddp", "fsdp2")
        assert ("tiled MLPs" in report.last_step) == (is_fast and bool(tile_mlp))
        assert ("fused LoRA layers" in report.last_step) == (is_fast and lora is not None)


@check
def tensor_parallel(mesh):
    stock = create_llama()
    for local, first in itertools.product([True, False], repeat=2):
        model = copy_and_convert(stock, fuse_loss=True) if first else copy.deepcopy(stock)
        plan = {
            "model.layers.*.mlp.gate_proj": ColwiseParallel(use_local_output=local),
            "model.layers.*.mlp.up_proj": ColwiseParallel(use_local_output=local),
            "model.layers.*.mlp.down_proj": RowwiseParallel(),
            "lm_head": ColwiseParallel(use_local_output=False),
        }
        parallelize_module(model, mesh, plan)
        ac.convert(model, fuse_loss=True)
        assert "Score" in get_node_names(model(**create_text_batch()).loss)
        assert count_recomputed_activations(model) == local
        assert_same_results(run_step(model), run_step(stock))


def main(rank, output_directory):
    torch.set_num_threads(1)
    policy.HOOKED_GATE = 0, 0
    store = dist.FileStore(str(output_directory / "store"), 2)
    limit = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=limit)
    mesh, failures = init_device_mesh("cpu", (2,)), {}
    for name, function in CHECKS.items():
        torch.manual_seed(0)
        try:
            with ac.use_backend("native"):
                function(mesh)
            failures[name] = ""
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    (output_directory / f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
