"""The monitor measures the right things on every kind of layer, and disturbs nothing."""

import copy
import random
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import activations_cuda as ac
from activations_cuda.dispatch.torch_private import has_hooks
from activations_cuda.ops.pointwise import catalog


def step(model, x):
    """Everything that a training step computes."""
    torch.manual_seed(1)
    model.zero_grad()
    y = model(x)
    y = getattr(y, "last_hidden_state", y)
    y.float().square().sum().backward()
    return [y.detach(), *(parameter.grad for parameter in model.parameters())]


def watch(model, x, **options):
    """The rows of a monitored step, whose results must have the bits of an unmonitored one."""
    expected = step(model, x)
    forwards = [vars(module).get("forward") for module in model.modules()]
    with ac.monitor(model, **options) as health:
        actual = step(model, x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert not any(map(has_hooks, model.modules()))
    assert [vars(module).get("forward") for module in model.modules()] == forwards
    return health.layers


def killing(layer, units=slice(2)):
    """The layer, with these outputs pushed far below zero."""
    with torch.no_grad():
        layer.bias[units] = -1000
    return layer


def assert_same_statistics(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.activation, ours.trouble) == (theirs.activation, theirs.trouble)
        torch.testing.assert_close(ours[2:-1], theirs[2:-1], rtol=1e-4, atol=0)


@pytest.mark.parametrize("shape", [(40, 4), (5, 8, 4)], ids=str)
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("relu", [nn.ReLU, ac.ReLU], ids=["stock", "ours"])
def test_statistics_match_autograd(relu, inplace, shape, device):
    model = nn.Sequential(killing(nn.Linear(4, 8)), relu(inplace)).to(device)
    x = torch.randn(shape, device=device)
    (row,) = watch(model, x)
    z = model[0](x)
    (gradient,) = torch.autograd.grad(z.relu().square().sum(), z)
    assert (row.name, row.activation, row.units, row.examples) == ("1", "relu", 8, 40)
    assert row.dead == (z <= 0).flatten(0, -2).all(0).sum() / 8 >= 0.25
    assert row.saturated == pytest.approx((z <= 0).float().mean().item())
    assert row.gradient_norm == pytest.approx(gradient.norm().item())


def test_every_layer_of_ours_and_of_torch_is_seen():
    same = {"relu6": "hardtanh(min_val=0, max_val=6)", "celu": "elu"}
    for entry in catalog.TABLE.values():
        options = {"approximate": "tanh"} if entry.name == "gelu_tanh" else {}
        options |= entry.defaults if entry.name == "threshold" else {}
        for layer in filter(None, [getattr(ac, entry.layer), getattr(nn, entry.layer, None)]):
            (row,) = watch(nn.Sequential(nn.Linear(4, 8), layer(**options)), torch.randn(3, 4))
            assert row.activation in (entry.name, same.get(entry.name))


def test_the_layers_of_transformers_are_seen():
    from transformers.activations import ACT2FN

    names = {"gelu": "gelu", "gelu_new": "gelu_tanh", "silu": "silu", "relu2": "squared_relu"}
    model = nn.Sequential(nn.Linear(4, 8), *(ACT2FN[name] for name in names))
    assert [row.activation for row in watch(model, torch.randn(3, 4))] == list(names.values())


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: [killing(nn.Conv1d(8, 8, 1))], (8, 8, 8)),
        (lambda: [killing(nn.Conv2d(8, 8, 1))], (8, 8, 8, 8)),
        (lambda: [killing(nn.Conv2d(8, 8, 1))], (8, 8, 8)),
        (lambda: [nn.Linear(8, 8), killing(nn.BatchNorm1d(8))], (8, 8, 8)),
        (lambda: [killing(nn.Linear(8, 8))], (8, 8, 8)),
        (lambda: [nn.Conv2d(8, 8, 1), killing(nn.Linear(8, 8))], (8, 8, 8, 8)),
    ],
    ids=["conv1d", "conv2d", "unbatched", "batch norm", "sequence", "channels last"],
)
def test_units_are_found_when_every_dimension_has_one_size(layers, shape):
    (row,) = watch(nn.Sequential(*layers(), nn.ReLU()), 10 * torch.randn(shape))
    assert row.dead == 0.25


def test_the_unit_dimension_can_be_given():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU()), torch.randn(2, 5, 4)
    assert watch(model, x, unit_dim=1)[0].units == 5
    with pytest.raises(IndexError, match=r"unit_dim is 3, but 1 got shape \[2, 5, 8\]"):
        watch(model, x, unit_dim=3)
    for wrong in ("a", 1.5):
        with pytest.raises(TypeError, match="unit_dim must be an integer"):
            ac.monitor(model, unit_dim=wrong).__enter__()


def test_a_layer_that_is_called_twice_gets_two_rows():
    relu = nn.ReLU(inplace=True)
    model = nn.Sequential(nn.Linear(4, 8), relu, nn.Sequential(killing(nn.Linear(8, 8)), relu))
    with ac.monitor(model) as health:
        for _ in range(3):
            step(model, 10 * torch.randn(50, 4))
    assert [(row.name, row.examples) for row in health.layers] == [("1", 150), ("1#2", 150)]
    assert health.layers[0].dead == 0 and health.layers[1].dead >= 0.25


class Unfused(nn.Module):
    """What a fused block computes, given a stock activation to call."""

    def __init__(self, block, activation, formula):
        super().__init__()
        self.parts, self.activation, self.formula = block, activation, formula

    def forward(self, z):
        return self.formula(self.parts, self.activation, z)


FUSED = {
    "Gated": (ac.ReGLU, nn.ReLU, lambda m, f, z: f(z[..., :4]) * z[..., 4:]),
    "interleaved": (
        lambda: ac.SwiGLU(interleaved=True),
        nn.SiLU,
        lambda m, f, z: f(z[..., ::2]) * z[..., 1::2],
    ),
    "GLU": (ac.GLU, nn.Sigmoid, lambda m, f, z: z[..., :4] * f(z[..., 4:])),
    "stock GLU": (nn.GLU, nn.Sigmoid, lambda m, f, z: z[..., :4] * f(z[..., 4:])),
    "BiasActivation": (
        lambda: killing(ac.BiasActivation(8, activation="relu"), slice(2, 4)),
        nn.ReLU,
        lambda m, f, z: f(z + m.bias),
    ),
    "MLP": (
        lambda: ac.MLP(8, 16, activation=ac.ReLU()),
        nn.ReLU,
        lambda m, f, z: m.down_proj(f(m.up_proj(z))),
    ),
    "GatedMLP": (
        lambda: ac.GatedMLP(8, 16),
        nn.SiLU,
        lambda m, f, z: m.down_proj(f(m.gate_proj(z)) * m.up_proj(z)),
    ),
}


@pytest.mark.parametrize("name", FUSED)
def test_fused_and_unfused_layers_report_equal_statistics(name, backend, device):
    fused, activation, formula = FUSED[name]
    first, block, x = nn.Linear(4, 8), fused(), 9 * torch.randn(3, 5, 4, device=device)
    model = nn.Sequential(first, block).to(device)
    twin = nn.Sequential(first, Unfused(block, activation(), formula))
    assert_same_statistics(watch(model, x), watch(twin, x))
    assert len(watch(model.bfloat16(), x.bfloat16())) == 1


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2", "bert"])
def test_a_converted_model_reports_what_the_stock_one_does(family):
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    tokens = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, num_hidden_layers=2, **sizes, **tokens)
    stock = AutoModel.from_config(config)
    for parameter in stock.parameters():  # Else the final norm makes the loss a constant.
        nn.init.normal_(parameter, std=0.3)
    converted = copy.deepcopy(stock)
    ac.convert(converted)
    for x in (torch.randint(50, (2, 4)), torch.randint(50, (8, 64))):
        unwatched = step(converted, x)
        with ac.monitor(converted) as health:  # A hooked layer runs its own code, not our kernel.
            torch.testing.assert_close(step(converted, x)[0], unwatched[0])
        actual, expected = health.layers, watch(stock, x)
        assert [row.name for row in actual] == [row.name for row in expected]
        assert_same_statistics(actual, expected)
    with ac.use_backend("reference"), ac.monitor(converted.bfloat16()) as health:
        step(converted, x)
    assert len(health.layers) == len(expected)


class Functional(nn.Module):
    """A block whose activation is a function, and whose dropout no kernel absorbs."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = killing(nn.Linear(4, 8)), nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        hidden = nn.functional.silu(self.gate(x)) * self.up(x)
        return self.down(nn.functional.dropout(hidden, 0.5, self.training))


def test_a_block_that_calls_a_function_is_seen():
    (row,) = watch(nn.Sequential(Functional()), torch.randn(6, 4))
    assert (row.name, row.activation, row.examples, row.dead) == ("0", "silu", 6, 0.25)


class Counting(nn.Module):
    def __init__(self, skips):
        super().__init__()
        self.calls, self.skips = [], skips

    def forward(self, x):
        self.calls.append(None)
        return x if self.skips and random.random() < 0.01 else x.sigmoid()


def test_layer_detection_has_no_side_effects():
    model, state = nn.Sequential(Counting(skips=False), Counting(skips=True)), random.getstate()
    model.append(nn.Sigmoid())
    with ac.monitor(model) as health:
        assert model[0].calls == [] and random.getstate() == state
        model(torch.randn(6, 4))
    assert [row.activation for row in health.layers[:1]] == ["Counting"] and model[0].calls == [
        None
    ]
    after_forward = random.getstate()
    random.setstate(state)
    random.random()
    assert after_forward == random.getstate()


def test_the_transformer_of_torch_is_seen_and_still_evaluates_padded_batches():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    killing(layer.linear1, slice(4))
    model, x = nn.TransformerEncoder(layer, 2), torch.randn(8, 16, 8)
    assert [(row.name, row.dead) for row in watch(model, x)] == [
        ("layers.0", 0.25),
        ("layers.1", 0.25),
    ]
    padding = torch.arange(16).expand(8, 16) > 9
    with torch.no_grad():
        expected = model.eval()(x, src_key_padding_mask=padding)
        with ac.monitor(model):
            torch.testing.assert_close(model(x, src_key_padding_mask=padding), expected)


def test_a_gate_above_its_limit_passes_no_gradient():
    with ac.monitor(gated := ac.SwiGLU(limit=7)) as health:
        gated(torch.tensor([[8.0, 1.0]]), up=torch.ones(1, 2))
    assert health.layers[0].dead == 0.5


def test_swiglu_is_seen_as_a_function():
    class Block(nn.Module):
        def forward(self, x):
            return ac.functional.swiglu(x, alpha=1.702, limit=7, interleaved=True)

    with ac.monitor(block := Block()) as health:
        block(torch.tensor([[8.0, 1.0, 1.0, 1.0]]))
    assert [row.dead for row in health.layers] == [0.5]


def test_dropout_and_autocast_give_the_same_bits(device):
    dropping = ac.BiasActivation(8, activation="gelu", dropout=0.5)
    model = nn.Sequential(nn.Linear(4, 8), dropping, nn.PReLU(), ac.GatedMLP(8, 4)).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        rows = watch(model, torch.randn(6, 4, device=device))
    assert [row.activation for row in rows] == ["gelu", "prelu", "silu"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_statistic(reentrant):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), ac.MLP(8, 8))
    x = torch.randn(6, 4, requires_grad=True)
    with ac.monitor(model) as health:
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
    assert_same_statistics([row._replace(examples=6) for row in health.layers], watch(model, x))


def test_a_step_reads_nothing_back_from_the_device():
    # A meta tensor raises if anything asks for its contents.
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), ac.GatedMLP(8, 8)).to("meta")
    with ac.monitor(model) as health:
        for _ in range(2):
            model(torch.empty(6, 4, device="meta")).sum().backward()
    assert [(tally.examples, tally.gradients) for tally in health.layer_statistics.values()] == [
        (12, 2)
    ] * 2


def test_no_activation_is_kept():
    model = nn.Sequential(nn.ReLU(), ac.SwiGLU())
    with ac.monitor(model) as health:
        z = torch.randn(6, 4, requires_grad=True) + 1
        storage = weakref.ref(z.untyped_storage())
        y = model(z)
        del z
        assert storage() is None
        y.sum().backward()
    assert all(row.gradient_norm > 0 for row in health.layers)


def test_evaluation_transforms_and_odd_inputs_pass_through():
    model, x = nn.Sequential(nn.ReLU()), torch.randn(6, 4)
    with ac.monitor(model) as health:
        with torch.inference_mode():
            model(x)
        model[0](input=x)
        copy.deepcopy(model)(x)
        assert torch.equal(torch.vmap(model)(x), x.relu())
        for odd in (x[:0], x.long(), x.to_sparse(), x[0, 0]):
            model(odd)
    assert [(row.units, row.examples) for row in health.layers] == [(4, 12), (1, 1)]


def test_a_compiled_model_keeps_its_graph_and_is_seen_when_run_eagerly():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), ac.MLP(8, 8)), torch.randn(6, 4)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with ac.monitor(model) as health:
        step(compiled, x)
        assert health.layers == []
        with torch.compiler.set_stance("force_eager"):
            step(compiled, x)
    assert_same_statistics(health.layers, watch(model, x))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_hooks_are_removed_after_an_exception(error):
    def fail(*_):
        raise error

    model, x = nn.Sequential(nn.ReLU(), ac.MLP(4, 4)), torch.ones(2, 4, requires_grad=True)
    failing = model[1].down_proj.register_forward_pre_hook(fail)
    with pytest.raises(error), ac.monitor(model):
        model(x)
    failing.remove()
    assert not any(map(has_hooks, model.modules())) and not x._backward_hooks
    assert not torch.overrides.has_torch_function_unary(x)


def test_model_without_activations_raises():
    with pytest.raises(ValueError, match="no activation layer"), ac.monitor(nn.Linear(2, 2)):
        pass
    with pytest.raises(TypeError, match=r"model must be .* got 'net'"), ac.monitor("net"):
        pass
