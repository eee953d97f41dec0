"""Random chains of uses of lazy logits, in each grad mode, before and after the weights change.

A converted model must match its unconverted copy in values, dtypes, gradients and errors.
"""

import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from fuzzing import guard_case, is_version_error, parametrize_seeds
from program_steps import DoubleInPlace
from torch import nn

import activations_cuda as ac
import activations_cuda.functional as AF

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.cpu]

CLASSES, FEATURES = 24, 8
GRAD_MODES = [torch.enable_grad] * 4 + [torch.no_grad, torch.inference_mode]


class ScaleGradient(torch.autograd.Function):
    """The factor is positive: two losses whose gradients cancel would leave only rounding noise."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dy):
        return dy * (2 + ctx.saved_tensors[0].cos())


def create_target(shape):
    return (torch.arange(shape.numel()) * 5 % CLASSES).view(shape)


def compute_loss(z, **options):
    if z.dim() == 3 and z.shape[1] == CLASSES:
        return F.cross_entropy(z, create_target(z.shape[::2]), **options)
    z = z.reshape(-1, CLASSES)
    return F.cross_entropy(z, create_target(z.shape[:1]), **options)


def assign_data(m, z):
    buffer = torch.zeros(z.shape, dtype=z.dtype)
    buffer.data = z.detach()
    return buffer + 0


def register_hook(m, z):
    z.register_hook(lambda gradient: None if gradient is None else 3 * gradient)
    return z


def register_node_hook(m, z):
    z.grad_fn.register_prehook(lambda dy: None if dy[0] is None else (dy[0] * 0.5, *dy[1:]))
    return z


def retain_gradient(m, z):
    z.retain_grad()
    m.retained.append(z)
    return z


def cap_under_saved_tensor_hooks(m, z):
    def pack(x):
        return x.untyped_storage().data_ptr(), x.detach().clone()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1]):
        return 3 * torch.tanh(z / 3)


LAZY_USES = [
    lambda m, z: z[:, :-1],
    lambda m, z: z[:, :-1].contiguous(),
    lambda m, z: z[..., 1:, :].reshape(-1, CLASSES),
    lambda m, z: z[0],
    lambda m, z: z.view(-1, CLASSES),
    lambda m, z: z.flatten(0, 1),
    lambda m, z: z.transpose(1, 2),
    lambda m, z: z.contiguous(),
    lambda m, z: z.clone(),
    lambda m, z: z.float(),
    lambda m, z: z.double(),
    lambda m, z: z.to("cpu", torch.float64),
    lambda m, z: z.type_as(m.bias),
    lambda m, z: z * 0.5,
    lambda m, z: z.div_(2),
    lambda m, z: 3 * torch.tanh(z / 3),
    lambda m, z: z.tanh(),
    lambda m, z: z + m.bias,
]
OTHER_USES = [
    lambda m, z: z.detach(),
    lambda m, z: z.detach() + m.bias,
    lambda m, z: z.clone().detach(),
    lambda m, z: z.float() + (m.bias.float() + 100),
    lambda m, z: z.cpu(),
    lambda m, z: z.data * 1,
    lambda m, z: z.argmax(-1).sum() + z,
    lambda m, z: z.log_softmax(-1),
    lambda m, z: z[z.detach().sum(-1) > -1e9],
    lambda m, z: torch.cat([z, z]),
    lambda m, z: torch.tensor([z[0, -1, 1], z[0, -1, 2]]),
    lambda m, z: torch.tensor(z.tolist()),
    lambda m, z: pickle.loads(pickle.dumps(z.detach())),
    lambda m, z: z.transpose_(1, 2),
    lambda m, z: z.add_(m.bias),
    lambda m, z: z.__setitem__((..., 0), -2.0) or z,
    lambda m, z: z.detach().mul_(2),
    lambda m, z: ScaleGradient.apply(z),
    lambda m, z: DoubleInPlace.apply(z),
    assign_data,
    register_hook,
    register_node_hook,
    retain_gradient,
    cap_under_saved_tensor_hooks,
]
LOSSES = [
    compute_loss,
    lambda z: compute_loss(z, reduction="none", label_smoothing=0.1, ignore_index=5).mean(),
    lambda z: -AF.token_log_probs(z, create_target(z.shape[:-1])).mean(),
]
WEIGHT_UPDATES = [
    lambda p: p.detach().mul_(0.5),
    lambda p: p.data.mul_(0.5),
    lambda p: p.data.copy_(p.data.flip(0)),
    lambda p: setattr(p, "data", p.data + 1),
]


class LanguageModel(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, FEATURES).requires_grad_(rng.random() < 0.9)
        self.head = nn.Linear(FEATURES, CLASSES, bias=rng.random() < 0.5)
        self.head.requires_grad_(rng.random() < 0.8)
        self.bias, self.retained = nn.Parameter(torch.randn(CLASSES)), []

    def forward(self, ids):
        return self.head(self.embedding(ids).sin())


def run_chain(model, seed, is_autocast):
    """Yields the outcome of each action. The actions depend only on `seed` and on the errors."""
    rng = random.Random(seed)
    forward_mode = rng.choice(GRAD_MODES)
    with forward_mode(), torch.autocast("cpu", enabled=is_autocast):
        tensors = [model(torch.arange(10).view(2, 5))]
    losses, is_graph_valid = [], True
    for action in [*rng.choices(["lazy", "other", "loss", "step"], [6, 2, 3, 1], k=7), "step"]:
        z = rng.choice([tensors[-1], rng.choice(tensors)])
        mode = rng.choice([forward_mode, forward_mode, rng.choice(GRAD_MODES)])
        try:
            if action == "step":
                if is_graph_valid and (trainable := [x for x in losses if x.requires_grad]):
                    sum(trainable).backward()
                    gradients = [t.grad for t in (*model.parameters(), *model.retained)]
                    yield "gradients", [g if g is not None and g.any() else None for g in gradients]
                update, is_graph_valid = rng.choice(WEIGHT_UPDATES), False
                for parameter in filter(lambda p: p.requires_grad, model.parameters()):
                    update(parameter)
            elif action == "loss":
                with mode():
                    losses.append(loss := rng.choice(LOSSES)(z))
                yield "loss", (loss.detach(), loss.requires_grad)
            else:
                with mode():
                    z = rng.choice(LAZY_USES if action == "lazy" else OTHER_USES)(model, z)
                tensors.append(z)
                yield "metadata", (z.shape, z.dtype, z.requires_grad, z.is_inference())
        except (AttributeError, IndexError, RuntimeError, ValueError) as error:
            yield "error", error
            if action == "step":
                return
    yield "values", [z.detach() for z in tensors]


def check_chain(seed):
    rng = random.Random(-seed)
    torch.manual_seed(seed)
    precision = rng.choice(["float64", "float32", "bfloat16", "autocast"])
    is_autocast = precision == "autocast"
    stock = LanguageModel(rng).to(torch.float32 if is_autocast else getattr(torch, precision))
    ac.convert(ours := copy.deepcopy(stock), fuse_loss=True)
    tolerance = 2**-5 if precision in ("bfloat16", "autocast") else 1e-5
    chains = [run_chain(model, seed, is_autocast) for model in (ours, stock)]
    for (kind, actual), (expected_kind, expected) in zip(*chains, strict=True):
        if expected_kind == "error" and is_version_error(expected) and kind == "gradients":
            return  # A fused loss does not save the logits, so modifying them is harmless.
        if kind == "error" and expected_kind != "error":
            raise actual
        assert kind == expected_kind, expected
        if kind == "error":
            assert type(actual) is type(expected), (actual, expected)
        elif kind == "metadata":
            assert actual == expected
        elif kind == "values":
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
        elif kind == "loss":
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0)
        else:
            magnitude = max([g.abs().max().item() for g in expected if g is not None], default=0)
            torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * magnitude)


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad:UserWarning")
@parametrize_seeds(1200)
def test_random_uses_of_logits_match_stock(seeds):
    for seed in seeds:
        with guard_case(seed):
            check_chain(seed)
