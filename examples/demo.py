"""Train a network on handwritten digits with stock layers and with ours, then compare the two."""

import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tabulate import tabulate
from torch import Tensor, nn

sys.path.append(str(Path(__file__).resolve().parent.parent))

import activations_cuda as ac
from benchmarks.case import Case
from benchmarks.harness import measure
from benchmarks.operations import OPERATIONS
from benchmarks.record import describe_machine
from benchmarks.report import format_seconds
from benchmarks.rivals import RIVALS
from benchmarks.timing import configure_allocator

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPE = (16384 if DEVICE == "cuda" else 1024, 1024)
ACTIVATIONS = ("sigmoid", "tanh", "relu", "leaky_relu", "elu", "gelu", "gelu_tanh", "silu", "mish")


def measure_digits_accuracy(layers: ModuleType) -> float:
    """Test accuracy of a network built from `layers`: either `torch.nn` or `activations_cuda`."""
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images.astype("float32") / 16, labels, random_state=0, stratify=labels)
    train_x, test_x, train_y, test_y = (torch.tensor(part, device=DEVICE) for part in parts)

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(64, 128), layers.GELU(), nn.Linear(128, 128), layers.SiLU(), nn.Linear(128, 10)
    ).to(DEVICE)
    loss = layers.CrossEntropyLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(30):
        for batch in torch.randperm(len(train_x)).split(64):
            optimizer.zero_grad()
            loss(model(train_x[batch]), train_y[batch]).backward()
            optimizer.step()
    return (model(test_x).argmax(1) == test_y).float().mean().item()


def compute_derivatives(
    function: Callable[[Tensor], Tensor], x: Tensor, order: int
) -> list[Tensor]:
    """The function's value at `x`, and its derivatives up to `order`."""
    x = x.detach().requires_grad_()
    results = [function(x)]
    for remaining in reversed(range(order)):
        total = results[-1].sum() + 0 * x.sum()  # Stays in the graph when a derivative is constant.
        results += torch.autograd.grad(total, x, create_graph=remaining > 0)
    return [tensor.detach().double() for tensor in results]


def measure_worst_error(name: str, function: Callable[[Tensor], Tensor]) -> float:
    """The worst float32 error of value and gradient, in units of `eps * (|f| + |x f'|)`."""
    x = torch.linspace(-10, 10, 100_000, device=DEVICE)
    with ac.use_backend("reference"):
        exact = compute_derivatives(OPERATIONS[name].ours, x.double(), 2)
    worst = 0.0
    for order, actual in enumerate(compute_derivatives(function, x, 1)):
        unit = torch.finfo(x.dtype).eps * (exact[order].abs() + (x * exact[order + 1]).abs())
        worst = max(worst, ((actual - exact[order]).abs() / (unit + 1e-35)).max().item())
    return worst


def compare_activation(name: str) -> list[str]:
    case = Case(name, SHAPE, threads=torch.get_num_threads(), device=DEVICE)
    result = measure("demo", case, {"ours": RIVALS["ours"]}, budget=0.2)
    if result.rejected:
        sys.exit(f"{case} failed its check: {result.rejected}")
    operation = OPERATIONS[name]
    return [
        name,
        *(format_seconds(result.seconds(rival)) for rival in ("eager", "ours")),
        f"{result.speedup('eager'):.1f}x",
        *(f"{measure_worst_error(name, f):,.1f}" for f in (operation.stock, operation.ours)),
    ]


def main() -> None:
    print(describe_machine(DEVICE, torch.get_num_threads()))
    print("\nTest accuracy on scikit-learn's digits, from the same seed:")
    for layers in (nn, ac):
        print(f"  {layers.__name__:<17}{measure_digits_accuracy(layers):.2%}")

    if DEVICE == "cpu":
        configure_allocator()
    print(f"\nForward plus backward on {SHAPE[0]} x {SHAPE[1]} float32:\n")
    headers = ["activation", "PyTorch", "ours", "speed-up", "PyTorch's error", "our error"]
    rows = [compare_activation(name) for name in ACTIVATIONS]
    print(tabulate(rows, headers, disable_numparse=True, colalign=["left"] + ["right"] * 5))
    print(
        "\nErrors are the worst of value and gradient on [-10, 10], against float64. One unit is"
        "\nabout the last digit of a float32 result, plus what the last digit of the input moves."
    )


if __name__ == "__main__":
    main()
