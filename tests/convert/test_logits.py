"""Lazy logits: any cross-entropy fuses, and anything else sees the tensor that it asked for."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from architectures import VOCABULARY as V
from architectures import create_causal_model, create_text_batch, run_step
from comparison import assert_same_step, copy_and_convert, get_last_step, is_fused
from harness.memory import live_bytes, peak_bytes
from harness.tensors import assert_near
from torch import nn

import activations_cuda as ac
import activations_cuda.functional as AF

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.cpu]

IDS, LABELS = create_text_batch().values()
SUPPORT_IDS = torch.stack([IDS, LABELS, (IDS + 1) % V], -1)
TOKEN_SCALES = torch.tensor([[0.75], [2.0]])


class Tiny(nn.Module):
    """A hand-written language model, whose loss may be inside its `forward` or outside."""

    def __init__(self, class_count=V, feature_count=8):
        super().__init__()
        self.embed = nn.Embedding(class_count, feature_count)
        self.head = nn.Linear(feature_count, class_count)

    def forward(self, ids, code=lambda logits: logits):
        return code(self.head(self.embed(ids).sin()))


def compute_loss(logits, **options):
    return F.cross_entropy(logits.view(-1, V), LABELS.view(-1), **options)


def scale_alias(logits):
    alias = logits.contiguous()
    alias *= 3
    alias /= 2
    return compute_loss(logits)


FUSED = {
    "view": compute_loss,
    "options": lambda z: compute_loss(z, weight=torch.arange(V).to(z.dtype), label_smoothing=0.1),
    "per token": lambda z: (compute_loss(z, reduction="none") * IDS.flatten()).sum(),
    "shifted": lambda z: F.cross_entropy(
        z[..., :-1, :].contiguous().view(-1, V), LABELS[:, 1:].flatten()
    ),
    "sliced": lambda z: F.cross_entropy(z[:, -1], IDS[:, -1]),
    "transposed": lambda z: F.cross_entropy(z.transpose(1, 2), LABELS),
    "permuted": lambda z: nn.CrossEntropyLoss()(z.permute(1, 2, 0).contiguous(), LABELS.T),
    "widened": lambda z: compute_loss(z.double()),
    "capped": lambda z: compute_loss(2.5 * torch.tanh(z / 2.0)),
    "biased": lambda z: compute_loss(z + torch.arange(V).sin()[None].to(z.dtype)),
    "in place": scale_alias,
    "ours": lambda z: AF.cross_entropy(z.flatten(0, 1), LABELS.flatten(), z_loss=0.1),
    "log-probabilities": lambda z: sum(
        x.sum() for x in AF.token_log_probs(3 * z.tanh(), IDS, logit_scale=2.0, return_entropy=True)
    ),
    "support": lambda z: AF.token_log_probs(z / 0.8, IDS, support_ids=SUPPORT_IDS).sum(),
    "token scales": lambda z: AF.token_log_probs(z * 3, IDS, logit_scale=TOKEN_SCALES).sum(),
    "twice": lambda z: compute_loss(z) + compute_loss(z.clone() * 2),
}


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return -dy


def create_edit_use(edit):
    def code(logits):
        view, copied = logits[:, 1:], logits * 2
        edit(logits)
        return compute_loss(logits) + view.sin().sum() + compute_loss(copied)

    return code


def register_flip_hook(logits):
    logits.register_hook(lambda gradient: gradient.flip(-1))
    return compute_loss(logits)


def register_node_hook(logits):
    logits.grad_fn.register_prehook(lambda gradients: (gradients[0].flip(-1),))
    return compute_loss(logits)


def scale_without_gradients(logits):
    with torch.no_grad():
        frozen = logits * 2
    return (
        compute_loss(logits)
        + compute_loss(frozen)
        + compute_loss(frozen.requires_grad_())
        + logits.max()
    )


READ = {
    "mixed": lambda z: compute_loss(z) + z.logsumexp(-1).square().mean(),
    "read first": lambda z: z.argmax(-1).sum() + compute_loss(z),
    "custom Function": lambda z: compute_loss(ReverseGradient.apply(z)),
    "hook": register_flip_hook,
    "hook after the loss": lambda z: (compute_loss(z), z.register_hook(torch.neg))[0],
    "detached too": lambda z: compute_loss(z) * compute_loss(z.detach()),
    "hook on the node": register_node_hook,
    "distillation": lambda z: AF.distillation_loss(z, z.detach() * 2),
    "some classes": lambda z: F.cross_entropy(z[..., :5].flatten(0, 1), IDS.flatten() % 5),
    "other dimension": lambda z: F.cross_entropy(z, IDS[:, :1].expand(2, V) % 9),
    "soft targets": lambda z: F.cross_entropy(z[0], z[1].softmax(-1)),
    "negative scale": lambda z: compute_loss(z * -1),
    "second operand": lambda z: compute_loss(torch.ones(V) * z),
    "set": create_edit_use(lambda z: z.__setitem__((..., 3), -5.0)),
    "added to": create_edit_use(lambda z: z.add_(torch.arange(V))),
    "view scaled": create_edit_use(lambda z: z[0].mul_(3)),
    "data": create_edit_use(lambda z: z.data.clamp_(max=0.1)),
    "scaled without gradients": create_edit_use(torch.no_grad()(lambda z: z.mul_(2))),
    "applied": create_edit_use(lambda z: z.detach().apply_(abs)),
    "numpy": create_edit_use(lambda z: z.detach().numpy().fill(0.5)),
    "transposed in place": lambda z: F.cross_entropy(z.transpose_(1, 2), LABELS),
    "no gradients": scale_without_gradients,
}


@pytest.mark.parametrize("inside", [True, False], ids=["in forward", "outside"])
@pytest.mark.parametrize("name", FUSED | READ)
def test_use_of_logits_matches_stock(name, inside):
    code, stock = (FUSED | READ)[name], Tiny().double()
    ours = copy_and_convert(stock, fuse_loss=True)

    def run(model):
        return model(IDS, code) if inside else code(model(IDS))

    torch.testing.assert_close(run_step(ours, run), run_step(stock, run))
    assert is_fused(ours) == (name in FUSED)


def test_token_scales_after_a_cap_materialize_the_logits():
    stock = Tiny().double()
    ours = copy_and_convert(stock, fuse_loss=True)

    def run(model):
        return AF.token_log_probs(3 * model(IDS).tanh(), IDS, logit_scale=TOKEN_SCALES).sum()

    torch.testing.assert_close(run_step(ours, run), run_step(stock, run))
    assert not is_fused(ours)


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize("support_ids", [None, SUPPORT_IDS], ids=["all", "support"])
def test_lazy_logits_with_float32_logits_dtype(support_ids, has_hook):
    model = copy_and_convert(Tiny().bfloat16(), fuse_loss=True)
    logits, head = model(IDS), model.head
    actual = AF.token_log_probs(logits, IDS, support_ids=support_ids, logits_dtype=torch.float32)
    assert is_fused(model)
    if has_hook:
        logits.register_hook(lambda gradient: gradient)
    exact = F.linear(model.embed(IDS).sin().float(), head.weight.float(), head.bias.float())
    expected = AF.token_log_probs(exact, IDS, support_ids=support_ids)
    assert_near(*([y, *torch.autograd.grad(y.sum(), head.weight)] for y in (actual, expected)))


def save_and_load(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "read",
    [
        lambda z: torch.tensor(z.tolist()),
        lambda z: torch.from_numpy(z.detach().numpy()),
        lambda z: copy.deepcopy(z.detach()),
        lambda z: pickle.loads(pickle.dumps(z.detach())),
        lambda z: save_and_load(z.detach()),
        lambda z: torch.from_dlpack(z.detach()),
        lambda z: torch.cat([z, z])[:2],
        lambda z: torch.stack(z.unbind(1), 1),
        lambda z: AF.log_softmax(z, -1) + z.logsumexp(-1, keepdim=True),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_reading_gives_the_right_values(read, mode):
    stock = create_causal_model("llama")
    with mode():
        output = copy_and_convert(stock, fuse_loss=True)(**create_text_batch())
    expected = stock(**create_text_batch()).logits
    assert isinstance(output.logits, torch.Tensor)
    torch.testing.assert_close(read(output.logits), expected)
    assert repr(output.logits.detach()) == repr(output.logits.detach() + torch.zeros_like(expected))


def compute_per_token_loss(logits):
    return F.cross_entropy(logits.flatten(0, 1), IDS.flatten(), reduction="none")


WEIGHT_UPDATES = {
    "SGD": lambda model: torch.optim.SGD(model.parameters(), 0.1).step(),
    "fused AdamW": lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
    "halved": lambda model: model.head.weight.data.mul_(0.5),
    "one element": lambda model: model.head.weight.data[3, 3].add_(1),
    "rows swapped": lambda model: model.head.weight.data.copy_(model.head.weight.flip(0)),
    "columns rolled": lambda model: model.head.weight.data.copy_(model.head.weight.roll(2, 1)),
}


@pytest.mark.parametrize("update", WEIGHT_UPDATES)
def test_logits_and_losses_use_the_weight_of_the_forward_pass(update):
    def run(model):
        compute_loss(logits := model(IDS)).backward()
        snapshot = model(IDS).clone().detach()
        WEIGHT_UPDATES[update](model)
        return compute_loss(logits), logits.argmax(-1), logits.detach(), snapshot

    stock = Tiny()
    torch.testing.assert_close(run(copy_and_convert(stock, fuse_loss=True)), run(stock))


@pytest.mark.parametrize("use", [compute_per_token_loss, torch.argmax])
@pytest.mark.parametrize("update", [*WEIGHT_UPDATES][2:])
def test_modified_frozen_weight_raises(update, use):
    model = copy_and_convert(Tiny(1024, 512), fuse_loss=True).requires_grad_(False)
    logits = model(IDS)
    model.load_state_dict(model.state_dict())  # This increments versions, and changes no value.
    compute_per_token_loss(logits)
    WEIGHT_UPDATES[update](model)
    with pytest.raises(RuntimeError, match="frozen weight was modified"):
        use(logits)


def test_weight_copy_is_freed_with_the_logits():
    model = copy_and_convert(Tiny(1024, 512), fuse_loss=True).bfloat16()
    sizes = [live_bytes(lambda: (compute_per_token_loss(z := model(IDS)), z)[:n]) for n in (1, 2)]  # noqa: B023
    assert sizes[0] < model.head.weight.nbytes == pytest.approx(sizes[1] - sizes[0], rel=0.01)


@pytest.mark.parametrize("forward_mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "use",
    [
        lambda z: z[:, :-1].contiguous(),
        lambda z: z[:, :-1].reshape(-1, V),
        lambda z: z.float(),
        lambda z: z.cpu(),
    ],
)
def test_copies_in_inference_mode_match_stock(use, forward_mode):
    def run(model):
        with forward_mode():
            logits = model(IDS)
        with torch.inference_mode():
            return use(logits) + 0

    stock = Tiny().bfloat16()
    torch.testing.assert_close(
        run(copy_and_convert(stock, fuse_loss=True)), run(stock), rtol=0, atol=0
    )


@torch.inference_mode()
def test_generate_with_all_logits_in_inference_mode():
    stock, options = create_causal_model("llama").eval(), {"max_new_tokens": 3, "logits_to_keep": 0}
    tokens = [m.generate(IDS, **options) for m in (copy_and_convert(stock, fuse_loss=True), stock)]
    assert torch.equal(*tokens)


@pytest.mark.parametrize("detach", [torch.detach, torch.no_grad()(torch.clone)])
def test_detached_logits_train_only_a_later_bias(detach):
    model, bias = copy_and_convert(Tiny(), fuse_loss=True), torch.zeros(V, requires_grad=True)
    compute_loss(detach(model(IDS)) + bias).backward()
    assert bias.grad.any() and all(p.grad is None for p in model.parameters())


def test_wider_bias_is_not_rounded():
    stock, bias = Tiny().bfloat16(), 100 + torch.rand(V)
    models = copy_and_convert(stock, fuse_loss=True), stock
    torch.testing.assert_close(*[compute_loss(m(IDS).float() + bias) for m in models])


def test_detached_logits_can_replace_data():
    stock, buffer = Tiny(), torch.zeros(1)
    buffer.data = copy_and_convert(stock, fuse_loss=True)(IDS).detach()
    torch.testing.assert_close(buffer, stock(IDS))


def test_access_that_torch_does_not_report_raises():
    logits = copy_and_convert(Tiny(), fuse_loss=True)(IDS)
    with pytest.raises(RuntimeError):
        torch.utils.dlpack.to_dlpack(logits)
    if torch.version.cuda:  # Other builds of torch cannot forbid reading a data pointer.
        (buffer := torch.zeros(1)).data = logits
        with pytest.raises(RuntimeError, match="fuse_loss"):
            buffer.sum()


def test_saved_tensor_hook_can_read_capped_logits():
    def compute_hooked_loss(model):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: (x.untyped_storage().data_ptr(), x.detach()), lambda packed: packed[1]
        ):
            return model(**create_text_batch()).loss

    stock = create_causal_model("gemma2", final_logit_softcapping=2.0)
    assert_same_step(copy_and_convert(stock, fuse_loss=True), stock, compute_hooked_loss)


def test_head_with_few_classes_is_skipped():
    report = ac.convert(model := nn.Linear(512, 10), fuse_loss=True)
    assert "hardly larger" in report.skipped[0].detail
    assert type(model(torch.ones(4, 512))) is torch.Tensor


@pytest.mark.parametrize("whole_step", [False, True])
def test_second_loss_on_compiled_logits_matches_stock(whole_step):
    def run(model):
        loss, logits = model(IDS, lambda z: (compute_loss(z), z))
        return loss + logits.square().mean()

    torch.compiler.reset()
    stock = Tiny()
    ours = copy_and_convert(stock, fuse_loss=True)
    compiled = torch.compile(ours, backend="aot_eager")
    run_compiled = (
        torch.compile(run, backend="aot_eager") if whole_step else lambda _: run(compiled)
    )
    torch.testing.assert_close(run_step(ours, run_compiled), run_step(stock, run))


def test_logits_do_not_follow_later_changes_to_the_hidden_state_or_bias():
    head, x = copy_and_convert(nn.Linear(8, V), fuse_loss=True), torch.randn(4, 8)
    expected, logits = F.linear(x, head.weight, head.bias), head(x)
    x += 1
    head.bias.data += 1
    torch.testing.assert_close(logits, expected)


def test_autocast_is_that_of_the_heads_call():
    stock = Tiny()

    def run(model):
        with torch.autocast("cpu"):
            logits = model(IDS)
            inside = compute_loss(logits)
        return inside, compute_loss(logits), logits

    for actual, expected in zip(
        run(copy_and_convert(stock, fuse_loss=True)), run(stock), strict=True
    ):
        torch.testing.assert_close(actual, expected, rtol=2**-7, atol=0)


def test_gradient_of_logits_is_available_after_a_fused_loss():
    def run(model):
        loss = compute_loss(logits := model(IDS))
        return torch.autograd.grad(loss, [logits, model.head.weight])

    stock = Tiny()
    torch.testing.assert_close(run(copy_and_convert(stock, fuse_loss=True)), run(stock))


def test_second_derivative_through_a_late_hook_matches_stock():
    def compute_penalty(model):
        loss = compute_loss(logits := model(IDS))
        logits.retain_grad()
        return torch.autograd.grad(loss, model.embed.weight, create_graph=True)[0].square().sum()

    stock = Tiny().double()
    ours = copy_and_convert(stock, fuse_loss=True)
    torch.testing.assert_close(run_step(ours, compute_penalty), run_step(stock, compute_penalty))


def test_replaced_linear_function_runs_and_is_reported(monkeypatch):
    monkeypatch.setattr(F, "linear", lambda x, weight, bias: 2 * x @ weight.T)
    stock = Tiny()
    ours = copy_and_convert(stock, fuse_loss=True)
    assert_same_step(ours, stock, lambda model: compute_loss(model(IDS)))
    assert get_last_step(ours)["logits computed at once: the layer did not call torch's F.linear"]


def test_loss_fuses_with_the_linear_function_and_hooks_of_deepspeed(monkeypatch):
    """These mocks have the names and the behaviour of ZeRO-3's."""

    class PreBackwardFunctionForModule(torch.autograd.Function):
        @staticmethod
        def forward(ctx, output):
            return output.detach()

        @staticmethod
        def backward(ctx, dy):
            calls.append((dy, ours.head.weight.grad))
            return dy

    def zero3_linear_wrap(x, weight, bias=None):
        return x @ weight.T + bias

    monkeypatch.setattr(F, "linear", zero3_linear_wrap)
    stock, calls = Tiny(), []
    ours = copy_and_convert(stock, fuse_loss=True)
    for module in (ours, ours.head):
        module.register_forward_hook(lambda _, args, y: PreBackwardFunctionForModule.apply(y))
    assert_same_step(ours, stock, lambda model: compute_loss(model(IDS)))
    assert is_fused(ours) and calls == [(None, None)] * 2


def test_a_hook_on_the_head_is_called():
    stock = create_causal_model("llama")
    ours = copy_and_convert(stock, fuse_loss=True)
    for model in (stock, ours):
        model.lm_head.register_forward_hook(lambda _, args, logits: logits.flip(-1))
    assert_same_step(ours, stock)
    assert get_last_step(ours)["logits computed for flip"] == 1


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook:FutureWarning")
@pytest.mark.parametrize("register", ["register_backward_hook", "register_full_backward_hook"])
def test_backward_hook_on_head_is_called(register):
    stock, recorded = Tiny(), []
    for model in (copy_and_convert(stock, fuse_loss=True), stock):
        getattr(model.head, register)(lambda _, dx, dy: recorded.append(dy[0].view(-1, V)))
        compute_loss(model(IDS)).backward()
    torch.testing.assert_close(*recorded)


def test_evaluation_needs_no_more_memory_than_training():
    model, ids = copy_and_convert(Tiny(30000), fuse_loss=True), torch.randint(30000, (2, 2048))

    def evaluate():
        return F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())

    training = peak_bytes(lambda: evaluate().backward())
    assert peak_bytes(torch.no_grad()(evaluate)) <= training < ids.numel() * 30000 * 4 / 2


def test_a_compiled_loss_can_read_lazy_logits():
    torch.compiler.reset()
    stock, compiled = Tiny(), torch.compile(compute_loss, backend="aot_eager")
    ours = copy_and_convert(stock, fuse_loss=True)
    assert_same_step(ours, stock, lambda model: compiled(model(IDS)))


@pytest.mark.parametrize("name", ["shifted", "capped", "mixed", "set", "custom Function"])
@pytest.mark.parametrize("inside", [True, False], ids=["in forward", "outside"])
def test_use_of_compiled_logits_matches_stock(name, inside):
    torch.compiler.reset()
    code, stock = (FUSED | READ)[name], Tiny()
    ours = copy_and_convert(stock, fuse_loss=True)

    def run(model):
        return model(IDS, code) if inside else code(model(IDS))

    compiled = torch.compile(ours, backend="aot_eager")
    torch.testing.assert_close(run_step(ours, lambda _: run(compiled)), run_step(stock, run))
    assert is_fused(ours) == (name in FUSED)
