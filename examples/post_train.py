"""DPO, distillation and GRPO on a small pretrained model, in stock PyTorch and with fused heads.

    python examples/post_train.py
    python examples/post_train.py --model path/to/directory --steps 10

Both versions start from the same weights. The last layer and the head learn, from a few built-in
sentences. For distillation, the student is the model without its last two layers. GRPO samples with
top-p, and prints the importance ratios of its first update, which should all be 1.
"""

import argparse
import copy
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

sys.path.append(str(Path(__file__).resolve().parent.parent))

import activations_cuda.functional as AF
from benchmarks.case import Figures
from benchmarks.memory import recording_peak

#: A prompt, the answer that is preferred, and one that is not.
PAIRS = [
    (
        "What is the capital of France?",
        " It is Paris, on the Seine.",
        " Why do you ask? Look it up.",
    ),
    ("How many legs has a spider?", " Eight, two more than an insect.", " Lots of them, I guess."),
    ("Why is the sky blue?", " Air scatters blue light the most.", " It just is. Do not worry."),
    ("At what heat does water boil?", " At 100 degrees Celsius.", " When it is hot enough."),
]

TOP_K, TOP_P = 50, 0.9
#: Each prompt has a group of completions, one for each temperature.
TEMPERATURES = (0.7, 0.8, 0.9, 1.0)
CLIP_RANGE = 0.2


class Rollout(NamedTuple):
    """Sampled completions, and what the sampler knew of each of their tokens."""

    #: Left-padded prompts and then completions: `[samples, prompt_length + new_tokens]`.
    ids: Tensor
    attention_mask: Tensor
    #: `[samples, new_tokens]`
    log_probs: Tensor
    #: `[samples, new_tokens, TOP_K]`, with -1 for the ids that top-p removed.
    support_ids: Tensor
    #: `[samples, 1]`
    temperatures: Tensor


def hidden(model: nn.Module, ids: Tensor) -> Tensor:
    """What the output layer would be given, for each token but the last."""
    return model.base_model(input_ids=ids[:, :-1], use_cache=False).last_hidden_state


def stock_log_probs(model: nn.Module, ids: Tensor, labels: Tensor) -> Tensor:
    log_p = model.get_output_embeddings()(hidden(model, ids)).log_softmax(-1)
    return log_p.gather(-1, labels.clamp(min=0)[..., None])[..., 0] * (labels != -100)


def fused_log_probs(model: nn.Module, ids: Tensor, labels: Tensor) -> Tensor:
    weight = model.get_output_embeddings().weight
    return AF.linear_token_log_probs(hidden(model, ids), weight, labels)


def dpo(
    policy: nn.Module, reference: nn.Module, ids: Tensor, labels: Tensor, fused: bool
) -> Tensor:
    log_probs = fused_log_probs if fused else stock_log_probs
    with torch.no_grad():
        before = log_probs(reference, ids, labels).sum(-1)
    preferred, rejected = (log_probs(policy, ids, labels).sum(-1) - before).chunk(2)
    return -F.logsigmoid(0.1 * (preferred - rejected)).mean()


def distill(
    student: nn.Module, teacher: nn.Module, ids: Tensor, labels: Tensor, fused: bool
) -> Tensor:
    head, teacher_head = student.get_output_embeddings(), teacher.get_output_embeddings()
    x, teacher_x, mask = hidden(student, ids), hidden(teacher, ids), labels != -100
    if fused:
        return AF.linear_distillation_loss(
            x, head.weight, teacher_x, teacher_head.weight, mask=mask
        )
    log_s, log_t = head(x).log_softmax(-1), teacher_head(teacher_x).log_softmax(-1)
    return F.kl_div(log_s, log_t, reduction="none", log_target=True).sum(-1)[mask].mean()


def make_batch(tokenizer: Callable[..., dict], repeats: int) -> tuple[Tensor, Tensor]:
    """The preferred sequences and then the rejected ones. Only their answers have labels."""
    ids, labels = [], []
    for answer in (1, 2):
        for pair in PAIRS:
            prompt, reply = (
                tokenizer(text)["input_ids"] for text in (pair[0], pair[answer] * repeats)
            )
            ids.append(torch.tensor(prompt + reply))
            labels.append(torch.tensor([-100] * (len(prompt) - 1) + reply))
    pad = nn.utils.rnn.pad_sequence
    return pad(ids, batch_first=True), pad(labels, batch_first=True, padding_value=-100)


def create_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    """Makes the last layer and the head of `model` trainable."""
    # An output layer that is tied to the embeddings would make backward run through every layer.
    head, last_layer = model.get_output_embeddings(), model.base_model.layers[-1]
    head.weight = nn.Parameter(head.weight.clone())
    return torch.optim.AdamW([head.weight, *last_layer.requires_grad_().parameters()], lr=1e-4)


def compute_positions(attention_mask: Tensor) -> Tensor:
    return (attention_mask.cumsum(1) - 1).clamp(min=0)


@torch.no_grad()
def sample_rollout(model: nn.Module, prompts: Sequence[Tensor], new_token_count: int) -> Rollout:
    """Samples with a temperature, top-k and top-p, in stock PyTorch."""
    ids, attention_mask = (
        nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left").repeat_interleave(
            len(TEMPERATURES), 0
        )
        for rows in (prompts, [torch.ones_like(prompt) for prompt in prompts])
    )
    temperatures = torch.tensor(TEMPERATURES * len(prompts), device=ids.device)[:, None]
    new_ids, cache, log_probs, support_ids = ids, None, [], []
    for _ in range(new_token_count):
        positions = compute_positions(attention_mask)[:, -new_ids.shape[1] :]
        logits, cache = model(
            new_ids,
            attention_mask,
            positions,
            cache,
            use_cache=True,
            logits_to_keep=1,
            return_dict=False,
        )
        top_logits, top_ids = (logits[:, -1] / temperatures).topk(TOP_K)
        probabilities = top_logits.softmax(-1)
        is_removed = probabilities.cumsum(-1) - probabilities >= TOP_P
        log_p = top_logits.masked_fill(is_removed, -torch.inf).log_softmax(-1)
        choice = torch.multinomial(log_p.exp(), 1)
        new_ids = top_ids.gather(1, choice)
        ids, attention_mask = torch.cat([ids, new_ids], 1), F.pad(attention_mask, (0, 1), value=1)
        log_probs.append(log_p.gather(1, choice))
        support_ids.append(top_ids.masked_fill(is_removed, -1))
    return Rollout(
        ids, attention_mask, torch.cat(log_probs, 1), torch.stack(support_ids, 1), temperatures
    )


def compute_advantages(completions: Tensor) -> Tensor:
    """The reward is the number of distinct tokens, standardised within each prompt's group."""
    rewards = completions.sort().values.diff().ne(0).sum(1).float().view(-1, len(TEMPERATURES))
    deviation, mean = torch.std_mean(rewards, 1, keepdim=True)
    return ((rewards - mean) / (deviation + 1e-4)).view(-1, 1)


def train_grpo(
    frozen: nn.Module, prompts: Sequence[Tensor], new_token_count: int, steps: int
) -> None:
    """Samples one rollout, and makes `steps` updates on it."""
    model = copy.deepcopy(frozen)
    optimizer, losses = create_optimizer(model), []
    torch.manual_seed(0)
    rollout = sample_rollout(model, prompts, new_token_count)
    completions, mask = rollout.ids[:, -new_token_count:], rollout.attention_mask[:, :-1]
    advantages = compute_advantages(completions)

    def compute_ratios(hidden_states: Tensor, support_ids: Tensor | None) -> Tensor:
        log_probs = AF.linear_token_log_probs(
            hidden_states,
            model.get_output_embeddings().weight,
            completions,
            support_ids=support_ids,
            logit_scale=1 / rollout.temperatures,
        )
        return (log_probs - rollout.log_probs).exp()

    for step in range(steps):
        output = model.base_model(
            rollout.ids[:, :-1], mask, compute_positions(mask), use_cache=False
        )
        hidden_states = output.last_hidden_state[:, -new_token_count:]
        ratios = compute_ratios(hidden_states, rollout.support_ids)
        if step == 0:
            with torch.no_grad():
                for name, values in [
                    ("with", ratios),
                    ("without", compute_ratios(hidden_states, None)),
                ]:
                    print(
                        f"grpo    first ratios {name} support_ids: "
                        f"{values.min():.4f} to {values.max():.4f}"
                    )
        clipped = ratios.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE)
        loss = -torch.minimum(ratios * advantages, clipped * advantages).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print("grpo    loss by update:", *(f"{loss:z.4f}" for loss in losses), flush=True)


def train(
    objective: Callable[..., Tensor],
    frozen: nn.Module,
    batch: Sequence[Tensor],
    fused: bool,
    steps: int,
) -> None:
    model = copy.deepcopy(frozen)
    if objective is distill:
        del model.base_model.layers[-2:]
    optimizer, losses = create_optimizer(model), []

    def find_gradients() -> float:
        optimizer.zero_grad(set_to_none=False)
        loss = objective(model, frozen, *batch, fused)
        loss.backward()
        return loss.item()

    start = time.perf_counter()
    for _ in range(steps):
        losses.append(find_gradients())
        optimizer.step()
    seconds, figures = (time.perf_counter() - start) / steps, Figures()
    with recording_peak(figures, batch[0].device.type):
        find_gradients()
    print(
        f"{objective.__name__:8}{'fused' if fused else 'stock':6}{seconds:6.2f} s a step"
        f"{figures.peak_bytes / 2**20:7.0f} MiB   losses:",
        *(f"{loss:.4f}" for loss in losses),
        flush=True,
    )


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a Llama-like name or directory",
    )
    add("--steps", type=int, default=3)
    add("--repeats", type=int, default=16, help="how often each answer is said, to lengthen it")
    add("--new-tokens", type=int, default=24, help="the length of a GRPO completion")
    objectives = ["dpo", "distill", "grpo"]
    add("--objectives", nargs="+", choices=objectives, default=objectives)
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if min(options.steps, options.repeats, options.new_tokens) < 1:
        parser.error("--steps, --repeats and --new-tokens must be at least 1")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))
    model.to(options.device).requires_grad_(False)
    batch = [tensor.to(options.device) for tensor in make_batch(tokenizer, options.repeats)]
    compared = [function for function in (dpo, distill) if function.__name__ in options.objectives]
    if compared:
        token_count = batch[1].numel()
        print(
            f"{token_count} tokens a step. Memory is the peak beyond weights and their gradients."
        )
    for objective in compared:
        for fused in (False, True):
            train(objective, model, batch, fused, options.steps)
    if "grpo" in options.objectives:
        prompts = [
            torch.tensor(tokenizer(pair[0])["input_ids"], device=options.device) for pair in PAIRS
        ]
        train_grpo(model, prompts, options.new_tokens, options.steps)


if __name__ == "__main__":
    main(sys.argv[1:])
