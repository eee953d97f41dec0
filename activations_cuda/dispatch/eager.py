"""Eager calls without Python, by the optional C++ module in csrc/eager/.

The module records the operators that a function calls, and replays them for later calls with the
same constants, tensor metadata and thread state. Every check and formula therefore stays in Python.
"""

import importlib.util
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import native
from .backends import choices

NATIVE = "native"


def get_module_path() -> Path:
    """The module uses unstable ABIs, so its name identifies the builds of torch and Python."""
    build = f"torch-{torch.__version__}-{torch.version.git_version[:8]}"
    return native.LIBRARIES / f"eager.{build}{sysconfig.get_config_var('EXT_SUFFIX')}"


def load_module(path: Path) -> tuple[Any, str | None]:
    """The module, or None and the reason why it is unavailable."""
    if not path.exists():
        others = ", ".join(other.name for other in path.parent.glob("eager.*"))
        reason = f"only {others} was built" if others else "it was not built"
        return None, f"This torch and Python need {path.name}, and {reason}: {native.REBUILD}"
    spec: Any = importlib.util.spec_from_file_location("activations_cuda.lib.eager", path)
    try:
        loaded = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(loaded)
    except ImportError as error:
        return None, f"{path} does not load ({error}): {native.REBUILD}"
    return loaded, None


module, unavailable_reason = load_module(get_module_path())


def call_cached(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`function(*arguments)`, replayed in C++ if an equivalent call has run on native kernels.

    `function` is defined at module level, and has no effect other than its operators. It may read
    its arguments' metadata, grad mode and autocast, but no other mutable state.
    """
    if is_dynamo_compiling() or module is None or not choices[-1].allows_native:
        return function(*arguments)
    return module.call(function, arguments)


def is_recording(backend: Any) -> bool:
    """Whether an operation on `backend` must run by `record_operation`."""
    if is_dynamo_compiling() or module is None:
        return False
    return backend == NATIVE and module.is_recording()


def record_operation(operation: Any, options: Any, inputs: tuple[Any, ...]) -> Any:
    """The results of `operation`, whose `grad_fn` is the C++ node."""
    needs = tuple([tensor is not None and tensor.requires_grad for tensor in inputs])
    call = EagerCall(operation.__name__, operation.is_in_place, operation, options, needs)
    results = module.record_operation(call, inputs)
    return results[0] if operation.result_count == 1 else results


class EagerCall(NamedTuple):
    """An operation with its options, as the C++ module calls it."""

    name: str
    is_in_place: bool
    operation: Any
    options: Any
    needs: tuple[bool, ...]

    def run_forward(self, *inputs: Any) -> tuple[Sequence[Tensor], Sequence[Tensor | None]]:
        """The results, and the tensors to save for backward."""
        outputs = self.operation.forward(NATIVE, self.options, *inputs)
        outputs = (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)
        result_count = self.operation.result_count
        return outputs[:result_count], self.operation.get_saved(inputs, outputs, result_count)

    def run_backward(self, *arguments: Any) -> list[Tensor | None]:
        """Each input's gradient, given each result's gradient and then the saved tensors."""
        return self._call_backward(self.operation.run_backward, arguments)

    def trace_backward(self, *arguments: Any) -> list[Tensor | None]:
        """`run_backward` under compiled autograd, whose fake tensors stand for plain ones."""
        if torch.is_grad_enabled():
            return self.run_backward(*arguments)
        return self._call_backward(self.operation.call_backward, arguments)

    def _call_backward(self, backward: Any, arguments: tuple[Any, ...]) -> list[Tensor | None]:
        count = self.operation.result_count
        upstream = arguments[0] if count == 1 else arguments[:count]
        gradients = backward(NATIVE, self.options, self.needs, upstream, *arguments[count:])
        return [
            gradients[index] if need and index < len(gradients) else None
            for index, need in enumerate(self.needs)
        ]
