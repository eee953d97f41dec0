"""`ac.plot` draws what the library computes."""

import math
import sys

import numpy as np
import pytest
import torch

import activations_cuda as ac
from activations_cuda.diagnostics.curves import curves, fixed
from activations_cuda.ops.pointwise import catalog


def lines(panel):
    return {line.get_label(): line for line in panel.lines if line.get_label()[0] != "_"}


def test_the_default_is_seven_functions_beside_their_derivatives():
    left, right = ac.plot().axes
    names = ["sigmoid", "tanh", "relu", "leaky_relu", "elu", "gelu", "silu"]
    assert list(lines(left)) == list(lines(right)) == names
    assert left.get_shared_x_axes().joined(left, right)
    z, y = lines(left)["tanh"].get_data()
    np.testing.assert_allclose(y, np.tanh(z), atol=1e-14)
    z, y = lines(right)["tanh"].get_data()
    np.testing.assert_allclose(y, np.cosh(z) ** -2.0, atol=1e-14)


def test_no_two_curves_differ_by_colour_alone():
    drawn = lines(ac.plot(*catalog.TABLE).axes[0]).values()
    assert len({(line.get_linestyle(), line.get_marker()) for line in drawn}) == len(catalog.TABLE)


#: Where the value jumps, and where the derivative does. The other activations have no jump.
JUMPS = {
    "step": ([0], []),
    **dict.fromkeys(["relu", "leaky_relu", "prelu", "selu"], ([], [0])),
    **dict.fromkeys(["hardsigmoid", "hardswish"], ([], [-3, 3])),
    "relu6": ([], [0, 6]),
    "hardtanh": ([], [-1, 1]),
    "threshold": ([1], [1]),
    "hardshrink": ([-0.5, 0.5], [-0.5, 0.5]),
    "softshrink": ([], [-0.5, 0.5]),
}


@pytest.mark.parametrize("name", catalog.TABLE)
def test_jumps_are_found_between_grid_points_and_nowhere_else(name):
    actual = curves(fixed(catalog.bind(name)), torch.linspace(-7.3, 7.1, 50, dtype=torch.float64))
    assert tuple([z for z, _ in curve.filled] for curve in actual) == JUMPS.get(name, ([], []))


def test_a_jump_is_a_gap_with_a_hollow_and_a_filled_end():
    right = ac.plot("relu").axes[1]
    assert set(np.nan_to_num(np.diff(lines(right)["relu"].get_ydata()))) == {0}
    ends = {tuple(dot.get_offsets()[0]): dot.get_facecolor().min() for dot in right.collections}
    assert ends[0, 1] == 1 and ends[0, 0] < 1


@pytest.mark.parametrize("layer", [ac.LeakyReLU(0.25), torch.nn.LeakyReLU(0.25, inplace=True)])
def test_plot_uses_the_arguments_of_a_layer(layer):
    line = lines(ac.plot(layer, span=(-8, 1)).axes[0])["leaky_relu(negative_slope=0.25)"]
    assert tuple(line.get_xydata()[0]) == (-8, -2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_error_plot_shows_pytorch_losing_the_tail_of_tanh(dtype, device):
    with torch.no_grad():
        drawn = lines(ac.plot("tanh", error=dtype, device=device).axes[1])
    assert max(drawn["activations_cuda"].get_ydata()) < max(2e-5, torch.finfo(dtype).eps)
    assert max(drawn["PyTorch"].get_ydata()) > 0.9


def test_zero_error_is_drawn_at_the_axis_minimum():
    for panel in ac.plot("step", error=torch.float32).axes:
        for who in ("activations_cuda", "PyTorch"):
            assert panel.get_ylim()[0] < max(lines(panel)[who].get_ydata()) < 2**-24


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (["rleu"], {}, ValueError, "'rleu'"),
        ([torch.nn.Softmax(-1)], {}, ValueError, "must be elementwise.*Softmax"),
        ([3], {}, TypeError, "got 3"),
        ([], {"span": (1, 1)}, ValueError, r"span .* \(1, 1\)"),
        ([], {"span": (0, math.inf)}, ValueError, "span .*inf"),
        ([], {"error": torch.float64}, ValueError, "error .* got torch.float64"),
    ],
)
def test_bad_arguments_are_named(arguments, options, error, message):
    with pytest.raises(error, match=message):
        ac.plot(*arguments, **options)


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"activations_cuda\[plot\]"):
        ac.plot()


def test_a_learned_activation_is_drawn_by_name_or_with_its_layers_parameters():
    left, right = ac.plot("xielu", "dynamic_tanh", ac.Snake(3, alpha=2.0)).axes
    z, y = lines(left)["snake(alpha=2, beta=2)"].get_data()
    z = torch.tensor(z)
    torch.testing.assert_close(torch.tensor(y), z + (2 * z).sin() ** 2 / 2)
    assert len(lines(right)) == 3
    assert len(ac.plot("snake", error=torch.float32).axes) == 2
