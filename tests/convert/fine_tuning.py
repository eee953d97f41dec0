"""Small decoders with adapters and checkpoints, and their comparison with stock."""

import contextlib
import copy
import warnings

import peft
import torch
from architectures import compute_model_loss, create_causal_model, run_step
from comparison import assert_as_accurate
from torch.utils._python_dispatch import TorchDispatchMode


class MatmulCounter(TorchDispatchMode):
    product_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.startswith(("mm.", "addmm")):
            self.product_count += args[-2].numel() * args[-1].shape[1]
        return func(*args, **kwargs or {})


def add_adapter(model, **options):
    torch.manual_seed(1)
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    with warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(model, peft.LoraConfig(**defaults | options))


def create_model(name="llama", lora=None, checkpointing=None, dtype=torch.float32):
    """`lora` has the adapter's options. `checkpointing` is None or the value of `use_reentrant`."""
    model = create_causal_model(name, num_hidden_layers=1).to(dtype)
    if checkpointing is not None:
        with warnings.catch_warnings(action="ignore"):
            model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    return model if lora is None else add_adapter(model, **lora)


def create_loss_function(context=contextlib.nullcontext):
    """The model's loss, with only its forward pass inside `context()`."""

    def compute_loss(model):
        with context():
            return compute_model_loss(model)

    return compute_loss


def enable_autocast():
    return torch.autocast("cpu", torch.bfloat16)


def assert_same_bfloat16_step(ours, stock, context=enable_autocast):
    exact, loss = run_step(copy.deepcopy(stock).double()), create_loss_function(context)
    eps = torch.finfo(torch.bfloat16).eps
    assert_as_accurate(run_step(ours, loss), run_step(stock, loss), exact, eps)


@contextlib.contextmanager
def observe_all_modules():
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        yield
