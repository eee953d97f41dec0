"""Fine-tune a pretrained language model on a text file, stock and converted, and compare.

    python examples/finetune.py book.txt
    python examples/finetune.py book.txt --model path/to/directory --tokens 1024 --steps 50

Both runs start from the same weights and see the same batches.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import Tensor, nn

sys.path.append(str(Path(__file__).resolve().parent.parent))

import activations_cuda as ac
from benchmarks.case import Figures
from benchmarks.memory import recording_peak


class Run(NamedTuple):
    losses: list[float]
    seconds: list[float]
    peak_bytes: int


def train(model: nn.Module, batches: Tensor, options: argparse.Namespace) -> Run:
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)

    def find_gradients(batch: Tensor) -> Tensor:
        optimizer.zero_grad(set_to_none=False)
        with torch.autocast(options.device, torch.bfloat16, enabled=options.bfloat16):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        return loss

    torch.manual_seed(0)
    model.train()
    losses, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        loss = find_gradients(batch)
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    # Measured apart from the timed steps, once the gradients and the optimiser's state exist.
    figures = Figures()
    with recording_peak(figures, options.device):
        find_gradients(batches[0])
    return Run(losses, seconds, figures.peak_bytes)


def draw_batches(ids: Tensor, options: argparse.Namespace) -> Tensor:
    """Windows of the text, at random, as `[steps, batch, tokens]`."""
    windows = ids.unfold(0, options.tokens, 1)
    generator = torch.Generator().manual_seed(0)
    return windows[torch.randint(len(windows), (options.steps, options.batch), generator=generator)]


def show(stock: Run, ours: Run) -> None:
    print(f"\n{'step':>4}  {'stock loss':>10}  {'converted':>10}  {'stock s':>8}  {'converted':>9}")
    rows = zip(stock.losses, ours.losses, stock.seconds, ours.seconds, strict=True)
    for index, row in enumerate(rows, 1):
        print("{:4}  {:10.4f}  {:10.4f}  {:8.2f}  {:9.2f}".format(index, *row))
    before, after = (statistics.median(run.seconds) for run in (stock, ours))
    print(f"\nMedian step: {before:.2f} s stock, {after:.2f} s converted")
    before, after = (run.peak_bytes / 2**20 for run in (stock, ours))
    print(f"Peak memory: {before:.0f} MiB stock, {after:.0f} MiB converted ({after / before:.0%})")
    print("That is beyond the weights, their gradients and the optimiser's state.")


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 text file")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a directory")
    add("--steps", type=int, default=10)
    add("--batch", type=int, default=2, help="sequences in a step")
    add("--tokens", type=int, default=512, help="tokens in a sequence")
    add("--learning-rate", type=float, default=1e-4)
    add("--bfloat16", action="store_true", help="train under autocast")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if min(options.steps, options.batch, options.tokens - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --tokens at least 2")
    try:
        text = options.text.read_text(encoding="utf-8")
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(ids) < options.tokens:
        parser.error(f"{options.text} has {len(ids)} tokens, fewer than --tokens {options.tokens}")
    batches = draw_batches(ids, options).to(options.device)

    runs = []
    for converted in (False, True):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32
        )
        model.to(options.device)
        if converted:
            print(ac.convert(model, fuse_loss=True))
        print(f"Training the {'converted' if converted else 'stock'} model...", flush=True)
        runs.append(train(model, batches, options))
    show(*runs)


if __name__ == "__main__":
    main(sys.argv[1:])
