"""Define TeLU, plot it, and train it beside GELU.

python examples/custom_activation.py [--plot FILE] [--steps N]
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn

import activations_cuda as ac
from activations_cuda.diagnostics import Health

FEATURE_COUNT, WIDTH, CLASS_COUNT, BATCH_SIZE = 16, 64, 4, 256


def telu(x: Tensor) -> Tensor:
    # Without the clamp, `exp` overflows float32 above 88 and the gradient is NaN.
    return x * torch.tanh(torch.exp(x.clamp(max=20)))


def draw_batch(size: int) -> tuple[Tensor, Tensor]:
    """Inputs, each labelled with the index of the largest in size of its first features."""
    x = torch.randn(size, FEATURE_COUNT)
    return x, x[:, :CLASS_COUNT].abs().argmax(1)


def train_model(create_layer: Callable[[], nn.Module], step_count: int) -> tuple[float, Health]:
    """The accuracy on new inputs after training, and the health of the activations on them."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Linear(FEATURE_COUNT, WIDTH), create_layer()),
        *(nn.Linear(WIDTH, WIDTH), create_layer()),
        nn.Linear(WIDTH, CLASS_COUNT),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(step_count):
        x, labels = draw_batch(BATCH_SIZE)
        optimizer.zero_grad()
        ac.functional.cross_entropy(model(x), labels).backward()
        optimizer.step()
    x, labels = draw_batch(4096)
    with ac.monitor(model) as health:
        logits = model(x)
        ac.functional.cross_entropy(logits, labels).backward()
    return (logits.argmax(1) == labels).float().mean().item(), health


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", metavar="FILE", help="draw both functions and their derivatives")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    if args.plot:
        ac.plot(telu, "gelu").savefig(args.plot, dpi=130)
    for name, create_layer in {"TeLU": lambda: ac.CustomActivation(telu), "GELU": ac.GELU}.items():
        accuracy, health = train_model(create_layer, args.steps)
        print(f"== {name}: {accuracy:.0%} accuracy, where chance is 25%\n{health}\n")


if __name__ == "__main__":
    main()
