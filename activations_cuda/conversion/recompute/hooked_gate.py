"""Gates inside a checkpoint, or under other saved-tensor hooks, where no `Scope` can record.

`activation(gate) * up` passes only `gate` and `up` to the hooks, and its backward is one kernel.
That sequence must not depend on the backend or on observers, such as a module's forward hooks:
they may differ between a checkpoint's two runs.
"""

import weakref
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ...dispatch import backends
from ...dispatch.modes import differentiate_elementwise, has_tangent, is_transformed
from ...dispatch.torch_private import forward_ad_active
from ...ops.gated.operation import compute_gate_gradients
from ...ops.gated.reference import GateOptions
from ...ops.pointwise import catalog
from ...ops.pointwise import functional as pointwise
from ...ops.pointwise.catalog import Activation
from ...ops.pointwise.operation import Activate
from ...options import FLOATS
from .. import policy, torch_private
from ..report import StepStatistics
from .gate import Gate
from .scope import flatten_tensors, is_exposing, is_hooking

_PRODUCTS = frozenset(policy.find_functions("mul __mul__ __rmul__"))
_ACTIVATIONS = frozenset([pointwise.activate, F.silu, F.gelu, F.mish])
#: Stock saves the input of these too.
_ACTIVATION_NAMES = ("silu", "gelu", "gelu_tanh", "mish")


class SharedTensor:
    """A tensor that the active hooks pack once, and unpack once in each backward pass.

    Several nodes can then save it: a checkpoint refuses a second unpack.
    """

    def __init__(self, x: Tensor) -> None:
        pack, self._unpack = torch_private.get_saved_tensor_hooks()
        with torch.no_grad():  # Autograd calls a pack hook in this mode.
            self._packed = pack(x)
        #: The unpacked tensor, by the identifier of a running backward pass.
        self._cache: dict[int, Tensor] = {}

    def unpack(self) -> Tensor:
        if not torch_private.is_in_backward():
            return self._unpack(self._packed)
        if (task_id := torch_private.get_graph_task_id()) not in self._cache:
            self._cache[task_id] = self._unpack(self._packed)
            torch_private.queue_callback(partial(_clear_cache, weakref.ref(self), task_id))
        return self._cache[task_id]


def _clear_cache(reference: weakref.ref[SharedTensor], task_id: int) -> None:
    if (shared := reference()) is not None:
        del shared._cache[task_id]


class SavedActivation:
    """What a product saves for `activated`. Autograd connects the value to the original's node."""

    #: Whether backward is one kernel, which does not read it.
    is_fused = False

    def __init__(self, gate: SharedTensor, activation: Activation, copy: Tensor | None) -> None:
        self.gate, self.activation, self.copy = gate, activation, copy

    def unpack(self) -> Tensor:
        if self.copy is not None:
            return self.copy
        gate = self.gate.unpack().detach()
        if self.is_fused:
            return gate.new_empty(0)
        return pointwise.apply_activation(gate, self.activation)


@torch_private.skip_frame_recursively
def _unpack(saved: SharedTensor | SavedActivation) -> Tensor:
    if is_dynamo_compiling():  # Compiled autograd traces unpack hooks.
        return torch.compiler.disable(_unpack)(saved)
    return saved.unpack()


def _apply_sharing(function: Any, arguments: Any, saved: list[Any]) -> Tensor:
    """Apply `function`, which saves the tensors of `saved` in that order.

    Autograd references the pack hook as long as any of them, so the hook empties the list.
    """
    with saved_tensors_hooks(lambda _: saved.pop(0), _unpack):
        return function.apply(*arguments)


def _compute_gradient(activation: Activation, dy: Tensor, gate: Tensor) -> Tensor | None:
    if (backend := backends.select_backend(gate)) == "reference":
        return dy * differentiate_elementwise(activation.entry.stock, gate)
    return Activate.run_backward(backend, activation, (True,), dy, gate)[0]


class GateActivation(Function):
    """An activation whose backward unpacks nothing if no gradient arrives."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, activation: Activation) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate)
        ctx.set_materialize_grads(False)
        return pointwise.apply_activation(gate, activation)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, None]:
        if dy is None:
            return None, None
        return _compute_gradient(ctx.activation, dy, *ctx.saved_tensors), None


class HookedGateProduct(Function):
    """`activated * up`, with an edge to `gate` so that backward can skip the activation's node."""

    @staticmethod
    def forward(
        ctx: Any, activated: Tensor, up: Tensor, gate: Tensor, activation: Activation
    ) -> Tensor:
        ctx.activation, ctx.is_fused = activation, False
        ctx.save_for_backward(gate, up, activated)
        return activated * up

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, activated = ctx.saved_tensors
        if not ctx.is_fused:
            dup = dy * activated
            del activated
            return dy * up, dup, None, None
        if (backend := backends.select_backend(gate)) == "reference":
            dgate = _compute_gradient(ctx.activation, dy * up, gate)
            return None, dy * pointwise.apply_activation(gate, ctx.activation), dgate, None
        dgate, dup = compute_gate_gradients(
            dy, gate, up, backend, ctx.activation, GateOptions(), (True, True)
        )
        return None, dup, dgate, None


class HookedGate(Gate):
    """A `Gate` that references its input for as long as its result exists."""

    #: Whether the result can be written without incrementing its version counter.
    is_exposed = False

    def __init__(self, x: Tensor, y: Tensor, activation: Activation, saved: SharedTensor) -> None:
        super().__init__(x, y, "", activation)
        operands: list[Any] = [x, saved]
        self.operands = operands
        self.output = weakref.ref(y, lambda _: operands.clear())
        self.storage = weakref.ref(y.untyped_storage())

    def multiply(self, activated: Tensor, up: Tensor) -> Tensor:
        (x, shared), activation = self.operands, self.kernel[1]
        # An exposed result may no longer be the activation of `x`.
        copy = activated.detach().clone() if self.is_exposed else None
        saved: Any = SavedActivation(shared, activation, copy)
        arguments = activated, up, x, activation
        y = _apply_sharing(HookedGateProduct, arguments, [shared, SharedTensor(up), saved])
        self.products.append((weakref.ref(y.grad_fn), weakref.ref(saved)))
        return y

    def fuse_backward(self) -> int:
        if self.is_hooked or self.is_exposed or self.output() is not None:
            return 0
        products: Any = [(product(), saved()) for product, saved in self.products]
        for product, saved in products:
            if product is not None and saved is not None:
                product.is_fused = saved.is_fused = True
        return len(products)


def _match_activation(func: Any, args: Any, kwargs: dict[str, Any]) -> Activation | None:
    if func is pointwise.activate:
        name, has_defaults = args[1], not args[2] and len(args) == 3
    elif func is F.gelu:
        name = catalog.get_gelu_name(kwargs.get("approximate", "none"))
        has_defaults = "out" not in kwargs
    else:
        name, has_defaults = func.__name__, not kwargs.get("inplace")
    if not (args and has_defaults and name in _ACTIVATION_NAMES):
        return None
    return catalog.default(name) if _is_supported(args[0]) else None


def _is_supported(x: Any) -> bool:
    is_trained = policy.is_builtin_tensor(x) and x.requires_grad and x.dtype in FLOATS
    return is_trained and not (forward_ad_active() and has_tangent(x))


def can_open_gate_scope() -> bool:
    """A level of forward AD is permitted: it may be active in only one run of a checkpoint."""
    has_hooks = torch_private.get_saved_tensor_hooks() is not None
    return has_hooks and torch.is_grad_enabled() and (forward_ad_active() or not is_transformed())


class GateScope(TorchFunctionMode):
    """Applies only under the saved-tensor hooks that are active when it opens.

    A checkpoint that it encloses runs again without it.
    """

    def __init__(self, statistics: StepStatistics) -> None:
        super().__init__()
        self.statistics, self.hooks = statistics, torch_private.get_saved_tensor_hooks()
        self.gates: list[HookedGate] = []

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        fused_count = sum(gate.fuse_backward() for gate in self.gates)
        self.statistics.count_forward_event("gates with a one-kernel backward", fused_count)
        self.gates.clear()

    @torch_private.skip_frame
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or torch_private.is_compiler_active():
            return func(*args, **kwargs)
        if func in _ACTIVATIONS:
            if self._is_active() and (activation := _match_activation(func, args, kwargs)):
                return self._run_activation(args[0], activation)
        elif func in _PRODUCTS:
            if len(args) == 2 and not kwargs and self._is_active():
                return self._run_product(func, *args)
        elif is_hooking(func):
            for gate in self.gates:
                gate.is_hooked |= gate.output() is args[0]
        elif is_exposing(func):
            storages = [x.untyped_storage() for x in flatten_tensors(*args, *kwargs.values())]
            for gate in self.gates:
                gate.is_exposed |= any(storage is gate.storage() for storage in storages)
        return func(*args, **kwargs)

    def _is_active(self) -> bool:
        has_same_hooks = torch_private.get_saved_tensor_hooks() == self.hooks
        return has_same_hooks and not is_compiling() and can_open_gate_scope()

    def _run_activation(self, x: Tensor, activation: Activation) -> Tensor:
        y = _apply_sharing(GateActivation, (x, activation), [saved := SharedTensor(x)])
        self.gates.append(HookedGate(x, y, activation, saved))
        return y

    def _run_product(self, func: Any, *factors: Any) -> Tensor:
        for gate in self.gates:
            for activated, up in (factors, factors[::-1]) if gate.operands else ():
                if _is_supported(up) and gate.matches_operands(gate.operands[0], activated, up):
                    return gate.multiply(activated, up)
        return func(*factors)
