"""Finds nonlinear functions that the monitor has no reader for, and the layers made of them."""

import contextlib
import copy
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from .. import functional as AF
from ..ops.pointwise.catalog import TABLE

#: Pointwise operators that are linear in each operand, or that only select or test elements.
_LINEAR = frozenset(
    {
        *("add", "sub", "rsub", "mul", "div", "true_divide", "neg", "positive", "lerp", "addcmul"),
        *("addcdiv", "clone", "where", "masked_fill", "nan_to_num", "eq", "ne"),
        *("isfinite", "isinf", "isnan", "isneginf", "isposinf"),
    }
)
#: Nonlinear functions whose name is not that of an operator with `torch.Tag.pointwise`.
_UNTAGGED = frozenset({*TABLE, "log_sigmoid", "rrelu", "rpow", "ipow", "rdiv", "expit", "absolute"})
#: A layer that takes a root of a statistic is a norm, and these are not its activations.
_NORM_FUNCTIONS = frozenset({"pow", "square", "sqrt", "rsqrt", "reciprocal"})
_STATISTICS = frozenset({"mean", "sum", "var", "var_mean"})


@functools.lru_cache(1024)
def _classify_function(func: Any) -> tuple[str, bool]:
    """The name of a torch function, and whether it may be an elementwise nonlinearity."""
    name = getattr(func, "__name__", "").strip("_")
    if type(func).__module__ == "torch._ops":
        if not str(func).startswith("aten."):
            return str(func), True  # Another library's operator may be anything.
        name = name.partition(".")[0]
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()  # type: ignore[union-attr]
    is_pointwise = any(torch.Tag.pointwise in getattr(packet, o).tags for o in overloads)
    return name, name in _UNTAGGED or (is_pointwise and name not in _LINEAR)


class NonlinearityFinder:
    """Classifies the torch calls of one forward of `module`."""

    def __init__(self, module: nn.Module) -> None:
        #: The nonlinear functions that were applied, in order, and all functions that were.
        self.nonlinear_names: dict[str, None] = {}
        self.names: set[str] = set()
        #: Tensors that depend only on buffers and integers, as the angles of rotary embeddings do.
        self.constants = WeakTensorKeyDictionary(dict.fromkeys(module.buffers(recurse=False)))

    def _is_constant(self, x: Tensor) -> bool:
        return not x.is_floating_point() or x in self.constants

    def add_call(self, func: Any, operands: list[Tensor]) -> bool:
        """Whether `func` is a nonlinear function of a tensor that depends on the model's input."""
        name, is_nonlinear = _classify_function(func)
        self.names.add(name)
        if name in ("mul", "imul") and len(operands) == 2 and operands[0] is operands[1]:
            name, is_nonlinear = "square", True
        elif name in ("max", "min"):  # With one operand they are reductions.
            is_nonlinear = len(operands) == 2
        if not is_nonlinear or all(
            self._is_constant(x) or isinstance(x, nn.Parameter) for x in operands
        ):
            return False
        self.nonlinear_names[name] = None
        return True

    def add_result(self, result: Any, operands: list[Tensor]) -> None:
        if isinstance(result, Tensor) and all(map(self._is_constant, operands)):
            self.constants[result] = None
        elif operands:  # The call may have written to its first operand.
            is_written = result is operands[0] or result is None
            if is_written and not all(map(self._is_constant, operands)):
                self.constants.pop(operands[0], None)

    def list_nonlinearities(self) -> list[str]:
        is_norm = self.names & _STATISTICS and self.names & {"sqrt", "rsqrt"}
        return [name for name in self.nonlinear_names if not (is_norm and name in _NORM_FUNCTIONS)]


@contextlib.contextmanager
def preserve_random_state(device: torch.device) -> Iterator[None]:
    state = random.getstate()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(state)


def copy_elementwise_forward(module: nn.Module, x: Tensor) -> Callable[..., Tensor] | None:
    """The `forward` of a copy of `module`, if it is an elementwise function of inputs like `x`."""
    state = (*module.parameters(), *module.buffers())
    if any(sum(size > 1 for size in tensor.shape) > 1 for tensor in state):
        return None  # It holds a weight matrix.
    try:
        forward = copy.deepcopy(module).requires_grad_(False).forward
        with torch.no_grad():
            AF.derivative(x[:1] if x.dim() > 1 else x, forward)
    except Exception:  # Arbitrary code, on an input that it may not take.
        return None
    return forward
