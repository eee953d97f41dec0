"""Compares the package with PyTorch while private names of torch are hidden from the package.

torch needs the names itself, so they are hidden from `getattr` in `torch_private` alone, and stay
hidden. A forked child imports the package for each set of hidden names.
"""

import importlib.abc
import importlib.machinery
import os
import runpy
import sys
import traceback

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

MODULE = "activations_cuda.dispatch.torch_private"
#: These are looked up when an operator is registered.
OPERATOR_NAMES = ["_C._dispatch_call_boxed", "_handle"]
#: The fallback of each sends calls to the reference, which would leave the other fallbacks unused.
#: So the first run hides every name, and each later run restores one more of these.
MASKING_NAMES = [
    "_C._are_functorch_transforms_active",
    "autograd.forward_ad._current_level",
    "_C._has_storage",
]


class HidingFinder(importlib.abc.MetaPathFinder):
    def __init__(self, hidden_names):
        self.attributes = {name.rpartition(".")[2] for name in hidden_names}

    def get_attribute(self, owner, name, *default):
        return getattr(object() if name in self.attributes else owner, name, *default)

    def find_spec(self, name, path, target=None):
        if name != MODULE:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            module.getattr = self.get_attribute
            execute(module)

        spec.loader.exec_module = exec_module
        return spec


def compute_results(functional, x, target):
    def compute_loss(x):
        hidden = functional.leaky_relu(functional.gelu(x) * 2, inplace=True)
        return functional.cross_entropy(functional.softmax(hidden, -1), target)

    loss = compute_loss(x)
    (gradient,) = torch.autograd.grad(loss, x, retain_graph=True)
    (batched,) = torch.autograd.grad(loss, x, torch.ones(2), True, is_grads_batched=True)
    (first,) = torch.autograd.grad(loss, x, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), x)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(functional.gelu(forward_ad.make_dual(x, x))).tangent
    per_sample = torch.func.vmap(torch.func.grad(compute_loss))(x.detach()[None])
    return loss, gradient, batched, second, tangent, per_sample


def check_without(hidden_names, x, target, expected):
    sys.meta_path.insert(0, HidingFinder(hidden_names))
    import activations_cuda as ac

    torch.testing.assert_close(compute_results(ac.functional, x, target), expected)
    assert set(hidden_names) <= set(sys.modules[MODULE].MISSING)
    assert ac.MLP(7, 3)(x).shape == x.shape
    assert ac.LinearCrossEntropyLoss(7, 5)(x, target).isfinite()


def list_names():
    """Runs the module on its own, so that this process registers no operator."""
    directory = importlib.machinery.PathFinder.find_spec("activations_cuda").origin
    path = os.path.join(os.path.dirname(directory), "dispatch", "torch_private.py")
    return [*dict.fromkeys(runpy.run_path(path)["NAMES"]), *OPERATOR_NAMES]


def main():
    torch.set_num_threads(1)
    torch.autograd.set_multithreading_enabled(False)
    x, target = torch.randn(5, 7, requires_grad=True), torch.arange(5)
    names, failures = list_names(), []
    expected = compute_results(F, x, target)
    torch.testing.assert_close(expected, expected)  # Imports what the children would each import.
    for visible_count in range(len(MASKING_NAMES) + 1):
        hidden_names = [name for name in names if name not in MASKING_NAMES[:visible_count]]
        if (pid := os.fork()) == 0:
            try:
                check_without(hidden_names, x, target, expected)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if os.waitpid(pid, 0)[1] != 0:
            failures.append(MASKING_NAMES[:visible_count])
    assert not failures, failures


if __name__ == "__main__":
    main()
