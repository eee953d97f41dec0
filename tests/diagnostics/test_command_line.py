"""`python -m activations_cuda`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import activations_cuda as ac
from activations_cuda.__main__ import main
from activations_cuda.dispatch import native


def test_the_default_command_is_info_and_imports_no_matplotlib():
    command = [sys.executable, "-X", "importtime", "-m", "activations_cuda"]
    done = subprocess.run(
        command, cwd=Path(ac.__file__).parents[1], capture_output=True, text=True, check=True
    )
    assert torch.__version__ in done.stdout
    assert re.search(r"^cpu \(.+\): served by \w+$", done.stdout, re.MULTILINE)
    assert "activations_cuda.diagnostics" in done.stderr and "matplotlib" not in done.stderr


def test_info_lists_the_selected_backend_and_unavailable_reasons(monkeypatch, capsys):
    monkeypatch.setenv("ACTIVATIONS_CUDA_BACKEND", "reference")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(
        native, "get_unavailable_reason", lambda device: "the library was not built"
    )
    main(["info"])
    text = capsys.readouterr().out
    assert "ACTIVATIONS_CUDA_BACKEND=reference" in text and "served by reference" in text
    assert re.search(r"native +unavailable: the library was not built", text)
    assert re.search(r"triton +unavailable: .*TRITON_INTERPRET", text)


@pytest.mark.parametrize(
    ("name", "options", "signature"),
    [
        ("curves.png", ["relu", "elu", "--span", "-2", "2"], b"\x89PNG"),
        ("errors.svg", ["gelu", "--error", "bfloat16"], b"<?xml"),
    ],
)
def test_plot_writes_the_format_of_its_suffix(name, options, signature, tmp_path):
    main(["plot", *options, "-o", str(tmp_path / name)])
    assert (tmp_path / name).read_bytes().startswith(signature)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plot", "rleu"], "'rleu'"),
        (["plot", "relu", "-o", "picture.xyz"], "'xyz'"),
        (["explore", "-o", "absent/page.html"], "absent"),
    ],
)
def test_invalid_argument_prints_one_line_and_writes_no_file(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())
