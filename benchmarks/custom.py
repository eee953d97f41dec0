"""TeLU as a `CustomActivation`, against eager PyTorch: `python -m benchmarks.custom`.

It times forward plus backward, with rivals interleaved, and measures a network's peak memory.
"""

import argparse
import copy
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from tabulate import tabulate
from torch import Tensor, nn

import activations_cuda as ac
import activations_cuda.functional as AF

from .memory import recording_cpu_bytes
from .timing import configure_allocator

TARGET_SPEEDUP, TARGET_PEAK_RATIO = 3.0, 1.1


def telu(x: Tensor) -> Tensor:
    return x * torch.tanh(torch.exp(x))


class TeLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return telu(x)


def measure_seconds(steps: list[Callable[[], object]], device: str) -> list[float]:
    """The least time of each step. One CPU thread is timed by its own clock, which ignores load."""
    is_single_thread = device == "cpu" and torch.get_num_threads() == 1
    clock = time.thread_time if is_single_thread else time.perf_counter
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    call_count = 10 if device == "cuda" else 1

    def time_step(step: Callable[[], object]) -> float:
        synchronize()
        start = clock()
        for _ in range(call_count):
            step()
        synchronize()
        return (clock() - start) / call_count

    rounds = [[time_step(step) for step in steps] for _ in range(8)]
    return [min(times) for times in zip(*rounds, strict=True)]


def run_step(function: Callable[..., Tensor], inputs: list[Tensor], dy: Tensor) -> None:
    torch.autograd.grad(function(*inputs), inputs, dy)


def report_speed(device: str, dtype: torch.dtype, element_counts: list[int]) -> bool:
    layers = [ac.CustomActivation(telu), ac.CustomActivation(telu, compile=True)]
    gates = [partial(AF.gated, activation=layer) for layer in layers]
    cases = {"telu": (1, [telu, *layers]), "gate": (2, [lambda x, up: telu(x) * up, *gates])}
    rows = []
    for name, (input_count, functions) in cases.items():
        for count in element_counts:
            dy, *inputs = torch.randn(1 + input_count, count, device=device, dtype=dtype)
            inputs = [x.requires_grad_() for x in inputs]
            steps = [partial(run_step, function, inputs, dy) for function in functions]
            eager, default, compiled = measure_seconds(steps, device)
            status = "MISSED" * (eager < TARGET_SPEEDUP * compiled)
            rows.append([name, count, 1e3 * eager, eager / default, eager / compiled, status])
    headers = ["case", "elements", "eager, ms", "speedup", "with compile=True", ""]
    print(tabulate(rows, headers, floatfmt=".2f"))
    return not any(row[-1] for row in rows)


def measure_peak_bytes(model: nn.Module, x: Tensor) -> int:
    def run_training_step() -> None:
        model.zero_grad()
        model(x).square().mean().backward()

    run_training_step()
    model.zero_grad()
    if x.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run_training_step()
        return torch.cuda.max_memory_allocated() - before
    with recording_cpu_bytes() as held:
        run_training_step()
    return max(held)


def report_memory(device: str) -> bool:
    width, depth, row_count = 64, 6, 2**15 if device == "cpu" else 2**20
    x = torch.randn(row_count, width, device=device)

    def create_network(layer: nn.Module) -> nn.Module:
        pairs = [(nn.Linear(width, width), copy.deepcopy(layer)) for _ in range(depth)]
        return nn.Sequential(*[part for pair in pairs for part in pair], nn.Linear(width, 1))

    def convert_network(layer: nn.Module) -> nn.Module:
        ac.convert(model := create_network(layer))
        return model

    def create_block(activation: object) -> nn.Module:
        blocks = [ac.GatedMLP(width, width, activation=activation) for _ in range(depth // 2)]
        return nn.Sequential(*blocks)

    pairs = {
        "stock": (create_network(TeLU()), create_network(nn.SiLU())),
        "CustomActivation": (create_network(ac.CustomActivation(telu)), create_network(ac.SiLU())),
        "GatedMLP": (create_block(telu), create_block("silu")),
        "convert": (convert_network(TeLU()), convert_network(nn.SiLU())),
    }
    rows = []
    for name, models in pairs.items():
        ours, silu = (measure_peak_bytes(model.to(device), x) / 2**20 for model in models)
        status = "MISSED" * (name != "stock" and ours > TARGET_PEAK_RATIO * silu)
        rows.append([name, ours, silu, ours / silu, status])
    print(tabulate(rows, ["network", "TeLU, MiB", "SiLU, MiB", "ratio", ""], floatfmt=".2f"))
    return not any(row[-1] for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--elements", type=int, nargs="+", default=[2**20, 2**23])
    parser.add_argument("--heap", choices=["kept", "default"], default="kept")
    parser.add_argument("--only", choices=["speed", "memory"])
    args = parser.parse_args()
    configure_allocator(args.heap)
    results = []
    if args.only != "memory":
        results.append(report_speed(args.device, getattr(torch, args.dtype), args.elements))
    if args.only != "speed":
        results.append(report_memory(args.device))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
