"""Every Python block of the documentation runs, and the reference pages leave nothing out."""

import re
import textwrap
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

import activations_cuda as ac
from activations_cuda.ops.pointwise import catalog

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("README.md"), *ROOT.glob("CONTRIBUTING.md"), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```python *\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(read(p))], ids=lambda p: p.name)
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    text, namespace = read(page), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        # Padded, so that a traceback gives the line of the page.
        source = "\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1])
        exec(compile(source, str(page), "exec"), namespace)
    pyplot.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_local_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", read(page), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_everything_public():
    named = set(re.findall(r"`(?:ac\.|AF\.|activations_cuda\.)?(\w+)", read("docs/api.md")))
    assert {*ac.__all__, *ac.functional.__all__} - named == set()


@pytest.mark.parametrize("name", catalog.TABLE)
def test_the_guide_says_what_each_activation_saves(name):
    row = rf"^\| `{name}` \|.*\| {catalog.TABLE[name].saves}\b[^|]*\|$"
    assert re.search(row, read("docs/choosing.md"), re.MULTILINE)
