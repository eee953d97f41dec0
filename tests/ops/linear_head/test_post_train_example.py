"""examples/post_train.py runs, and its fused losses follow the stock ones."""

import re
import runpy
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers


@pytest.mark.cpu
def test_both_versions_print_the_same_falling_losses(tmp_path, capsys):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "post_train.py"))
    words = sorted({word for pair in example["PAIRS"] for word in " ".join(pair).split()})
    model = tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, words[0])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=512, num_hidden_layers=3, initializer_range=0.3, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)

    example["main"](["--model", str(tmp_path), "--device", "cpu", "--repeats", "8"])
    rows = re.findall(r"losses: (.*)", output := capsys.readouterr().out)
    losses = torch.tensor([[float(loss) for loss in row.split()] for row in rows]).view(2, 2, 3)
    torch.testing.assert_close(losses[:, 1], losses[:, 0], rtol=0, atol=1.5e-4)
    assert (losses[..., -1] < losses[..., 0]).all()

    assert "with support_ids: 1.0000 to 1.0000" in output
    assert float(re.search(r"without support_ids: (\S+)", output)[1]) < 0.9
    grpo_losses = [float(loss) for loss in re.search(r"by update: (.*)", output)[1].split()]
    assert grpo_losses[-1] < grpo_losses[0] == 0
