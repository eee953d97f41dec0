"""The hooks that feed a `Health` while a model runs."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_compiling
from torch.utils.hooks import RemovableHandle

from ..dispatch import torch_private
from ..dispatch.modes import is_plain, is_transformed
from ..ops.custom.function import is_evaluating
from ..ops.pointwise import catalog
from ..options import FLOATS, check_integer
from . import layers, units
from .calls import Call, CallRecorder
from .health import Health
from .nonlinearities import copy_elementwise_forward, preserve_random_state
from .statistics import LayerStatistics


@contextlib.contextmanager
def monitor(model: nn.Module, *, unit_dim: int | None = None) -> Iterator[Health]:
    """Gather the health of every activation layer while the block runs.

    Args:
        model: A stock or converted model. Its results do not change.
        unit_dim: The dimension that counts units. By default it is found for each layer.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {model!r:.80}")
    session = _Monitor(model, None if unit_dim is None else check_integer("unit_dim", unit_dim))
    try:
        session.attach()
        yield session.health
    finally:
        session.detach()


@dataclass
class _Frame:
    """One running forward of a monitored module. A block has a call recorder."""

    module: nn.Module
    recorder: CallRecorder | None = None
    #: Whether it was recorded as one activation, which covers everything that it calls.
    is_recorded_whole: bool = False
    has_rows: bool = False


class _Monitor:
    def __init__(self, model: nn.Module, unit_dim: int | None) -> None:
        self.model, self.unit_dim, self.health = model, unit_dim, Health()
        self.modules = list(model.modules())
        self.remove_hooks: list[Callable[[], None]] = []
        self.gradient_hooks: list[RemovableHandle] = []
        #: The monitored layers now running, innermost last.
        self.running: list[_Frame] = []

    def attach(self) -> None:
        paths: dict[nn.Module, list[str]] = {}
        for path, module in self.model.named_modules(remove_duplicate=False):
            paths.setdefault(module, []).append(path)
        probes = []
        for module, (path, *_) in paths.items():
            if layers.is_script(module) or torch_private.is_compiled(module):
                self.health.opaque_paths.append(path)
            # The wrapper that `torch.compile` returns has a `forward` of its own.
            is_wrapper = torch_private.is_compiled(module) and "forward" in vars(module)
            if not (layers.is_script(module) or is_wrapper):
                probes.append(_LayerProbe(self, module, path))
        probes = [p for p in probes if p.is_block or p.is_recurrent or p.activation is not None]
        if not probes:
            raise ValueError(f"model has no activation layer, got {type(self.model).__name__}")
        for probe in probes:
            owner = self._find_owner(paths[probe.module])
            self._register_hooks(owner, probe.start_counting, probe.stop_counting)
            self._register_hooks(probe.module, probe.enter, probe.leave)

    def detach(self) -> None:
        for remove_hook in (*self.remove_hooks, *(handle.remove for handle in self.gradient_hooks)):
            remove_hook()
        # KeyboardInterrupt skips the hooks that follow a forward.
        while self.running:
            self.pop()

    def pop(self) -> None:
        if (recorder := self.running.pop().recorder) is not None:
            recorder.__exit__(None, None, None)

    def _find_owner(self, paths: list[str]) -> nn.Module:
        """The innermost module with a `forward` that holds all of these paths."""
        parts = paths[0].split(".")[:-1]
        while parts:
            path = ".".join(parts)
            owner = self.model.get_submodule(path)
            shared = all(other.startswith(f"{path}.") for other in paths)
            if shared and type(owner).forward is not nn.Module.forward:
                return owner
            parts.pop()
        return self.model

    def _register_hooks(
        self, module: nn.Module, before: Callable[..., None], after: Callable[..., None]
    ) -> None:
        # A deep copy of the model shares these closures, and must not be counted. A compiled
        # graph must not be broken. A custom activation calls its modules on samples and blocks.
        def is_monitored(caller: nn.Module) -> bool:
            return not is_compiling() and caller is module and not is_evaluating()

        def pre_hook(caller: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if is_monitored(caller):
                before(*args, *kwargs.values())

        def hook(caller: nn.Module, args: Any, output: Any) -> None:
            if is_monitored(caller):
                after(output)

        self.remove_hooks += [
            module.register_forward_pre_hook(pre_hook, with_kwargs=True).remove,
            module.register_forward_hook(hook, always_call=True).remove,
        ]

    def register_gradient_hook(self, call: Call, statistics: LayerStatistics) -> None:
        x, part = call.tensor, call.part
        shape = x.shape
        # A view that is later overwritten drops out of the graph, as a linear layer's output does
        # under `ReLU(inplace=True)`. Its base stays.
        base = torch_private.view_base(x)
        if base is not None and base.grad_fn is not None and _has_same_elements(base, x):
            x = base

        def receive(gradient: Tensor | None) -> None:
            handle.remove()
            if gradient is not None and not is_transformed():
                statistics.add_gradient(part(gradient.reshape(shape)))

        handle = x.register_hook(receive)
        if len(self.gradient_hooks) > 4 * len(self.health.layer_statistics):
            self.gradient_hooks = list(filter(_is_pending, self.gradient_hooks))
        self.gradient_hooks.append(handle)


def _has_same_elements(base: Tensor, view: Tensor) -> bool:
    return base.numel() == view.numel() and base.is_contiguous() and view.is_contiguous()


def _is_pending(handle: RemovableHandle) -> bool:
    return handle.id in (handle.hooks_dict_ref() or ())


class _LayerProbe:
    """Monitors one layer. Each call of it in one forward of its owner has its own statistics."""

    def __init__(self, session: _Monitor, module: nn.Module, path: str) -> None:
        self.session, self.module, self.name = session, module, path or type(module).__name__
        self.activation = layers.get_monitored_activation(module)
        self.is_recurrent = layers.is_recurrent(module)
        self.is_block = self.activation is None and layers.may_call_functions(module)
        self.has_fast_path = self.is_block and layers.has_fast_path(module)
        #: How often the owner's forward has called the layer, or None outside that forward.
        self.calls: int | None = None
        self.dims: dict[tuple[int, int], int] = {}
        #: The values of `training` in which the module is not one elementwise function.
        self.rejected_modes: set[bool] = set()

    def start_counting(self, *_: Any) -> None:
        self.calls = 0

    def stop_counting(self, _: Any) -> None:
        self.calls = None

    def enter(self, x: Any = None, *others: Any) -> None:
        running = self.session.running
        running.append(frame := _Frame(self.module))
        if any(outer.is_recorded_whole for outer in running):
            return
        if self.activation is not None:
            self.record(Call(x, self.activation))
        elif self.is_recurrent:
            self.skip("its activations run inside one operator")
        elif self.has_fast_path and not self.module.training:
            # Any `TorchFunctionMode` turns off attention's fast path, which nested tensors need.
            self.skip("the functions that it calls are visible only in training mode")
        else:
            frame.recorder = CallRecorder(
                self.module,
                x if isinstance(x, Tensor) and not others else None,
                lambda: running[-1] is frame and not (frame.is_recorded_whole or is_evaluating()),
                self.record,
                self.record_whole_module,
            ).__enter__()

    def leave(self, output: Any) -> None:
        running = self.session.running
        if not running or (frame := running[-1]).module is not self.module:
            return
        self.session.pop()
        if frame.recorder is None or frame.is_recorded_whole:
            return
        if names := frame.recorder.finder.list_nonlinearities():
            self.skip(f"it calls {', '.join(names)}")
        elif not frame.has_rows and self._may_hide_activation(frame.recorder, output):
            self.skip("it runs code outside PyTorch's operators")

    def _may_hide_activation(self, recorder: CallRecorder, output: Any) -> bool:
        """Whether a user's leaf layer mapped its input to the same shape by an unseen kernel."""
        module, x, names = self.module, recorder.input, recorder.finder.names
        if catalog.has_library_forward(module) or any(True for _ in module.children()):
            return False
        if x is None or output is x or not isinstance(output, Tensor) or output.is_nested:
            return False
        is_opaque = isinstance(output.grad_fn, BackwardCFunction) and not names & {"mean", "var"}
        return output.shape == x.shape and (is_opaque or not names - {"empty_like", "empty"})

    def skip(self, reason: str) -> None:
        self.session.health.skip_reasons[self.name] = reason

    def record_whole_module(self) -> None:
        """Records the module as one activation, if it is an elementwise function of its input."""
        frame, module = self.session.running[-1], self.module
        x = frame.recorder.input if frame.recorder else None
        if x is None or module.training in self.rejected_modes or is_transformed():
            return
        if not is_plain(x) or x.dtype not in FLOATS or x.numel() == 0:
            return
        with preserve_random_state(x.device):
            if (activation := catalog.resolve(module)) is not None:
                self.record(Call(x, activation))
            elif (forward := copy_elementwise_forward(module, x.detach())) is not None:
                self.record(Call(x, forward, label=type(module).__name__))
            else:
                self.rejected_modes.add(module.training)
                return
        frame.is_recorded_whole = True

    def record(self, call: Call) -> None:
        x, session = call.tensor, self.session
        session.running[-1].has_rows = True
        if is_transformed():
            self.skip("it ran under a transform")
            return
        if not is_plain(x):
            self.skip("its input is not a plain, dense tensor")
            return
        if x.dtype not in FLOATS:
            return
        index = self.calls or 0
        self.calls = None if self.calls is None else index + 1
        if x.numel() == 0:
            return
        shape = torch.atleast_1d(call.part(x)).shape
        dim = self._find_unit_dim(index, shape) if call.dim is None else call.dim
        statistics = self._get_statistics(index, shape[dim], call)
        statistics.add_inputs(call, dim)
        if x.requires_grad and torch.is_grad_enabled():
            session.register_gradient_hook(call, statistics)

    def _split_modules(self) -> tuple[list[nn.Module], list[nn.Module]]:
        """The modules that the model registers before this layer, and from it on."""
        modules = self.session.modules
        position = modules.index(self.module)
        return modules[:position], modules[position:]

    def _find_unit_dim(self, index: int, shape: torch.Size) -> int:
        if (dim := self.session.unit_dim) is not None:
            if not -len(shape) <= dim < len(shape):
                raise IndexError(f"unit_dim is {dim}, but {self.name} got shape {list(shape)}")
            return dim
        if (index, len(shape)) not in self.dims:
            self.dims[index, len(shape)] = units.find_unit_dim(shape, *self._split_modules())
        return self.dims[index, len(shape)]

    def _get_statistics(self, index: int, width: int, call: Call) -> LayerStatistics:
        layer_statistics, key = self.session.health.layer_statistics, (self.name, index, width)
        if key not in layer_statistics:
            earlier = sum(name == self.name for name, _, _ in layer_statistics)
            name = f"{self.name}#{earlier + 1}" if earlier else self.name
            trailing = not any(list(m.parameters(recurse=False)) for m in self._split_modules()[1])
            layer_statistics[key] = LayerStatistics(name, call, width, trailing)
        return layer_statistics[key]
