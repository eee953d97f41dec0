"""The steps of a random program. Each takes the module and two earlier tensors, and returns one."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack

import activations_cuda.functional as AF

ROWS, WIDTH = 16, 12


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.name = "reversed"  # It hides the method of that name.
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dy):
        return -dy * ctx.saved_tensors[0].cos()


def create_edit_step(edit):
    """Edits a fresh result of each kind that is recomputed, or that is an operand."""

    def step(m, a, b):
        h = m.rng.choice([F.silu, m.norm, m.batch_norm, m.linear, lambda x: x * b])(a)
        edit(m, h, b)
        return h

    return step


def edit_after_widening(m, a, b):
    narrow = a.float()
    wide = narrow.double()
    narrow += 1
    return wide * wide + narrow


def edit_a_copy_without_gradients(m, a, b):
    h = F.silu(a)
    copied = h.clone()
    with torch.no_grad():
        copied.mul_(2)
    return h * copied


def add_a_narrower_term(m, a, b):
    narrow = b.float()
    total = m.norm(a) + m.linear(a + narrow) + m.norm(m.batch_norm(a) + narrow)
    narrow += 1
    return total + narrow


def edit_operand(m, a, b):
    z = m.linear(a)
    h = F.gelu(z)
    z.data.mul_(2)
    return m.linear(h)


def edit_saved_tensor(m, a, b):
    h = F.gelu(a)
    y = m.linear(h)
    h.data.mul_(2)
    return y


def write_through_an_early_alias(m, a, b):
    z = m.linear(a)
    alias = z.detach().numpy()
    h = F.silu(z)
    alias *= 0.5
    return m.linear(h)


def hook_gate(m, a, b):
    h = F.silu(a)
    m.rng.choice([h.register_hook, h.grad_fn.register_prehook])(lambda _: m.events.append("hook"))
    h.register_hook(lambda gradient: 3 * gradient)
    return h * b


def store_gate(m, a, b):
    m.intermediates.append(h := F.silu(a))
    return h * b


def differentiate_inside(m, a, b):
    h = F.mish(a)
    return torch.autograd.grad(m.linear(h * b).sin().sum(), h, create_graph=True)[0]


def change_dropout(m, a, b):
    m.drop.p = m.rng.choice([0.0, 0.1, 0.5, 1.0])
    m.drop.inplace = m.rng.random() < 0.3
    return m.drop(F.gelu(a))


def build_on_first_use(m, a, b):
    if not hasattr(m, "late"):
        m.late = nn.Linear(WIDTH, WIDTH, dtype=torch.float64)
    return m.late(F.silu(a))


def record_types(m, a, b):
    h = m.activation(a)
    m.events.append((type(h), type(m.linear), h.stride(), h.requires_grad))
    return h


def run_without_gradients(m, a, b):
    with torch.no_grad():
        h = F.silu(a)
    return m.linear(h) * b


def run_under_saved_tensor_hooks(m, a, b):
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: m.events.append(0) or x.detach(), lambda x: x
    ):
        return m.linear(a * b)


def run_packed_gate(m, a, b):
    gate, up = torch.cat([a, b], 1).chunk(2, 1)
    return up * F.gelu(gate, approximate="tanh")


def add_residual(m, a, b):
    h = m.batch_norm(a)
    h += F.relu(b)
    return F.relu(h, inplace=True)


def create_checkpoint_step(reentrant):
    return lambda m, a, b: checkpoint(m.block, F.silu(a), use_reentrant=reentrant)


#: Stock differentiates any sequence of these.
VALID_STEPS = [
    *[
        lambda m, a, b, f=f: f(a)
        for f in (F.silu, F.gelu, F.relu, F.relu6, F.mish, F.elu, F.hardswish, F.softplus)
    ],
    *[lambda m, a, b, f=f: f(a) for f in (torch.sigmoid, torch.tanh, AF.gelu, AF.relu)],
    *[lambda m, a, b, name=name: getattr(m, name)(a) for name in ("norm", "batch_norm", "block")],
    *[lambda m, a, b: m.linear(a)] * 5,
    *[lambda m, a, b: a * b, lambda m, a, b: a + b, lambda m, a, b: F.silu(a) * b] * 2,
    *[lambda m, a, b, f=f: f(m.batch_norm(a)) for f in (F.relu, F.relu6, F.silu, F.leaky_relu)],
    lambda m, a, b: F.group_norm(a, 3, m.norm.weight),
    lambda m, a, b: F.rms_norm(a, (WIDTH,), m.norm.weight),
    lambda m, a, b: F.softmax(a, 1),
    lambda m, a, b: a * m.norm.weight + m.norm.bias,
    lambda m, a, b: 2 * a + 1,
    lambda m, a, b: a * b[:, :1],
    lambda m, a, b: a * a,
    lambda m, a, b: a.T.contiguous().T,
    lambda m, a, b: a.T.reshape(ROWS, WIDTH),
    lambda m, a, b: a[torch.randint(ROWS, (ROWS,))],
    lambda m, a, b: a[:1].expand(ROWS, WIDTH),
    lambda m, a, b: a.amax(1, keepdim=True) * b,
    lambda m, a, b: m.linear(a.detach()) + b,
    lambda m, a, b: ReverseGradient.apply(F.silu(a)) * b,
    lambda m, a, b: torch.func.grad(lambda z: F.gelu(z).sin().sum())(a),
    lambda m, a, b: torch.vmap(m.linear)(F.silu(a)),
    lambda m, a, b: a if m.rng.random() < 0.5 else m.activation(a),
    create_edit_step(lambda m, h, b: h.mul_(b)),
    create_edit_step(lambda m, h, b: h.add_(b)),
    lambda m, a, b: F.relu6(m.batch_norm(a)).mul_(b),
    lambda m, a, b: AF.snake(a, m.norm.weight, 2.0),
    lambda m, a, b: F.prelu(a, m.norm.bias),
    create_edit_step(lambda m, h, b: h[:, :3].zero_()),
    create_edit_step(lambda m, h, b: h.data.round_()),
    create_edit_step(lambda m, h, b: h.detach().mul_(2)),
    create_edit_step(lambda m, h, b: h.detach().numpy().fill(0.5)),
    create_edit_step(lambda m, h, b: F.relu(h, inplace=True)),
    create_edit_step(lambda m, h, b: F.silu(h, inplace=True)),
    create_edit_step(lambda m, h, b: F.relu6(h[:4], inplace=True)),
    create_edit_step(lambda m, h, b: F.elu(h, inplace=True)),
    edit_after_widening,
    edit_a_copy_without_gradients,
    add_a_narrower_term,
    edit_operand,
    edit_saved_tensor,
    write_through_an_early_alias,
    hook_gate,
    store_gate,
    differentiate_inside,
    change_dropout,
    build_on_first_use,
    record_types,
    run_without_gradients,
    run_under_saved_tensor_hooks,
    run_packed_gate,
    add_residual,
    create_checkpoint_step(False),
]


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy


def create_stale_view(m, a):
    """A view whose base was modified afterwards, so that autograd has to rebuild its node."""
    base = m.norm(a)
    view = base.view(ROWS, WIDTH)
    base += 1
    return view


def store_statistic(m, a, b):
    """A branch that saves `a`, and that backward never runs."""
    m.statistics.append(m.rng.choice([torch.square, F.silu, m.norm, m.linear])(a).mean())
    return a


def add_block_in_place(m, a, b):
    h = m.linear(a)
    if m.rng.random() < 0.5:
        store_statistic(m, h, b)
    h += m.linear(m.rng.choice([F.relu, m.squared_relu, F.tanhshrink, m.tanhshrink])(h))
    return h


def edit_logits_after_loss(m, a, b):
    logits = m.linear(a)
    loss = F.cross_entropy(logits, torch.arange(ROWS) % WIDTH)
    m.rng.choice([logits.detach(), logits.data]).div_(3)
    return loss * b


def write_saved_tensor(m, a, b):
    z = m.linear(a)
    h = F.silu(z)
    y, target = m.linear(h), m.rng.choice([z, h]).detach()
    m.rng.choice(
        [lambda: target.apply_(abs), lambda: torch.from_dlpack(to_dlpack(target)).abs_()]
    )()
    return y


VALID_STEPS += [
    lambda m, a, b: ReverseGradient.apply(create_stale_view(m, a)),
    lambda m, a, b: m.hooked(create_stale_view(m, a)),
    lambda m, a, b: DoubleInPlace.apply(m.norm(a).view(ROWS, WIDTH)),
    lambda m, a, b: F.logsigmoid(a.T).T * b,
    lambda m, a, b: m.snake(a.T).T,
    lambda m, a, b: m.snake(a.view(2, -1, WIDTH).mT).mT.reshape(ROWS, WIDTH),
    lambda m, a, b: m.squared_relu(a),
    lambda m, a, b: a.view_as(a),
    lambda m, a, b: a.float().double(),
    store_statistic,
    add_block_in_place,
    edit_logits_after_loss,
    write_saved_tensor,
]


def edit_gate(m, a, b):
    """Modifies a gate's activation before or after its product, with or without a new version."""
    h = F.silu(m.linear(a))
    target = m.rng.choice([h.detach, lambda: h.data])()
    if m.rng.random() < 0.5:
        target.mul_(2)
    return h * b


def reuse_gate(m, a, b):
    h = F.gelu(a)
    return h * b + a * h + h


def create_module_step(name, reentrant=None):
    """Calls a child, in a checkpoint unless `reentrant` is None."""

    def step(m, a, b):
        module, x = getattr(m, name), a if reentrant is None else m.norm(a)
        y = module(x) if reentrant is None else checkpoint(module, x, use_reentrant=reentrant)
        # Chained MLPs would otherwise grow until a later `sin` is ill-conditioned.
        return y.clamp_(-4, 4) if m.rng.random() < 0.5 else y.tanh()

    step.module_name = name
    return step


MODULE_NAMES = ("adapted", "mlp")
VALID_STEPS += [edit_gate, reuse_gate]
VALID_STEPS += [create_module_step(name, mode) for name in MODULE_NAMES for mode in (None, False)]
GATE_STEPS = [edit_gate, reuse_gate, hook_gate, store_gate, run_packed_gate, differentiate_inside]
#: These write without incrementing a version counter.
UNVERSIONED_STEPS = [
    edit_operand,
    edit_saved_tensor,
    write_saved_tensor,
    write_through_an_early_alias,
]
REENTRANT_STEPS = [
    create_checkpoint_step(True),
    lambda m, a, b: checkpoint(m.block, create_stale_view(m, a), use_reentrant=True),
]
REENTRANT_STEPS += [create_module_step(name, True) for name in MODULE_NAMES]
#: Reentrant checkpointing does not support `torch.autograd.grad`.
AUTOGRAD_GRAD_STEPS = [store_gate, differentiate_inside]
#: These modify an earlier tensor, so stock may raise in forward or in backward.
IN_PLACE_STEPS = [
    lambda m, a, b: a.add_(1),
    lambda m, a, b: a.add_(m.linear(F.relu(a))),
    lambda m, a, b: a.mul_(b.tanh()),
    lambda m, a, b: a[:, :3].zero_().sum() + b,
    lambda m, a, b: a.detach().mul_(0.5) + b,
    lambda m, a, b: torch.mul(b.detach(), 2, out=a.detach()) + b,
    lambda m, a, b: F.relu(a, inplace=True),
    lambda m, a, b: F.silu(a, inplace=True),
    lambda m, a, b: DoubleInPlace.apply(a),
]
