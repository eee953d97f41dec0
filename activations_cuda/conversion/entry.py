"""The state of a converted module, and the dispatch of its calls.

The instance overrides the method that `nn.Module.__call__` delegates to. Unlike `forward`, no
library wraps that method. Unlike a hook, it handles KeyboardInterrupt and keeps torch's fast paths.
"""

import dataclasses
import threading
from collections import UserDict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ..dispatch.modes import is_transformed
from . import layers, lazy_logits, lora, mlp, policy, torch_private
from .recompute import GateScope, Scope, can_open_gate_scope
from .report import StepStatistics
from .torch_private import CALL, REPLICATE, call_module

_ENTRY = "_activations_cuda"


@dataclasses.dataclass
class Entry:
    """A stored format: give a new field a default, and migrate a renamed one."""

    statistics: StepStatistics
    #: The indices in `named_modules` of the module and of its last descendant.
    span: tuple[int, int] = (0, 0)
    #: The ratio of its activations' size to its input's. Zero opens no scope.
    growth: float = 0.0
    #: See `layers.create_plan`.
    layer: dict[str, Any] | None = None
    #: Whether its logits are lazy.
    is_head: bool = False
    #: An upper estimate of the elements that recomputation frees, for each element of its input.
    total_growth: float = 0.0
    #: An upper estimate of the number of tensors that those elements are in.
    tensor_count: int = 1
    #: Whether it is a LoRA layer of peft.
    is_lora: bool = False
    #: For a gated MLP, the ratio of its hidden width to its input's. Otherwise zero.
    gate_growth: float = 0.0
    #: For an MLP that runs in tiles. See `mlp.create_plan`.
    tiling: dict[str, Any] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Format 2 stores `statistics` as `ledger`."""
        vars(self).update({"statistics" if k == "ledger" else k: v for k, v in state.items()})


class _ThreadState(threading.local):
    #: None outside converted modules. Inside one, whether it has opened no scope, has opened one,
    #: or has classified the step as too small for one.
    context: Literal[None, "call", "scope", "small step"] = None


_THREAD = _ThreadState()


@torch_private.skip_frame_recursively
def _select_runner(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """The function that runs this call, or None for stock PyTorch. This runs on every call."""
    if (entry := vars(module).get(_ENTRY)) is None:  # `module.compile()` persists after `revert`.
        return None
    if entry.is_head:
        return _run_head
    if entry.is_lora:
        return _run_lora
    if entry.gate_growth and _should_open_gate_scope(entry, args, kwargs):
        return _run_gated_block
    default = _run_forward if entry.tiling else None
    if entry.layer is None and not (entry.growth and torch.is_grad_enabled()):
        return default
    is_recording = (context := _THREAD.context) == "scope" and _can_record()
    if entry.layer is not None:
        use_kernel = not kwargs and layers.should_use_kernel(entry.layer, args, is_recording)
        return _run_layer if use_kernel else None
    if context == "small step":
        x, thresholds = args[0] if args else None, policy.PART_OF_A_SMALL_STEP
        is_large = type(x) is Tensor and policy.reaches_threshold(x, thresholds, entry.growth)
        return _run_block if is_large else default
    return default if is_recording else _run_block


def _should_open_gate_scope(entry: Entry, args: Any, kwargs: dict[str, Any]) -> bool:
    """This must be the same in both runs of a checkpoint, so it reads no state of the thread."""
    if not can_open_gate_scope():
        return False
    x = next(_find_tensors((*args, *kwargs.values())), None)
    if x is None or x.is_meta:
        return False
    return policy.count_elements(x) * entry.gate_growth >= policy.HOOKED_GATE[not x.is_cpu]


def _can_record() -> bool:
    return policy.can_control_saved_tensors() and not is_transformed()


@torch_private.skip_frame
def _call_converted(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():
        entry: Any = getattr(module, _ENTRY, None)
        is_head = entry is not None and entry.is_head
        if is_head and lazy_logits.should_break_graph(module, args):
            return torch.compiler.disable(_call_converted)(module, *args, **kwargs)
        return call_module(module, *args, **kwargs)
    run = _select_runner(module, args, kwargs)
    if run is None or is_compiling():
        return call_module(module, *args, **kwargs)
    if torch_private.is_compiler_active() and run is not _run_head:
        return call_module(module, *args, **kwargs)
    return _run_in_context(run, module, args, kwargs)


@torch_private.skip_frame_recursively
def _run_in_context(run: Any, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    entry, outer_context = vars(module)[_ENTRY], _THREAD.context
    if outer_context is None and not torch_private.is_in_backward():
        entry.statistics.begin_call(*entry.span)
    try:
        _THREAD.context = outer_context or "call"
        return run(module, entry, args, kwargs)
    finally:
        _THREAD.context = outer_context


def _call_with_forward(module: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `module` with its hooks. `forward(*args)` runs first, and returns None to decline."""

    def override(*args: Any, **kwargs: Any) -> Any:
        vars(module).pop("forward", None)
        has_one_tensor = not kwargs and len(args) == 1 and isinstance(args[0], Tensor)
        y = forward(*args) if has_one_tensor else None
        return module.forward(*args, **kwargs) if y is None else y

    if "forward" in vars(module):
        return call_module(module, *args, **kwargs)
    if not torch_private.has_hooks(module):
        return override(*args, **kwargs)
    # Hooks must not change what a layer saves, since a checkpoint may run it again without them.
    vars(module)["forward"] = override
    try:
        return call_module(module, *args, **kwargs)
    finally:
        vars(module).pop("forward", None)


def _run_layer(module: nn.Module, entry: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    forward = partial(layers.run_plan, module, entry.layer, entry.statistics)
    return _call_with_forward(module, forward, args, kwargs)


def _run_lora(module: nn.Module, entry: Entry, args: Any, kwargs: dict[str, Any]) -> Any:
    if "forward" in vars(module) or kwargs or len(args) != 1:
        reason = "its forward is replaced, or has more arguments"
        entry.statistics.count_forward_event(f"LoRA layers left to peft: {reason}")
    forward = partial(lora.run_lora_layer, module, entry.statistics)
    return _call_with_forward(module, forward, args, kwargs)


def _run_forward(module: nn.Module, entry: Entry, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `module`, in tiles if it has a plan for them."""
    if entry.tiling is None:
        return call_module(module, *args, **kwargs)
    if "forward" in vars(module):
        entry.statistics.count_forward_event("MLPs not tiled: its forward is replaced")
    forward = partial(mlp.run_plan, module, entry.tiling, entry.statistics)
    return _call_with_forward(module, forward, args, kwargs)


def _run_gated_block(module: nn.Module, entry: Entry, args: Any, kwargs: dict[str, Any]) -> Any:
    with GateScope(entry.statistics):
        return _run_forward(module, entry, args, kwargs)


def _run_head(module: nn.Module, entry: Entry, args: Any, kwargs: dict[str, Any]) -> Any:
    with lazy_logits.HeadMode(module, entry.statistics) as mode:
        if lazy_logits.has_deepspeed_linear(module):
            return _call_with_forward(module, mode.run_builtin_linear, args, kwargs)
        return call_module(module, *args, **kwargs)


def _run_block(module: nn.Module, entry: Entry, args: Any, kwargs: dict[str, Any]) -> Any:
    events = entry.statistics.events
    if not _can_record():
        events["calls left to a checkpoint, saved-tensor hooks or a transform"] += 1
    elif not (inputs := [*_find_tensors((*args, *kwargs.values()))]):
        events["calls with no plain tensor to judge their size by"] += 1
    elif not _is_large_step(module, entry, largest := max(inputs, key=policy.count_elements)):
        events["calls too small to gain"] += 1
        _THREAD.context = "small step"
    elif not largest.is_meta and any(x.requires_grad for x in chain(inputs, module.parameters())):
        _THREAD.context = "scope"
        min_elements = min(
            policy.get_threshold(largest, policy.RECOMPUTED_TENSOR),
            _get_element_budget(module, largest) // entry.tensor_count,
        )
        with Scope(entry.statistics, max(min_elements, 2)):
            return _run_forward(module, entry, args, kwargs)
    return _run_forward(module, entry, args, kwargs)


def _is_large_step(module: nn.Module, entry: Entry, x: Tensor) -> bool:
    """Whether a scope hides its overhead on input `x`, or frees too much memory to omit."""
    thresholds = policy.IMAGE_STEP if x.dim() > 3 else policy.STEP
    if policy.reaches_threshold(x, thresholds, entry.growth):
        return True
    return policy.count_elements(x) * entry.total_growth >= _get_element_budget(module, x)


def _get_element_budget(module: nn.Module, x: Tensor) -> int:
    example = x if x.is_floating_point() else next(module.parameters(), x)
    return int(policy.get_memory_budget(x.device)) // max(example.element_size(), 2)


def _find_tensors(values: Iterable[Any], depth: int = 2) -> Iterator[Tensor]:
    for value in values:
        if type(value) in (Tensor, nn.Parameter):
            yield value
        elif depth and isinstance(value, list | tuple):
            yield from _find_tensors(value, depth - 1)
        elif depth and isinstance(value, dict | UserDict):
            yield from _find_tensors(value.values(), depth - 1)


def _create_overrides(module: nn.Module) -> dict[str, Any]:
    """The instance's overrides. They refer to it, so every copy of it needs new ones."""
    return {
        CALL: partial(_call_converted, module),
        REPLICATE: partial(_replicate_module, module),
        "__reduce_ex__": partial(_reduce_module, module),
    }


def _replicate_module(module: nn.Module) -> nn.Module:
    """For `nn.DataParallel`."""
    replica = getattr(type(module), REPLICATE)(module)
    vars(replica).update(_create_overrides(replica))
    return replica


def _reduce_module(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """For `copy` and `pickle`."""
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    create, arguments, state, *rest = (*reduced, None) if len(reduced) == 2 else reduced
    if not (isinstance(state, dict) and _ENTRY in state):
        return reduced
    overrides = _create_overrides(module)
    state = {name: value for name, value in state.items() if name not in overrides}
    return restore, (create, arguments), state, *rest


def restore(create: Any, arguments: tuple[Any, ...], *_: Any) -> nn.Module:
    """Pickles refer to this function by name. Format 2 passes a third argument."""
    module = create(*arguments)
    vars(module).update(_create_overrides(module))
    return module


def get_entry(module: nn.Module) -> Entry | None:
    return vars(module).get(_ENTRY)


def install_entry(module: nn.Module, entry: Entry) -> None:
    if get_entry(module) != entry:
        vars(module).update({_ENTRY: entry, **_create_overrides(module)})


def remove_entry(module: nn.Module) -> None:
    if get_entry(module) is not None:
        for name in (_ENTRY, *_create_overrides(module)):
            del vars(module)[name]
