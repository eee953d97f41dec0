"""The cost of an eager call, as a multiple of stock's: `python benchmarks/small_calls.py`.

Rivals are timed in turn, in CPU time on one thread. The exit status is 1 if a target is missed.
"""

import argparse
import statistics
import sys
import time
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn

import activations_cuda as ac
import activations_cuda.functional as AF
from activations_cuda.dispatch import eager
from activations_cuda.ops.parametric.catalog import MEMBERS

#: Calls for each backward pass. Starting one takes several times as long as a small call.
DEPTH = 16
#: Our function, stock's, their arguments, and the largest ratio that meets the target.
type Case = tuple[Any, Any, tuple[Any, ...], float]


def measure_best_times(
    calls: Sequence[Callable[[], object]], call_count: int, round_count: int
) -> list[float]:
    """Each call's least time in microseconds. On a GPU, backward runs on a thread of its own."""
    timers = [timeit.Timer(call, timer=time.process_time) for call in calls]
    rounds = [[timer.timeit(call_count) for timer in timers] for _ in range(round_count)]
    return [min(times) / call_count * 1e6 for times in zip(*rounds, strict=True)]


def measure_ratios(functions: Sequence[Any], arguments: tuple[Any, ...]) -> list[float]:
    """Stock's time and our ratio to it, for forward with backward and then without gradients."""
    leaves = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    x, *others = arguments
    is_chained = functions[0](*arguments).shape == x.shape

    def run_forwards(function: Any) -> Tensor:
        if not is_chained:
            return torch.stack([function(*arguments) for _ in range(DEPTH)])
        y = x
        for _ in range(DEPTH):
            y = function(y, *others)
        return y

    dy = torch.ones_like(run_forwards(functions[0]))

    def run_step(function: Any) -> None:
        torch.autograd.grad(run_forwards(function), leaves, dy)

    round_count = 40 if x.numel() <= 1000 else 10
    ours, stock = measure_best_times([partial(run_step, f) for f in functions], 1, round_count)
    with torch.no_grad():
        calls = [partial(f, *arguments) for f in functions]
        forwards = measure_best_times(calls, 2 * DEPTH, round_count)
    return [stock / DEPTH, ours / stock, forwards[1], forwards[0] / forwards[1]]


def create_function_cases(row_count: int, width: int) -> dict[str, Case]:
    x, up = (torch.randn(row_count, width, requires_grad=True, device=DEVICE) for _ in range(2))
    vectors = [torch.rand(width, device=DEVICE).add(0.5).requires_grad_() for _ in range(3)]
    labels = torch.zeros(row_count, dtype=torch.int64, device=DEVICE)
    drop_ins = {
        **dict.fromkeys(["silu", "gelu", "tanh", "sigmoid", "elu", "relu", "leaky_relu"], (x,)),
        "prelu": (x, vectors[0]),
        "softmax": (x, -1),
        "log_softmax": (x, -1),
        "glu": (x,),
        "binary_cross_entropy_with_logits": (x, torch.rand_like(x)),
    }
    return {
        **{name: (getattr(AF, name), getattr(F, name), a, 1.25) for name, a in drop_ins.items()},
        "relu_": (lambda x: AF.relu(x * 1, True), lambda x: F.relu(x * 1, True), (x,), 1.25),
        "swiglu": (AF.swiglu, lambda x, up: F.silu(x) * up, (x, up), 0.8),
        "bias_activation": (
            lambda x, bias: AF.bias_activation(x, bias, activation="gelu"),
            lambda x, bias: F.gelu(x + bias),
            (x, vectors[0]),
            0.8,
        ),
        "cross_entropy": (AF.cross_entropy, F.cross_entropy, (x, labels), 0.8),
        "snake": (AF.snake, MEMBERS["snake"].stock, (x, *vectors[:2]), 0.8),
        "dynamic_tanh": (AF.dynamic_tanh, MEMBERS["dynamic_tanh"].stock, (x, *vectors), 0.8),
    }


def report_functions(row_count: int, width: int, max_ratio: float | None = None) -> bool:
    """Prints each function's ratios, and returns whether all meet their targets."""
    rows = []
    for name, (*functions, arguments, target) in create_function_cases(row_count, width).items():
        target, results = max_ratio or target, measure_ratios(functions, arguments)
        rows.append([name, *results, target, "MISSED" * (max(results[1::2]) > target)])
    title = f"{row_count * width} elements"
    headers = [title, "stock's step, µs", "ours", "no gradient, µs", "ours", "target", ""]
    print(tabulate(rows, headers, floatfmt=".2f"), end="\n\n")
    return not any(row[-1] for row in rows)


def report_layers() -> bool:
    """Prints the mean ratio of the drop-in layers, and returns whether it is at most 1."""
    options: dict[str, Any] = {"Threshold": (1.0, 0.0), "Softmax2d": ()}
    options |= dict.fromkeys(["Softmax", "LogSoftmax", "Softmin"], (-1,))
    names = [n for n in ac.nn.__all__ if hasattr(nn, n) and n != "LinearCrossEntropyLoss"]
    rows = []
    for shape in (2, 5, 10), (2, 10, 50), (10, 10, 100):
        x = torch.randn(shape, device=DEVICE, requires_grad=True)
        targets = {
            "CrossEntropyLoss": [torch.zeros_like(x[:, 0], dtype=torch.int64)],
            "BCEWithLogitsLoss": [torch.rand_like(x)],
        }
        ratios = []
        for name in names:
            layers = [getattr(m, name)(*options.get(name, ())).to(DEVICE).eval() for m in (ac, nn)]
            ratios.append(measure_ratios(layers, (x, *targets.get(name, ())))[1::2])
        rows.append([x.numel(), *map(statistics.geometric_mean, zip(*ratios, strict=True))])
    means = [statistics.geometric_mean(row[column] for row in rows) for column in (1, 2)]
    headers = [f"{len(names)} layers, elements", "step", "no gradient"]
    print(tabulate([*rows, ["geometric mean", *means]], headers, floatfmt=".2f"))
    return max(means) <= 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--python", action="store_true", help="time calls without the C++ module")
    arguments = parser.parse_args()
    DEVICE = arguments.device
    if arguments.python:
        eager.module = None
    torch.set_num_threads(1)
    sys.exit(not all([report_functions(4, 16), report_functions(64, 512, 1.0), report_layers()]))
