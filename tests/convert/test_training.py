"""The causal loss, and converted models under the usual ways of training."""

import copy

import accelerate
import peft
import pytest
import torch
import transformers
from architectures import (
    compute_model_loss,
    create_causal_model,
    create_masked_model,
    create_text_batch,
    run_step,
)
from comparison import (
    assert_same_step,
    copy_and_convert,
    count_recomputed_activations,
    get_last_step,
    is_fused,
)
from harness.heads import always_chunked  # noqa: F401
from harness.memory import peak_bytes

import activations_cuda as ac

pytestmark = [pytest.mark.usefixtures("kernels", "always_chunked"), pytest.mark.cpu]


@pytest.mark.parametrize("fuse_loss", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 40},
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": create_text_batch(seed=5)["labels"]},
        {"labels": create_text_batch()["input_ids"] % 4, "ignore_index": 3},
    ],
    ids=["count", "tensor count", "shift_labels", "ignore_index"],
)
def test_loss_options_are_honoured(options, fuse_loss):
    stock = create_causal_model("gemma2", final_logit_softcapping=2.0)
    ours = copy_and_convert(stock, fuse_loss=fuse_loss)
    assert_same_step(ours, stock, lambda model: model(**create_text_batch() | options).loss)


def test_a_custom_loss_is_kept():
    model = create_causal_model("llama")
    model.loss_function = custom = lambda logits, **_: logits.mean()
    assert "loss_function" not in str(ac.convert(model, fuse_loss=True))
    assert model.loss_function is custom
    ac.revert(model)
    assert model.loss_function is custom


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable:FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "build", [lambda: create_causal_model("llama"), lambda: create_masked_model("bert")]
)
@pytest.mark.parametrize("when", ["before", "after"])
def test_gradient_checkpointing(build, reentrant, when):
    stock = build()
    ours = copy.deepcopy(stock)
    if when == "after":
        ac.convert(ours, fuse_loss=True)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ac.convert(ours, fuse_loss=True)
    assert_same_step(ours, stock)
    assert is_fused(ours)
    stock.gradient_checkpointing_enable({"use_reentrant": reentrant})
    peaks = [
        peak_bytes(lambda m=m: m(**create_text_batch(4, 256)).loss.backward())
        for m in (ours, stock)
    ]
    assert peaks[0] <= peaks[1]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("when", ["before", "after"])
def test_lora(when):
    def add_adapter(model):
        torch.manual_seed(1)
        targets = ["q_proj", "gate_proj", "down_proj"]
        config = peft.LoraConfig(
            r=2, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM"
        )
        return peft.get_peft_model(model, config)

    stock = add_adapter(create_causal_model("llama"))
    if when == "before":
        ours = copy_and_convert(stock, fuse_loss=True)
    else:
        ours = add_adapter(copy_and_convert(create_causal_model("llama"), fuse_loss=True))
    assert_same_step(ours, stock)
    assert get_last_step(ours)["gates with a one-kernel backward"] == 2 and is_fused(ours)
    merged = ours.merge_and_unload().requires_grad_()
    torch.testing.assert_close(compute_model_loss(merged), compute_model_loss(stock))
    assert count_recomputed_activations(merged) == 2


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("role", ["modules_to_save", "target_modules"])
def test_head_wrapped_by_peft_fuses_or_is_reported(role, when):
    def add_adapter(model):
        torch.manual_seed(1)
        options = {"target_modules": ["q_proj"], "init_lora_weights": False} | {role: ["lm_head"]}
        return peft.get_peft_model(model, peft.LoraConfig(r=2, **options))

    stock = add_adapter(create_causal_model("llama", tie_word_embeddings=False))
    ours = create_causal_model("llama", tie_word_embeddings=False)
    if when == "after":
        ac.convert(ours, fuse_loss=True)
    ours = add_adapter(ours)
    report = ac.convert(ours, fuse_loss=True)
    assert_same_step(ours, stock, lambda model: model(**create_text_batch()).loss)
    assert is_fused(ours) == (role == "modules_to_save")
    assert ("an adapter adds to its logits" in str(report)) == (role == "target_modules")


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    accelerate.state.AcceleratorState._reset_state(True)


def test_copy_of_prepared_model_has_its_own_gradients(accelerator):
    model = accelerator.prepare(copy_and_convert(create_causal_model("llama"), fuse_loss=True))
    other = copy.deepcopy(model)
    compute_model_loss(other).backward()
    assert all(p.grad is None for p in model.parameters()) and is_fused(other)
    assert all(p.grad is not None for p in other.parameters())
    unwrapped = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert_same_step(unwrapped, create_causal_model("llama"))


def test_compile_regions_compiles_each_block():
    torch.compiler.reset()
    stock, graphs = create_causal_model("llama"), []
    regions = accelerate.utils.compile_regions(
        copy_and_convert(stock), backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    torch.testing.assert_close(
        run_step(regions, compute_model_loss)["loss"], compute_model_loss(stock)
    )
    assert any("silu" in code for code in graphs)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_device_map_with_offloaded_weights(when, tmp_path):
    stock = create_causal_model("llama", tie_word_embeddings=False)
    ours = copy_and_convert(stock, fuse_loss=True) if when == "after" else copy.deepcopy(stock)
    device_map = {"model": "cpu", "lm_head": "disk"}
    ours = accelerate.dispatch_model(ours, device_map, offload_dir=tmp_path, force_hooks=True)
    ac.convert(ours, fuse_loss=True)
    actual, expected = run_step(ours), run_step(stock)
    torch.testing.assert_close(actual, {name: expected[name] for name in actual})
    assert (
        count_recomputed_activations(ours) == 2
        and is_fused(ours)
        and len(actual) == len(expected) - 1
    )


@pytest.mark.parametrize("bf16", [False, True])
def test_the_trainer_with_accumulation(bf16, tmp_path):
    batch = create_text_batch(batch=12)
    rows = [{key: value[i] for key, value in batch.items()} for i in range(12)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        bf16=bf16,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )

    def train(model):
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history[:3]]
        return torch.tensor([*losses, trainer.evaluate(rows)["eval_loss"]]), model.state_dict()

    stock = create_causal_model("llama")
    ours, ran = copy_and_convert(stock, fuse_loss=True), []
    ours.lm_head.weight.register_hook(
        lambda _: ran.append((count_recomputed_activations(ours), is_fused(ours)))
    )
    # One rounding of a bfloat16 near 1, or PyTorch's defaults for float32.
    tolerance = {"rtol": 2**-8, "atol": 2**-8} if bf16 else {}
    torch.testing.assert_close(train(ours), train(stock), **tolerance)
    assert ran == [(2, True)] * 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fuse_loss", "compiler"),
    [("gpt2", False, "aot_eager"), ("gemma2", True, "aot_eager"), ("llama", True, "inductor")],
)
def test_compile_captures_one_graph(name, fuse_loss, compiler):
    torch.compiler.reset()
    stock = create_causal_model(name, num_hidden_layers=1)
    ours = copy_and_convert(stock, fuse_loss=fuse_loss)
    compiled = torch.compile(ours, fullgraph=True, backend=compiler)
    torch.testing.assert_close(
        compiled(**create_text_batch()).logits, stock(**create_text_batch()).logits
    )
    torch.testing.assert_close(
        run_step(ours, lambda _: compiled(**create_text_batch()).loss), run_step(stock)
    )
    assert ("fullgraph=True" in str(ac.convert(ours))) == fuse_loss


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable:FutureWarning")
@pytest.mark.parametrize(("name", "checkpointing"), [("gemma2", False), ("llama", True)])
def test_compiled_model_fuses_its_loss(name, checkpointing):
    torch.compiler.reset()
    stock = create_causal_model(name, num_hidden_layers=1)
    ours = copy_and_convert(stock, fuse_loss=True)
    if checkpointing:
        ours.gradient_checkpointing_enable()
    compiled = torch.compile(ours, backend="aot_eager")
    torch.testing.assert_close(
        run_step(ours, lambda _: compiled(**create_text_batch()).loss), run_step(stock)
    )
    assert is_fused(ours)


@pytest.mark.slow
def test_compiled_autograd_matches_stock():
    def compute_loss(model):
        return torch.nn.functional.cross_entropy(model(x), torch.arange(8))

    torch.compiler.reset()
    layers = torch.nn.Linear(4, 4), torch.nn.SiLU(), torch.nn.Linear(4, 4), torch.nn.Linear(4, 16)
    stock, x = torch.nn.Sequential(*layers), torch.randn(8, 4)
    ours = copy_and_convert(stock, fuse_loss=True)
    loss = compute_loss(ours)
    assert count_recomputed_activations(ours) == 1 and is_fused(ours)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    gradients = {name: parameter.grad for name, parameter in ours.named_parameters()}
    torch.testing.assert_close({"loss": loss, **gradients}, run_step(stock, compute_loss))


@pytest.mark.parametrize("fuse_loss", [False, True])
@pytest.mark.parametrize(
    "edit", [lambda z: z.detach()[..., 0].fill_(-torch.inf), lambda z: z.data.div_(3)]
)
def test_logits_can_be_modified_before_backward(edit, fuse_loss):
    def compute_loss(model):
        output = model(**create_text_batch())
        edit(output.logits)
        return output.loss

    stock = create_causal_model("llama")
    assert_same_step(copy_and_convert(stock, fuse_loss=fuse_loss), stock, compute_loss)


@pytest.mark.slow
def test_a_graph_break_keeps_the_results_and_the_graphs():
    counts = []
    stock = create_causal_model("llama", num_hidden_layers=1)
    for model in (copy.deepcopy(stock), copy_and_convert(stock)):
        torch.compiler.reset()
        graphs = []
        norm = model.model.layers[0].post_attention_layernorm
        norm.forward = torch.compiler.disable(norm.forward)
        compiled = torch.compile(
            model, backend=lambda g, _, recorded=graphs: recorded.append(g) or g
        )
        torch.testing.assert_close(
            run_step(model, lambda _, f=compiled: f(**create_text_batch()).loss), run_step(stock)
        )
        counts.append(len(graphs))
    assert counts[0] == counts[1]
