"""The private names of torch: all are there, and losing one would cost only speed."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import activations_cuda as ac
from activations_cuda.dispatch import torch_private

pytestmark = pytest.mark.cpu


def test_this_torch_has_every_name():
    assert torch_private.MISSING == []


def test_dynamo_marks_constant_results_as_we_do():
    theirs = torch.compiler.assume_constant_result(lambda: None)
    assert vars(torch_private.assume_constant_result(lambda: None)) == vars(theirs)


def find_private_names(path):
    """The private attributes that a module reads, other than those that the package defines."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
            yield from [*node.module.split("."), *[alias.name for alias in node.names]]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            yield str(getattr(node.args[1], "value", ""))


def test_only_torch_private_modules_use_private_names():
    paths = list(Path(ac.__file__).parent.rglob("*.py"))
    source = "".join(path.read_text() for path in paths if path.name != "torch_private.py")
    own_names = set(re.findall(r"(?:def |class |^ +|self\.)(_\w+)(?:\(|:| =|,)", source, re.M))
    own_names |= {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}  # NamedTuple's.
    uses = [
        f"{path.name}: {name}"
        for path in paths
        if path.name != "torch_private.py"
        for name in find_private_names(path)
        if re.match("_[a-zA-Z]", name) and name not in own_names
    ]
    assert uses == []


def test_results_are_correct_without_the_private_names():
    script = Path(__file__).with_name("hide_private_names.py")
    environment = os.environ | {"PYTHONPATH": str(Path(ac.__file__).parents[1])}
    subprocess.run([sys.executable, script], env=environment, check=True)
