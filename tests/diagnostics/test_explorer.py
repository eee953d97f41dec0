"""The explorer page, in headless Chromium with the network off."""

import math
import os
import shutil

import pytest
import torch
from harness.activations import BY_NAME
from playwright.sync_api import expect, sync_playwright

import activations_cuda.functional as AF
from activations_cuda.__main__ import main
from activations_cuda.ops.pointwise import catalog

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    path = tmp_path_factory.mktemp("explorer") / "page.html"
    main(["explore", "-o", str(path)])
    return path.as_uri()


@pytest.fixture(scope="module")
def browser():
    root = hasattr(os, "geteuid") and os.geteuid() == 0  # Root cannot start the sandbox.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM,
            chromium_sandbox=not root,
            args=["--disable-gpu", "--disable-quic", "--disable-background-networking"],
        )


@pytest.fixture
def page(browser, address):
    """The page, which must fetch nothing else and raise no error."""
    page = browser.new_page(offline=True, viewport={"width": 1000, "height": 700})
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.goto(address)
    yield page
    page.close()
    assert set(requests) == {address} and errors == []


def shown(page):
    """z, as both captions give it, the value and the derivative."""
    (place,) = set(page.locator(".place").all_text_contents())
    return [float(text) for text in (place, *page.locator("output").all_text_contents())]


def test_the_keyboard_alone_picks_an_activation_and_moves_z(page):
    assert shown(page) == pytest.approx([1, 0.731059, 0.196612])
    for key in ("Tab", "ArrowDown", "Tab", "Tab", "ArrowLeft"):
        page.keyboard.press(key)
    assert shown(page) == pytest.approx([0.99, math.tanh(0.99), math.cosh(0.99) ** -2], rel=1e-5)
    page.keyboard.press("End")
    assert shown(page) == pytest.approx([8, math.tanh(8), math.cosh(8) ** -2], rel=1e-5)


@pytest.mark.parametrize(
    ("typed", "z"), [("0", 0), ("-2", -2), ("0.33", 0.33), ("0.337", 0.34), ("99", 8), ("-", 1)]
)
def test_z_can_be_typed(page, typed, z):
    field = page.get_by_label("z", exact=True)
    field.select_text()
    field.press_sequentially(typed)
    assert shown(page)[:2] == pytest.approx([z, 1 / (1 + math.exp(-z))], rel=1e-5)
    field.press("Enter")
    field.blur()
    assert float(field.input_value()) == float(page.get_by_label("Slide z").input_value()) == z


def test_going_back_to_the_page_draws_what_the_controls_say(page):
    page.get_by_label("Activation").select_option("relu")
    page.get_by_label("z", exact=True).fill("3")
    page.goto("about:blank")
    page.go_back()
    expect(page.get_by_label("Activation")).to_have_value("relu")
    expect(page.locator("output")).to_have_text(["3", "1"])


def test_the_arguments_are_shown(page):
    for name, text in {"softplus": "beta=1, threshold=20", "relu": "no arguments"}.items():
        page.get_by_label("Activation").select_option(name)
        expect(page.locator("#arguments")).to_have_text(text)


def test_every_activation_shows_the_numbers_of_the_library(page):
    assert page.locator("option").all_text_contents() == list(catalog.TABLE)
    page.get_by_label("z", exact=True).fill("-0.65")
    z = torch.tensor(-0.65, dtype=torch.float64)
    for name, entry in catalog.TABLE.items():
        page.get_by_label("Activation").select_option(name)
        value = entry.stock(z, *entry.defaults.values())
        slope = AF.derivative(z, BY_NAME[name].given)
        assert shown(page) == pytest.approx([-0.65, value.item(), slope.item()], rel=1e-5), name


def test_the_point_lies_on_both_curves_and_a_jump_is_a_gap(page):
    page.get_by_label("Activation").select_option("hardswish")
    page.get_by_label("z", exact=True).fill("-2")
    for chart, pieces in zip(page.locator("svg").all(), (1, 3), strict=True):
        point = chart.locator(".point")
        place = f"{point.get_attribute('cx')},{point.get_attribute('cy')}"
        lines = [line.get_attribute("points") for line in chart.locator("polyline").all()]
        assert len(lines) == pieces and any(place in line for line in lines)


def test_a_narrow_screen_stacks_the_charts_and_does_not_scroll_sideways(page):
    left, right = [chart.bounding_box() for chart in page.locator("svg").all()]
    assert left["y"] == right["y"]
    page.set_viewport_size({"width": 320, "height": 640})
    upper, lower = [chart.bounding_box() for chart in page.locator("svg").all()]
    assert upper["y"] + upper["height"] <= lower["y"] and upper["width"] > 260
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_number_with_an_exponent_stays_on_one_line_at_320_pixels(page):
    page.set_viewport_size({"width": 320, "height": 640})
    page.get_by_label("Activation").select_option("gelu")
    page.get_by_label("z", exact=True).fill("-7.99")
    for output in page.locator("output").all():
        assert "e-" in output.text_content()
        assert output.evaluate("output => output.getClientRects().length") == 1
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_clamped_z_shows_a_hint(page):
    field, hint = page.get_by_label("z", exact=True), page.get_by_role("status").first
    field.fill("99")
    field.blur()
    expect(hint).to_contain_text("z is limited")
    field.fill("8")
    expect(hint).to_be_empty()


@pytest.mark.parametrize("width", [320, 560, 1000])
def test_controls_and_charts_do_not_move_with_the_activation(page, width):
    page.set_viewport_size({"width": width, "height": 640})
    page.get_by_label("z", exact=True).fill("-7.99")
    layouts = page.evaluate("""() => [...picker.options].map((option) => {
      picker.value = option.value;
      update();
      const elements = [...document.querySelectorAll("select, input, svg")];
      return JSON.stringify(elements.map((element) => element.getBoundingClientRect()));
    })""")
    assert len(set(layouts)) == 1
