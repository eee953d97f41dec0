"""The fine-tuning example and the whole-model benchmark run, and memory is really saved."""

import re
import runpy
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from architectures import VOCABULARY, create_causal_model

from benchmarks import models

ROOT = Path(__file__).parent.parent.parent


@pytest.fixture
def finetune(tmp_path):
    """Runs the example on a tiny model in a directory."""
    words = {f"w{index}": index for index in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    create_causal_model("llama").save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text(" ".join([*words] * 3))
    main = runpy.run_path(ROOT / "examples" / "finetune.py")["main"]
    common = [str(tmp_path / "text.txt"), "--model", str(tmp_path), "--device", "cpu"]
    return lambda *options: main([*common, *options])


def test_finetune_prints_two_equal_falling_curves(finetune, capsys):
    finetune("--tokens", "128", "--steps", "5", "--learning-rate", "0.01")
    output = capsys.readouterr().out
    rows = re.findall(r"^ +\d +(\S+) +(\S+) +\S+ +\S+$", output, re.MULTILINE)
    stock, ours = torch.tensor([[float(loss) for loss in row] for row in rows]).T
    assert len(stock) == 5 and stock[-1] < stock[0]
    torch.testing.assert_close(ours, stock, rtol=0, atol=1.5e-4)  # They print with four decimals.
    assert "Median step" in output and "Peak memory" in output


def test_finetune_refuses_a_short_text(finetune, capsys):
    with pytest.raises(SystemExit):
        finetune("--tokens", "500")
    assert "has 201 tokens, fewer than --tokens 500" in capsys.readouterr().err


def test_mobilenet_meets_its_memory_target_in_the_benchmark(capsys):
    models.main(["--quick", "--memory-only", "--model", "mobilenet-v2", "--dtype", "float32"])
    cells = capsys.readouterr().out.splitlines()[-1].split("|")[1:-1]
    share = float(dict(zip(models.COLUMNS, cells, strict=True))["share"])
    assert share <= models.WORKLOADS["mobilenet-v2"].target


@pytest.mark.slow
def test_the_benchmark_times_a_language_model_in_every_mode(capsys):
    models.main(["--quick", "--model", "smollm2-135m", "--dtype", "float32", "--seconds", "0"])
    rows = re.findall(r"^\| smollm2-135m \| (\w+) .* [\d.]+x ", capsys.readouterr().out, re.M)
    assert tuple(dict.fromkeys(rows)) == models.MODES
