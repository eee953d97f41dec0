"""How a converted model is compared with its original."""

import copy

import torch
from architectures import compute_model_loss, run_step

import activations_cuda as ac
from activations_cuda.conversion.entry import get_entry


def copy_and_convert(model, **options):
    """A converted copy."""
    model = copy.deepcopy(model)
    ac.convert(model, **options)
    return model


def assert_as_accurate(ours, stock, exact, eps):
    """Our results are at most twice as far from the exact ones as stock's.

    Rounding can leave a small tensor of stock's exact by luck. So its distance counts as no less
    than stock's relative distance over all gradients together, and no less than one rounding.
    A gradient that is exactly zero, as that of an attention key's bias is, has only noise for a
    size. It is held to one rounding of the median gradient.
    """
    assert ours.keys() == stock.keys()

    def distances(results):
        return torch.stack([(results[name].double() - exact[name]).norm() for name in exact])

    sizes = torch.stack([value.double().norm() for value in exact.values()])
    actual, stock_errors = distances(ours), distances(stock)
    assert actual[1:].norm() <= 2 * stock_errors[1:].norm()
    typical_error = (stock_errors[1:].norm() / sizes[1:].norm()).clamp(min=eps)
    sizes = torch.where(
        sizes < 1e-12 * sizes[1:].max(), sizes[1:].median() * eps / typical_error, sizes
    )
    ratios = actual / torch.maximum(stock_errors, typical_error * sizes).clamp(min=1e-300)
    assert {name: ratio for name, ratio in zip(exact, ratios, strict=True) if not ratio <= 2} == {}


def assert_same_step(ours, stock, loss=compute_model_loss):
    """One step of `ours` is as accurate as one of `stock`, in float32."""
    exact = run_step(copy.deepcopy(stock).double(), loss)
    assert_as_accurate(
        run_step(ours, loss), run_step(stock, loss), exact, torch.finfo(torch.float32).eps
    )


def get_node_names(result):
    """The name of each node in the graph behind a tensor, such as "Activate"."""
    recorded, pending = set(), [result.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in recorded:
            recorded.add(node)
            pending += [following for following, _ in node.next_functions]
    return [node.name().removesuffix("Backward") for node in recorded]


def get_last_step(model):
    """What the report would say of the latest forward pass, even inside a later wrapper."""
    return +next(filter(None, map(get_entry, model.modules()))).statistics.events


def count_recomputed_activations(model):
    """How many activations, or copies made of them, the latest step will recompute in backward."""
    return get_last_step(model)["activations"]


def is_fused(model):
    """Whether the latest step had a fused loss, and never built its logits."""
    events = [event for event in get_last_step(model) if event.startswith("logits")]
    return events == ["logits fused with a loss"]
