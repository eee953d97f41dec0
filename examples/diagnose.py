"""Watch `ac.monitor` find vanishing gradients and dead ReLUs, and pass the networks that mend them.

python examples/diagnose.py [--plot FILE]
"""

import argparse
from collections.abc import Callable

import torch
from torch import nn

import activations_cuda as ac
from activations_cuda.diagnostics import Health

FEATURES, WIDTH, CLASSES, BATCH, STEPS = 16, 64, 4, 128, 100


def network(activation: Callable[[], nn.Module], depth: int) -> nn.Sequential:
    model = nn.Sequential()
    for level in range(1, depth + 1):
        linear = nn.Linear(FEATURES if level == 1 else WIDTH, WIDTH)
        nn.init.kaiming_normal_(linear.weight)
        model.add_module(f"linear{level}", linear)
        model.add_module(f"act{level}", activation())
    model.add_module("head", nn.Linear(WIDTH, CLASSES))
    return model


def train(
    activation: Callable[[], nn.Module],
    depth: int,
    optimizer_class: Callable[..., torch.optim.Optimizer],
    learning_rate: float,
    seed: int = 0,
) -> tuple[Health, float]:
    """Learn which of an input's first features is largest. Gives the health and the accuracy."""
    torch.manual_seed(seed)
    model = network(activation, depth)
    optimizer = optimizer_class(model.parameters(), lr=learning_rate)
    with ac.monitor(model) as health:
        for _ in range(STEPS):
            x = torch.randn(BATCH, FEATURES)
            logits, labels = model(x), x[:, :CLASSES].argmax(1)
            optimizer.zero_grad()
            ac.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
    return health, (logits.argmax(1) == labels).float().mean().item()


CASES = {
    "Ten sigmoid layers": (ac.Sigmoid, 10, torch.optim.SGD, 0.05),
    "Ten ReLU layers": (ac.ReLU, 10, torch.optim.SGD, 0.05),
    "ReLU at a high learning rate": (ac.ReLU, 3, torch.optim.Adam, 0.4),
    "Leaky ReLU at the same rate": (ac.LeakyReLU, 3, torch.optim.Adam, 0.4),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", metavar="FILE", help="draw the sigmoid network's gradients")
    args = parser.parse_args()
    for title, case in CASES.items():
        health, accuracy = train(*case)
        print(f"== {title}: {accuracy:.0%} right, where chance is {1 / CLASSES:.0%}\n{health}\n")
        if args.plot and case[0] is ac.Sigmoid:
            health.plot().savefig(args.plot, dpi=130)


if __name__ == "__main__":
    main()
