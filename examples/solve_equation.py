"""Solves u'' = -u, with u(0) = 0 and u'(0) = 1, by training a network on the equation itself.

The loss holds the network's second derivative, so training needs its activation's third. The same
network is trained with PyTorch's SiLU and with ours, and both should come out near sin(x).
"""

import argparse
import math
import time

import torch
from torch import Tensor, nn

import activations_cuda as ac


def slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def solve(activation: type[nn.Module], points: int, steps: int, device: str) -> tuple[float, float]:
    """The largest error of the solution, and the seconds that a step took."""
    torch.manual_seed(0)
    layers = [nn.Linear(1, 64), activation(), nn.Linear(64, 64), activation(), nn.Linear(64, 1)]
    network = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    x = torch.linspace(0, math.pi, points, device=device)[:, None].requires_grad_()
    start = time.perf_counter()
    for _ in range(steps):
        u = network(x)
        du = slope(u, x)
        loss = (slope(du, x) + u).square().mean() + u[0].square() + (du[0] - 1).square()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    error = (network(x) - x.sin()).abs().max().item()
    return error, (time.perf_counter() - start) / steps


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=8192)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(argv)
    errors = []
    for name, activation in {"nn.SiLU": nn.SiLU, "ac.SiLU": ac.SiLU}.items():
        error, seconds = solve(activation, arguments.points, arguments.steps, arguments.device)
        print(f"{name}: largest error {error:.1e}, {1000 * seconds:.1f} ms a step")
        errors.append(error)
    return errors


if __name__ == "__main__":
    main()
