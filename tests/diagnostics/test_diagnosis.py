"""The monitor names the classic failures, passes healthy networks, and reports readably."""

import json
import math
import runpy
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

import activations_cuda as ac

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "diagnose.py"))
train, CASES = EXAMPLE["train"], EXAMPLE["CASES"]


def watch(model, x):
    with ac.monitor(model) as health:
        model(x.requires_grad_()).sum().backward()
    return health


def test_gradients_vanish_through_ten_sigmoids():
    health, accuracy = train(*CASES["Ten sigmoid layers"])
    assert accuracy < 0.4 and health.troubles["act1"] == "vanishing"
    assert set(health.troubles.values()) == {"vanishing"} and "act10" not in health.troubles
    assert "vanishing: " in str(health) and "residual" in str(health)
    (panel,) = health.plot().axes
    assert list(panel.lines[0].get_xdata()) == [layer.gradient_norm for layer in health.layers]
    assert [text.get_text() for text in panel.texts] == list(health.troubles.values())


def test_high_learning_rate_is_reported_as_dead_relus():
    health, accuracy = train(*CASES["ReLU at a high learning rate"])
    second = health.layers[1]
    assert accuracy < 0.5 and second.trouble == "dead" and second.dead < 0.1
    assert "leaky_relu" in str(health)


@pytest.mark.parametrize(
    "case",
    [
        CASES["Ten ReLU layers"],
        CASES["Leaky ReLU at the same rate"],
        (nn.ELU, 3, torch.optim.Adam, 0.1),
        (nn.Tanh, 3, torch.optim.SGD, 0.05),
        (nn.ReLU6, 3, torch.optim.SGD, 0.05),
    ],
    ids=lambda case: case[0].__name__,
)
def test_converging_network_reports_no_problem(case):
    health, accuracy = train(*case)
    assert accuracy > 0.5 and health.troubles == {} and str(health).endswith("No trouble found.")


def test_saturation_is_reported_for_hidden_layers_only():
    model = nn.Sequential(nn.Tanh(), nn.Linear(8, 1), nn.Sigmoid())
    nn.init.constant_(model[1].bias, 9)
    health = watch(model, 20 * torch.randn(64, 8))
    assert health.layers[1].saturated == 1 and health.troubles == {"0": "saturated"}


def test_small_sample_is_not_reported_dead():
    health = watch(nn.ReLU(), -torch.ones(2, 8))
    assert health.layers[0].dead == 1 and health.troubles == {}


def test_non_finite_inputs_are_counted_and_are_not_dead():
    health = watch(nn.ReLU(), torch.tensor([[math.nan, math.inf, -math.inf, 1]]))
    (layer,) = health.layers
    assert (layer.nonfinite, layer.dead, layer.saturated) == (0.75, 0, 0)
    assert layer.trouble == "non-finite"


def test_gradient_overflow_is_reported_only_if_persistent():
    model, x = nn.ReLU(), torch.ones(1, 4, requires_grad=True)
    with ac.monitor(model) as health:
        for scale in (math.inf, 1, 3):
            model(x).sum().mul(scale).backward()
        assert health.troubles == {} and health.layers[0].gradient_norm == 4
        health.reset()
        model(x).sum().mul(math.nan).backward()
    assert health.troubles == {"ReLU": "non-finite"} and "nan" in str(health)


def test_the_dictionary_is_flat_and_plain():
    health = watch(nn.Sequential(OrderedDict(act=nn.ReLU())), torch.tensor([[1.0, -1.0]]))
    assert json.loads(json.dumps(health.to_dict())) == {
        "dead/act": 0.5,
        "dead_lately/act": 0.5,
        "saturated/act": 0.5,
        "nonfinite/act": 0,
        "gradient_norm/act": 1,
        "nonfinite_gradients/act": 0,
    }


def test_layer_names_stay_text():
    names = [r"$\nonsense{0}$", "two\nlines\x1b[31m"]
    health = watch(nn.Sequential(OrderedDict((n, nn.ReLU()) for n in names)), -torch.ones(1, 2))
    assert names[0] in str(health) and r"two\nlines\x1b[31m" in str(health)
    figure = health.plot()
    figure.canvas.draw()
    assert figure.axes[0].get_yticklabels()[0].get_text() == names[0]
    assert figure.axes[0].texts[0].get_text() == "zero gradient"


def test_reports_say_when_there_is_nothing_to_show():
    model = nn.ReLU()
    with ac.monitor(model) as health:
        assert str(health).startswith("No activation layer has run") and health.to_dict() == {}
        model(torch.ones(3))
    assert "gradient_norm/ReLU" not in health.to_dict()
    with pytest.raises(RuntimeError, match="call backward"):
        health.plot()
