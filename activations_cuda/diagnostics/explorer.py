"""A self-contained page for exploring the activations. It looks numbers up and computes none."""

import json
from importlib import resources

import torch
from torch import Tensor

from ..ops.pointwise import catalog
from ..ops.pointwise.catalog import Activation
from .curves import curves, fixed

#: The page shows z within this distance of zero. It can be typed more finely than it is drawn.
_REACH, _DRAWN_STEPS, _TYPED_STEPS = 8, 20, 100


def _grid(steps_per_unit: int) -> Tensor:
    steps = _REACH * steps_per_unit
    return torch.arange(-steps, steps + 1, dtype=torch.float64, device="cpu") / steps_per_unit


def _describe(activation: Activation) -> dict[str, object]:
    drawn, typed = (
        curves(fixed(activation), _grid(steps)) for steps in (_DRAWN_STEPS, _TYPED_STEPS)
    )
    return {
        "arguments": activation.entry.defaults,
        "curves": [
            coarse._replace(samples=fine.samples)._asdict()
            for coarse, fine in zip(drawn, typed, strict=True)
        ],
    }


def page() -> str:
    """The page's HTML, with every activation of the table in it."""
    table = {name: _describe(activation) for name, activation in catalog.DEFAULTS.items()}
    numbers = {"reach": _REACH, "stepsPerUnit": _TYPED_STEPS, "activations": table}
    # Six digits are shown, and more would double the file.
    short = json.loads(json.dumps(numbers), parse_float=lambda y: float(f"{float(y):.6g}"))
    # Without a "<", nothing in the data can end the script element that holds it.
    text = json.dumps(short, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c")
    template = resources.files(__package__).joinpath("explorer.html").read_text(encoding="utf-8")
    return template.replace("{{numbers}}", text)
