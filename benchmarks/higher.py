"""Higher derivatives and torch.func, against stock PyTorch: `python benchmarks/higher.py`.

Rivals are timed in turn, and each figure is stock's best time over ours. The exit status says
whether every target was met.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import activations_cuda as ac
import activations_cuda.functional as AF

Function = Callable[[Tensor], Tensor]
#: A name, a step given `AF` or `F`, and the least speed-up that it should reach.
Case = tuple[str, Callable[[Any], Callable[[], object]], float]

SMOOTH = ("sigmoid", "tanh", "gelu", "silu", "softplus", "mish", "elu")


def function(name: str, namespace: Any, target: Tensor) -> Function:
    if name.endswith("softmax"):
        return partial(getattr(namespace, name), dim=-1)
    if name == "cross_entropy":
        return partial(namespace.cross_entropy, target=target)
    if name == "prelu":
        return partial(namespace.prelu, weight=torch.full((1,), 0.25, device=target.device))
    if name == "swiglu" and namespace is F:
        return lambda x: F.silu(x) * x
    return (lambda x: AF.swiglu(x, x)) if name == "swiglu" else getattr(namespace, name)


def make_double_backward_step(f: Function, x: Tensor) -> Callable[[], object]:
    x = x.detach().requires_grad_()
    dy, ddx = torch.randn_like(f(x)).requires_grad_(), torch.randn_like(x)

    def step() -> object:
        (dx,) = torch.autograd.grad(f(x), x, dy, create_graph=True)
        return torch.autograd.grad(dx, (x, dy), ddx)

    return step


def make_physics_step(layer: type[nn.Module], device: str) -> Callable[[], object]:
    """A training step of a 4 x 64 network on 8192 points, with a loss on its second derivative."""
    torch.manual_seed(0)
    widths = [(1, 64), (64, 64), (64, 64), (64, 64)]
    hidden = [module for sizes in widths for module in (nn.Linear(*sizes), layer())]
    network = nn.Sequential(*hidden, nn.Linear(64, 1)).to(device)
    optimizer = torch.optim.Adam(network.parameters())
    x = torch.rand(8192, 1, device=device, requires_grad=True)

    def step() -> None:
        u = network(x)
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        optimizer.zero_grad()
        (curvature + u).square().mean().backward()
        optimizer.step()

    return step


def make_transform_step(transform: str, f: Function, x: Tensor) -> Callable[[], object]:
    """The Jacobians and Hessians are with respect to four numbers that shift the input."""
    tangent, shift, ones = torch.randn_like(x), x.new_zeros(4), torch.ones_like(f(x))
    leaf = x.detach().requires_grad_()

    def shifted(shift: Tensor) -> Tensor:
        return f(x + shift.repeat(x.shape[1] // 4))

    def forward_mode() -> object:
        with forward_ad.dual_level():
            return f(forward_ad.make_dual(x, tangent))

    batch, upstreams = torch.stack([x, tangent]), torch.stack([ones, ones])
    return {
        "vmap": partial(vmap(f), batch),
        "grad": partial(grad(lambda x: f(x).sum()), x),
        "jvp": partial(jvp, f, (x,), (tangent,)),
        "jacrev": partial(jacrev(lambda s: shifted(s).expand_as(x)[:4].sum(1)), shift),
        "jacfwd": partial(jacfwd(shifted), shift),
        "hessian": partial(hessian(lambda s: shifted(s).sum()), shift),
        "forward AD": forward_mode,
        "batched gradients": lambda: torch.autograd.grad(
            f(leaf), leaf, upstreams, is_grads_batched=True
        ),
    }[transform]


TRANSFORMS = (
    "vmap",
    "grad",
    "jvp",
    "jacrev",
    "jacfwd",
    "hessian",
    "forward AD",
    "batched gradients",
)


def list_cases(x: Tensor) -> Iterator[Case]:
    target = torch.randint(x.shape[1], x.shape[:1], device=x.device)
    others = ("softmax", "log_softmax", "cross_entropy", "swiglu", "prelu", "relu", "leaky_relu")
    for name in (*SMOOTH, *others):
        yield (
            f"double backward: {name}",
            lambda m, name=name: make_double_backward_step(function(name, m, target), x),
            2 if name in SMOOTH else 1,
        )
    for layer, target_speedup in {"SiLU": 1.4, "GELU": 1.4, "Tanh": 1.1}.items():
        yield (
            f"training step: {layer}",
            lambda m, layer=layer: make_physics_step(
                getattr(ac if m is AF else nn, layer), str(x.device)
            ),
            target_speedup,
        )
    for transform in TRANSFORMS:
        for name in ("tanh", "gelu", "silu", "softplus", "softmax", "cross_entropy"):
            yield (
                f"{transform}: {name}",
                lambda m, t=transform, name=name: make_transform_step(
                    t, function(name, m, target), x
                ),
                0.9,
            )


def measure_speedup(ours: Callable[[], object], stock: Callable[[], object], rounds: int) -> float:
    best = [float("inf")] * 2
    for _ in range(rounds):
        for index, step in enumerate((ours, stock)):
            start = time.perf_counter()
            step()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            best[index] = min(best[index], time.perf_counter() - start)
    return best[1] / best[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rows", type=int, nargs="+", default=[256, 2048], help="of 1024 elements")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("-k", default="", help="only cases whose name holds this text")
    arguments = parser.parse_args()
    results: dict[tuple[str, float], list[float]] = {}
    for rows in arguments.rows:
        for name, make, target_speedup in list_cases(
            torch.randn(rows, 1024, device=arguments.device)
        ):
            if arguments.k in name:
                speedups = measure_speedup(make(AF), make(F), arguments.rounds)
                results.setdefault((name, target_speedup), []).append(speedups)
    for transform in TRANSFORMS:
        if gradients := [r for (name, _), r in results.items() if name.startswith(f"{transform}:")]:
            means = [statistics.geometric_mean(column) for column in zip(*gradients, strict=True)]
            results[f"mean of {transform}", 1.3] = means
    table = [
        [name, *speedups, target_speedup, "met" if min(speedups) >= target_speedup else "MISSED"]
        for (name, target_speedup), speedups in results.items()
    ]
    sizes = [f"{rows}K" for rows in arguments.rows]
    print(tabulate(table, ["case", *sizes, "target", ""], floatfmt=".2f"))
    return any(row[-1] == "MISSED" for row in table)


if __name__ == "__main__":
    sys.exit(main())
