"""The reference backend's speed, as a multiple of stock's: `python benchmarks/reference.py`.

It times the forward and backward of each pointwise function on 1M elements, interleaved with stock.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial

import torch
from small_calls import measure_best_times
from tabulate import tabulate
from torch import Tensor

import activations_cuda as ac
from activations_cuda.ops.pointwise.catalog import DEFAULTS
from activations_cuda.ops.pointwise.functional import apply_activation

MIN_MEAN_SPEED, MIN_SPEED = 0.5, 0.3


def run_step(function: Callable[[Tensor], Tensor], x: Tensor, dy: Tensor) -> None:
    torch.autograd.grad(function(x), x, dy)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32")
    dtype = getattr(torch, parser.parse_args().dtype)
    torch.set_num_threads(1)
    x, dy = torch.randn(2, 2**20, dtype=dtype)
    x.requires_grad_()
    rows = []
    for name, activation in DEFAULTS.items():
        if name in ("step", "prelu"):  # Stock's `step` has no gradient, and PReLU is parametric.
            continue
        functions = [
            lambda x, a=activation: a.entry.stock(x, *a.arguments),
            partial(apply_activation, activation=activation),
        ]
        with ac.use_backend("reference"):
            steps = measure_best_times([partial(run_step, f, x, dy) for f in functions], 1, 7)
            forwards = measure_best_times([partial(f, x.detach()) for f in functions], 1, 7)
        rows.append([name, steps[0] / 1000, steps[0] / steps[1], forwards[0] / forwards[1]])
    speeds = [[row[column] for row in rows] for column in (2, 3)]
    means = [statistics.geometric_mean(column) for column in speeds]
    headers = ["function", "stock's step, ms", "our speed", "without gradients"]
    print(tabulate([*rows, ["geometric mean", None, *means]], headers, floatfmt=".2f"))
    return min(means) < MIN_MEAN_SPEED or min(map(min, speeds)) < MIN_SPEED


if __name__ == "__main__":
    sys.exit(main())
