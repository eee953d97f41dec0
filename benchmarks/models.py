"""Whole models, stock against converted and checkpointed: the time of a step, and its peak memory.

A training step is a forward and a backward. Its peak leaves out the weights and their gradients,
which exist beforehand. Models with a head are converted with `fuse_loss=True`.
"""

import argparse
import copy
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

sys.path.append(str(Path(__file__).resolve().parent.parent))

import activations_cuda as ac
from benchmarks.case import Figures
from benchmarks.memory import recording_peak
from benchmarks.model_zoo import WORKLOADS, Workload
from benchmarks.record import describe_machine
from benchmarks.rivals import liger
from benchmarks.timing import configure_allocator, interleave

MODES = ("train", "infer", "decode")
CHECKPOINTING_RIVALS = ("selective", "full")
COLUMNS = ("model", "mode", "batch", "rival", "ms", "speed-up", "MiB", "share", "target")

Step = Callable[[], Tensor]

aten = torch.ops.aten
#: What selective checkpointing keeps: the same operations that we never repeat.
_COSTLY = [
    *(aten.mm.default, aten.addmm.default, aten.bmm.default, aten._grouped_mm.default),
    aten.convolution.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
]


def prepare(stock: nn.Module, workload: Workload, rival: str) -> nn.Module:
    """A copy of the model with the same parameters, as this rival would train it."""
    model = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    if workload.checkpointed:
        model.gradient_checkpointing_enable()
    if rival in ("ours", "tiled"):
        ac.convert(model, fuse_loss=workload.has_head, tile_mlp=rival == "tiled")
    elif rival == "liger":
        liger.patch_model(model)
    elif rival in CHECKPOINTING_RIVALS:
        keep = partial(create_selective_checkpoint_contexts, _COSTLY)
        options = {"context_fn": keep} if rival == "selective" else {}
        for block in model.modules():
            if rival == "selective" and hasattr(block, "inplace"):
                block.inplace = False  # It would overwrite a convolution's kept output.
            if type(block).__name__.endswith(workload.block):
                block.forward = partial(checkpoint, block.forward, use_reentrant=False, **options)
    return model


def make_step(model: nn.Module, workload: Workload, mode: str, x: Tensor, labels: Tensor) -> Step:
    autocast = torch.autocast(x.device.type, torch.bfloat16, enabled=workload.autocast)

    # Without a cache, transformers reads a tensor's values to choose its attention kernel.
    cache = not workload.checkpointed and not any(
        getattr(module.forward, "func", None) is checkpoint for module in model.modules()
    )

    def train() -> Tensor:
        with autocast:
            if workload.has_head:
                loss = model(input_ids=x, labels=labels, use_cache=cache).loss
            elif workload.is_text:
                loss = model(input_ids=x, use_cache=cache).last_hidden_state[..., 0].float().norm()
            else:
                loss = F.cross_entropy(model(x).float(), labels)
        loss.backward()
        return loss.detach()

    @torch.no_grad()
    @autocast
    def infer() -> Tensor:
        return model(x, use_cache=False, logits_to_keep=1)[0] if workload.is_text else model(x)

    @torch.no_grad()
    def decode() -> Tensor:
        """One token with an empty cache: the step in which Python's share is greatest."""
        return model(x[:1, :1], use_cache=True).logits

    model.train(mode == "train")
    return {"train": train, "infer": infer, "decode": decode}[mode]


def seconds_per_call(step: Step, device: str, calls: int) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    wait()
    return (time.perf_counter() - start) / calls


def measure(name: str, mode: str, stock: nn.Module, options: argparse.Namespace) -> list[list[str]]:
    """A row of the table for each rival. Raises if a rival disagrees with stock."""
    workload, dtype = WORKLOADS[name], next(stock.parameters()).dtype
    batch = workload.batch(options.quick, dtype, options.device, options.batch)
    steps, figures, results = {}, {}, {}
    torch.compiler.reset()
    rivals = ["stock", "ours"]
    if options.tile_mlp:
        rivals.append("tiled")
    if options.liger and liger.supports_model(stock):
        rivals.append("liger")
    if mode == "train" and options.checkpointing and not workload.checkpointed:
        rivals += CHECKPOINTING_RIVALS
    for rival in rivals:
        model = prepare(stock, workload, rival)
        model = torch.compile(model) if options.compile else model
        steps[rival], figures[rival] = make_step(model, workload, mode, *batch), Figures()
        if rival == "liger":
            steps[rival] = liger.patch_rotary_embedding()(steps[rival])
        if options.compile or options.device == "cuda":
            steps[rival]()
        torch.manual_seed(0)
        with recording_peak(figures[rival], options.device):
            results[rival] = steps[rival]().float()
    precision = torch.finfo(torch.bfloat16 if workload.autocast else dtype).eps
    for rival, result in results.items():
        error = (result - results["stock"]).norm().item()
        if not error <= precision**0.5 * results["stock"].norm().item():
            raise AssertionError(f"{name}, {mode}: {rival} differs from stock by {error:.2g}")

    clocks = {rival: partial(seconds_per_call, steps[rival], options.device) for rival in steps}
    rounds = {} if options.memory_only else interleave(clocks, options.seconds)
    shape = (1, 1) if mode == "decode" else batch[0].shape
    rows = []
    for rival in steps:
        times, memory = ["", ""], ["", "", ""]
        if rounds:
            ratios = [a / b for a, b in zip(rounds["stock"], rounds[rival], strict=True)]
            times = [f"{median(rounds[rival]) * 1e3:.1f}", f"{median(ratios):.2f}x"]
        if mode == "train":
            share = figures[rival].peak_bytes / figures["stock"].peak_bytes
            memory[:2] = f"{figures[rival].peak_bytes / 2**20:.0f}", f"{share:.3f}"
            is_usual = not (options.quick or options.compile or options.batch)
            is_narrow = workload.autocast or dtype.itemsize == 2  # Targets count stock's widening.
            if rival == "ours" and workload.target and is_usual and is_narrow:
                memory[2] = (
                    f"{workload.target:.2f}, {'met' if share <= workload.target else 'missed'}"
                )
        rows.append([name, mode, " x ".join(map(str, shape)), rival, *times, *memory])
    return rows


def build(workload: Workload, options: argparse.Namespace) -> nn.Module:
    """The stock model, with its gradients. peft keeps adapters in float32."""
    torch.manual_seed(0)
    has_float32_weights = workload.autocast and not workload.half_weights
    torch.set_default_dtype(torch.float32 if has_float32_weights else getattr(torch, options.dtype))
    try:
        with torch.device(options.device):
            model = workload.build(options.quick)
    finally:
        torch.set_default_dtype(torch.float32)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    return model


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", nargs="+", choices=WORKLOADS)
    add("--mode", nargs="+", choices=MODES, default=MODES)
    add("--dtype", choices=("bfloat16", "float32", "float16"), default="bfloat16")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--quick", action="store_true", help="small batches, and two layers of each transformer")
    add("--batch", type=int, help="sequences, images or sounds, in place of the usual number")
    add("--compile", action="store_true", help="compiled against compiled")
    add("--checkpointing", action="store_true", help="add selective and full checkpointing")
    add("--tile-mlp", action="store_true", help="add a model converted with tile_mlp=True")
    add("--liger", action="store_true", help="add Liger-Kernel's patch, for Llama models on a GPU")
    add("--memory-only", action="store_true", help="run each training step once, and time nothing")
    add("--seconds", type=float, default=3.0, help="time spent on each row, if its step is quick")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    if options.memory_only:
        options.mode = ["train"]
    if options.model is None:
        options.model = [
            n for n, w in WORKLOADS.items() if options.device == "cuda" or not w.gpu_only
        ]
    return options


def main(arguments: Sequence[str]) -> None:
    options = parse(arguments)
    transformers.logging.set_verbosity_error()
    configure_allocator()
    print(f"{describe_machine(options.device, torch.get_num_threads())}, {options.dtype}\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for name in options.model:
        stock = build(WORKLOADS[name], options)
        for mode in options.mode:
            if mode != "decode" or WORKLOADS[name].has_head:
                for row in measure(name, mode, stock, options):
                    print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
