"""What conversion must not change, and what must keep working afterwards."""

import copy
import inspect
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from architectures import compute_model_loss, create_causal_model, create_text_batch
from comparison import (
    copy_and_convert,
    count_recomputed_activations,
    get_last_step,
    get_node_names,
    is_fused,
)
from harness.layers import needs_torchscript
from torch import nn

import activations_cuda as ac
from activations_cuda.conversion import planner

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.cpu]


def create_mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))


def get_attribute_ids(model):
    return [(type(m), {key: id(value) for key, value in vars(m).items()}) for m in model.modules()]


def test_modules_parameters_ties_and_hooks_stay():
    model, calls = create_causal_model("gpt2"), []
    handle = model.transformer.h[0].mlp.act.register_forward_hook(lambda *_: calls.append(1))

    def identity():
        objects = [*model.modules(), *model.parameters()]
        signature = inspect.signature(model.forward)
        return [(id(o), type(o)) for o in objects], list(model.state_dict()), repr(model), signature

    before, random_state = identity(), torch.get_rng_state()
    ac.convert(model, fuse_loss=True)
    assert identity() == before
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.lm_head.weight is model.transformer.wte.weight
    compute_model_loss(model)
    assert (get_last_step(model)["layers on our kernels"], calls) == (2, [1])
    handle.remove()
    compute_model_loss(model)
    assert (get_last_step(model)["layers on our kernels"], calls) == (2, [1])


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_converting_twice_changes_nothing_and_reverting_restores(name):
    model = create_causal_model(name, is_decoder=True)
    original = get_attribute_ids(model)
    report = ac.convert(model, fuse_loss=True)
    once = get_attribute_ids(model)
    assert once != original
    for fuse_loss in (True, False):
        assert ac.convert(model, fuse_loss=fuse_loss).converted == report.converted
        assert get_attribute_ids(model) == once
    ac.revert(model)
    assert get_attribute_ids(model) == original


def test_a_failure_leaves_the_model_as_it_was(monkeypatch):
    model = create_causal_model("llama")
    before = get_attribute_ids(model)
    monkeypatch.setattr(planner, "_find_output_layers", lambda model: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ac.convert(model, fuse_loss=True)
    assert get_attribute_ids(model) == before


@pytest.mark.parametrize("function", [ac.convert, ac.revert])
def test_only_a_module_is_accepted(function):
    with pytest.raises(TypeError, match=r"model must be a torch.nn.Module, got dict"):
        function({})


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_converted_and_independent(clone):
    model = copy_and_convert(create_causal_model("llama"), fuse_loss=True)
    expected, other = compute_model_loss(model), clone(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    del model
    loss = compute_model_loss(other)
    assert loss == expected
    assert sorted(get_node_names(loss)) == sorted(get_node_names(expected))
    assert count_recomputed_activations(other) == 2 and is_fused(other)
    ac.revert(other)
    assert "Activate" not in get_node_names(compute_model_loss(other))


def test_a_shallow_copy_runs_itself():
    model = copy_and_convert(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    other = copy.copy(model)
    other._modules = {"0": nn.Identity()}
    assert other(torch.ones(4)).tolist() == [1] * 4


def test_a_pickle_holds_only_the_stored_format():
    model = copy_and_convert(
        nn.ModuleList([create_causal_model("llama"), nn.PReLU()]), fuse_loss=True
    )
    names = {
        argument.removeprefix("activations_cuda.conversion.")
        for code, argument, _ in pickletools.genops(pickle.dumps(model, protocol=2))
        if code.name == "GLOBAL" and argument.startswith("activations_cuda")
    }
    assert names == {
        "entry restore",
        "entry Entry",
        "report StepStatistics",
        "causal causal_lm_loss",
    }


def load_stored(name):
    return torch.load(Path(__file__).parents[1] / "stored/converted" / name, weights_only=False)


def test_models_pickled_in_format_1_load_converted():
    samples = load_stored("torch-0.1.0.pt")
    for name, model in samples["models"].items():
        for loaded in (model, pickle.loads(pickle.dumps(model))):
            y = loaded(samples["x"])
            torch.testing.assert_close(y, samples["results"][name])
            assert get_last_step(loaded)[
                "layers on our kernels" if name == "layer" else "activations"
            ]
    ac.revert(plain := samples["models"]["plain"])
    assert all(vars(layer).keys() == vars(nn.GELU()).keys() for layer in plain[1:2])


def test_transformers_models_pickled_in_format_1_load_converted():
    samples = load_stored("transformers-0.1.0.pt")
    torch.testing.assert_close(samples["composite"](samples["x"]), samples["y"])
    assert count_recomputed_activations(samples["composite"]) == 1
    for name, model in samples["models"].items():
        loss = model(samples["ids"], labels=samples["ids"]).loss
        torch.testing.assert_close(loss, samples["losses"][name])
        assert count_recomputed_activations(model) == 1 and is_fused(model) == (
            name == "fused llama"
        )


@pytest.mark.parametrize("name", ["torch", "transformers-layers", "transformers"])
def test_models_pickled_in_format_2_load_converted(name):
    samples = load_stored(f"{name}-format-2.pt")
    for key, model in samples["models"].items():
        for loaded in (model, pickle.loads(pickle.dumps(model))):
            ids = samples.get("ids")
            y = loaded(samples["x"]) if ids is None else loaded(ids, labels=ids).loss
            assert is_fused(loaded) == (key == "fused llama")
            assert (type(y) is not torch.Tensor) == (key == "fused")
            has_our_node = {"Activate", "ActivateWithStockGradient"} & {*get_node_names(y)}
            assert has_our_node or get_last_step(loaded)
            torch.testing.assert_close(y, samples["results"][key])


def test_save_pretrained_writes_the_same_files(tmp_path):
    stock = create_causal_model("gpt2")
    stock.save_pretrained(tmp_path / "stock")
    copy_and_convert(stock, fuse_loss=True).save_pretrained(tmp_path / "ours")
    files = [{f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("stock", "ours")]
    assert files[0] == files[1]


def test_generate_gives_the_same_tokens():
    stock = create_causal_model("llama").eval()
    tokens = [
        model.generate(create_text_batch()["input_ids"], max_new_tokens=6, do_sample=False)
        for model in (stock, copy_and_convert(stock, fuse_loss=True))
    ]
    assert torch.equal(*tokens)


def test_a_model_converts_on_the_meta_device_and_in_inference_mode():
    stock = create_causal_model("llama")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(stock.config)
        rows = ac.convert(model, fuse_loss=True).converted
    with torch.inference_mode():
        assert ac.convert(stock, fuse_loss=True).converted == rows
    compute_model_loss(stock)
    assert count_recomputed_activations(stock) == 2


def test_a_data_parallel_replica_runs_its_own_children():
    model, other = copy_and_convert(create_mlp()), copy_and_convert(create_mlp())
    replica = model._replicate_for_data_parallel()
    replica._modules.update(other._modules)
    y = replica(torch.ones(4))
    assert torch.equal(y, other(torch.ones(4)))
    assert "Activate" in get_node_names(y)


def test_custom_forward_is_preserved_and_converted():
    model = create_mlp()
    model.forward = custom = lambda x: 2 * nn.Sequential.forward(model, x)
    expected = model(torch.ones(4))
    ac.convert(model)
    y = model(torch.ones(4))
    torch.testing.assert_close(y, expected)
    assert count_recomputed_activations(model) == 1
    ac.revert(model)
    assert model.forward is custom


def test_ctrl_c_leaves_no_scope_open():
    model = copy_and_convert(create_mlp())

    def interrupt(*_):
        raise KeyboardInterrupt

    with model[2].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(torch.ones(4))
    assert not torch.overrides.has_torch_function_unary(torch.ones(1))
    assert model(torch.ones(4)).requires_grad and count_recomputed_activations(model) == 1


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "capture",
    [
        pytest.param(lambda model, x: torch.jit.script(model), marks=needs_torchscript),
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=needs_torchscript),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
    ],
    ids=["script", "trace", "fx", "export"],
)
def test_graph_capture_sees_the_original(capture):
    stock, x = nn.Sequential(*create_mlp(), nn.ReLU6(), nn.Linear(4, 16)), torch.randn(3, 4)
    torch.testing.assert_close(capture(copy_and_convert(stock, fuse_loss=True), x)(x), stock(x))


def test_report_lists_skipped_modules_and_events():
    model = nn.TransformerEncoderLayer(64, 2, 256, 0.0, nn.GELU())
    report = ac.convert(model)
    assert [(row.name, row.kind) for row in report.skipped] == [("self_attn", "MultiheadAttention")]
    assert "last step" not in str(report)
    for _ in range(2):
        y = model(torch.ones(256, 4, 64))
    assert report.saved_bytes == 5 * y.nbytes
    assert "The last step saved 1.2 MiB" in str(report)
    assert "1 x activations: 1.0 MiB" in str(report)


def test_importing_and_converting_load_no_other_library():
    heavy = {"transformers", "timm", "torchvision", "torch._dynamo", "torch.distributed.tensor"}
    program = (
        "import sys, torch, activations_cuda as ac\n"
        "ac.convert(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.GELU()))\n"
        f"print(sorted({heavy} & set(sys.modules)))"
    )
    root = ac.__path__[0] + "/.."
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root).strip() == b"[]"


@pytest.mark.parametrize("wrap", [lambda x: {"x": x}, lambda x: (x,), lambda x: [{"x": x}]])
def test_an_input_may_come_in_a_container(wrap):
    class Unpacking(nn.Sequential):
        def forward(self, batch):
            while not isinstance(batch, torch.Tensor):
                batch = batch["x" if isinstance(batch, dict) else 0]
            return super().forward(batch)

    model = copy_and_convert(Unpacking(*create_mlp()))
    assert model(wrap(torch.ones(4))).requires_grad and count_recomputed_activations(model) == 1


def test_a_model_compiled_in_place_can_be_reverted():
    model = copy_and_convert(nn.Sequential(nn.Linear(4, 16)), fuse_loss=True)
    model.compile(backend="eager")
    ac.revert(model)
    assert type(model(torch.ones(2, 4))) is torch.Tensor
