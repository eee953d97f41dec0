"""Which activation or norm a layer computes, determined from its results and not its name.

The layer's code is run in a sandbox, with a proxy as `self`. It can read numbers and call
the functions of its kind. Anything else ends the probe, before it accesses the user's objects.
"""

import builtins
import functools
import itertools
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .nn.learned import XIELU, Learned, Snake
from .ops.parametric.catalog import MEMBERS
from .ops.pointwise import catalog
from .ops.pointwise.catalog import Activation

# A layer made of these draws no random numbers, and cannot depend on its input's shape.
_NONLINEARITIES = {
    *("sigmoid", "tanh", "erf", "exp", "relu", "clamp", "clip", "log_sigmoid", "activate"),
    *catalog.TABLE,
}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "pow", "square"}
_PARAMETRIC_OPERATIONS = {"sin", "expm1", "reciprocal", "where", "gt", "min", "minimum"}
# A probe cannot rule out that code which reads a shape depends on it. Transformers' does not.
_RESHAPING = {"shape", "reshape"}
_CASTS = {"dtype", "to", "float", "type_as"}
_STATISTICS = {"pow", "square", "mean", "rsqrt", "sqrt"}
_LIBRARIES = ("torch", "math", "activations_cuda")
_BUILTINS = {name: vars(builtins)[name] for name in ("abs", "float", "int", "min", "max", "pow")}
_SCALAR_TYPES = (type(None), bool, int, float, str)
# Passes a constant that was rounded to float32. The two forms of GELU differ by 5e-4.
_TOLERANCE = 2**-24

#: The types of input and weight with which an RMS norm is probed. Most norms narrow float64.
NORM_DTYPES = (
    (torch.float32, torch.float32),
    *((x, weight) for x in (torch.bfloat16, torch.float16) for weight in (x, torch.float32)),
)


class Match(NamedTuple):
    #: None for a pointwise function that the table lacks.
    activation: Activation | None
    inplace: bool
    operation_count: int
    #: The layer's attributes that its code reads, with their values.
    settings: dict[str, Any]
    #: Whether it also reads a number that is global, or in a closure.
    reads_globals: bool
    #: Whether its code saves its input for backward, and its output.
    saves_input: bool
    saves_output: bool


class Probe(TorchFunctionMode):
    def __init__(
        self, module: nn.Module, training: bool, allowed: set[str], tensors: Any = None
    ) -> None:
        """The layer may use arithmetic and what is `allowed`. `tensors` replace its own."""
        super().__init__()
        self.allowed = _ARITHMETIC | allowed
        self.module, self.settings = module, {"forward": module.forward}
        self.operations: list[str] = []
        #: The operations that returned a half type.
        self.half_operations: set[str] = set()
        self.reads_globals = self.inplace = False
        self.namespaces: list[dict[str, Any]] = []

        class Self:
            __slots__ = ()

            def __getattr__(_, name: str) -> Any:
                if name == "training":
                    return training
                if tensors and name in tensors:
                    return tensors[name]
                self.settings[name] = value = getattr(module, name)
                return self.sandbox_value(value)

        self.proxy = Self()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = func.__self__ if func.__name__ == "__get__" else func
        self.operations.append(name := function.__name__.strip("_"))
        if name not in self.allowed:
            raise TypeError(f"{name} is not allowed in this kind of layer")
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.itemsize == 2:
            self.half_operations.add(name)
        return result

    def sandbox_value(self, value: Any, is_global: bool = False) -> Any:
        """The sandbox's version of `value`. Raises TypeError if it is not allowed there."""
        if type(value) in _SCALAR_TYPES:
            self.reads_globals |= is_global
            return value
        if isinstance(value, MethodType) and value.__self__ is self.module:
            return MethodType(self.sandbox_value(value.__func__), self.proxy)
        if isinstance(value, functools.partial):
            keywords = {name: self.sandbox_value(x) for name, x in value.keywords.items()}
            return functools.partial(
                self.sandbox_value(value.func), *map(self.sandbox_value, value.args), **keywords
            )
        if isinstance(value, ModuleType | FunctionType | BuiltinFunctionType):
            module_name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if str(module_name).partition(".")[0] in _LIBRARIES:
                return value
        if isinstance(value, FunctionType):
            return self.sandbox_function(value)
        raise TypeError(f"a {type(value).__name__} may hold state")

    def sandbox_function(self, function: Any) -> Any:
        class Globals(dict[str, Any]):
            def __missing__(_, name: str) -> Any:
                return self.sandbox_value(function.__globals__[name], is_global=True)

        cells = [
            CellType(self.sandbox_value(c.cell_contents, True)) for c in function.__closure__ or ()
        ]
        defaults = tuple(map(self.sandbox_value, function.__defaults__ or ()))
        self.namespaces.append(namespace := Globals(__builtins__=_BUILTINS))
        return FunctionType(function.__code__, namespace, None, defaults, tuple(cells))

    def __call__(self, x: Tensor) -> Tensor:
        with self:
            y = self.sandbox_function(type(self.module).forward)(self.proxy, x)
        if any(len(namespace) > 1 for namespace in self.namespaces):
            raise TypeError("the layer sets a global variable")
        self.inplace = y is x
        return y


def _sample_function(function: Callable[[Tensor], Tensor]) -> Tensor:
    """Values and slopes at the usual kinks and in the tails, and any modified input."""
    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        tail = torch.logspace(-3, 30, 67, dtype=torch.float64)
        x = torch.cat([torch.arange(-200, 201, dtype=torch.float64) / 8, tail, -tail])
        y = function(argument := x.requires_grad_().clone())
        (slopes,) = torch.autograd.grad(y, x, torch.ones_like(y))
        return torch.stack([y, slopes, x if y is argument else argument]).detach()


@functools.lru_cache(256)
def _sample_activation(name: str, *arguments: float) -> Tensor:
    return _sample_function(lambda x: catalog.TABLE[name].stock(x, *arguments))


def _match_samples(module: nn.Module, samples: list[Tensor]) -> Activation | None:
    for entry in catalog.TABLE.values():
        settings = [getattr(module, key, default) for key, default in entry.defaults.items()]
        numbers = all(isinstance(setting, int | float) for setting in settings)
        if entry.learned or entry.saves == "nothing" or not numbers:
            continue
        try:
            activation = catalog.bind(entry.name, *settings)
            expected = _sample_activation(entry.name, *activation.arguments)
        except (ValueError, RuntimeError):  # Its attributes mean something else.
            continue
        if all(torch.allclose(f, expected, rtol=_TOLERANCE, atol=_TOLERANCE) for f in samples):
            return activation
    return None


def _find_saved_tensors(function: Callable[[Tensor], Tensor]) -> tuple[bool, bool]:
    """Whether autograd saves the input of `function`, and whether it saves the output."""
    saved: list[Tensor] = []
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones(2, dtype=torch.float64, device="cpu", requires_grad=True).clone()
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0)):
            y = function(x)
    result = any(tensor is x for tensor in saved), any(tensor is y for tensor in saved)
    saved.clear()  # The graph references this list.
    return result


def match_activation(module: nn.Module) -> Match | None:
    """What this layer computes in both training and evaluation, if it is an activation.

    The layer may be any library's. It is not called, and nothing of it changes.
    """
    if any(True for _ in (*module.children(), *module.parameters(), *module.buffers())):
        return None
    probes = [Probe(module, training, _NONLINEARITIES) for training in (True, False)]
    try:
        samples = [_sample_function(probe) for probe in probes]
        saved = [
            _find_saved_tensors(Probe(module, mode, _NONLINEARITIES)) for mode in (True, False)
        ]
    except Exception:  # Arbitrary code, on an input that it may not take.
        return None
    first, second = probes
    if _NONLINEARITIES.isdisjoint(first.operations):
        return None
    return Match(
        _match_samples(module, samples) if first.inplace == second.inplace else None,
        first.inplace,
        len(first.operations),
        first.settings | second.settings,
        first.reads_globals or second.reads_globals,
        *map(all, zip(*saved, strict=True)),
    )


@functools.cache
def _get_state_names(layer_class: Any) -> set[str]:
    return set(layer_class(device="meta").state_dict())


def match_parametric_layer(module: nn.Module) -> tuple[str, dict[str, Any]] | None:
    """The name of our parametric layer that is equivalent to this one, and its `settings`."""
    state = dict([*module.named_parameters(), *module.named_buffers()])
    is_library = type(module).__module__.startswith("transformers.")
    allowed = _NONLINEARITIES | _PARAMETRIC_OPERATIONS | (_RESHAPING if is_library else set())
    for layer_class in (XIELU, Snake):
        if state.keys() != _get_state_names(layer_class) or isinstance(module, Learned):
            continue
        tensors = {
            name: _create_distinct_values(t.shape, i) for i, (name, t) in enumerate(state.items())
        }
        channels = max(tensor.numel() for tensor in tensors.values())
        probes = [Probe(module, training, allowed, tensors) for training in (True, False)]
        member, arguments = (
            MEMBERS[layer_class._row],
            layer_class.arguments(SimpleNamespace(**tensors)),
        )
        try:
            with torch.device("cpu"):
                x = (torch.arange(-40, 41, dtype=torch.float64) / 4).expand(2, channels, -1)
                expected = member.stock(x, *[member.broadcast(a, x) for a in arguments])  # type: ignore[arg-type]
                results = [probe(x.clone()) for probe in probes]
            is_equal = all(torch.allclose(y, expected, rtol=_TOLERANCE, atol=0) for y in results)
        except Exception:  # Arbitrary code, on an input that it may not take.
            return None
        if is_equal and not any(probe.reads_globals or probe.inplace for probe in probes):
            return layer_class.__name__, probes[0].settings | probes[1].settings
    return None


def match_rms_norm(module: nn.Module) -> dict[str, Any] | None:
    """If this layer is `F.rms_norm(x, weight.shape, weight + offset, eps)`: those two numbers,
    whether a float32 weight `promotes` a half-type input's result, and its `settings`."""
    state = dict([*module.named_parameters(), *module.named_buffers()])
    if [*state] != ["weight"] or len(state["weight"].size()) != 1:  # A lazy weight refuses `dim`.
        return None
    settings: dict[str, Any] = {}
    weight, results = _create_distinct_values(torch.Size([6]), 0), []
    # The small rows show `eps`, and a second rank shows that the dimension counts from the end.
    rows = torch.logspace(-8, 2, 6, dtype=weight.dtype, device="cpu")[:, None] * (weight - 0.7)
    for (dtype, weight_dtype), training in itertools.product(NORM_DTYPES, (True, False)):
        x = (rows[-2:] if dtype.itemsize == 2 else rows).to(dtype)
        x = x if training else x.view(2, -1, 6)
        probe = Probe(module, training, _CASTS | _STATISTICS, {"weight": weight.to(weight_dtype)})
        try:
            y = probe(argument := x.clone())
            if y.shape != x.shape or not torch.equal(argument, x) or probe.reads_globals:
                return None
        except Exception:  # Arbitrary code, on an input that it may not take.
            return None
        # One that does not widen its input saves less than we would, and autocast changes its type.
        if _CASTS.isdisjoint(probe.operations[:1]) or probe.half_operations & _STATISTICS:
            return None
        settings |= probe.settings
        results.append((x, weight_dtype, y))

    def matches_results(eps: float, offset: int, promotes: bool) -> bool:
        for x, weight_dtype, y in results:
            exact = F.rms_norm(x.double(), weight.shape, weight + offset, eps)
            is_close = y.double().allclose(exact, rtol=4 * torch.finfo(x.dtype).eps, atol=0)
            if not is_close or y.dtype != (weight_dtype if promotes else x.dtype):
                return False
        return True

    numbers = [value for value in settings.values() if type(value) is float]
    for eps, offset, promotes in itertools.product(numbers, (0, 1), (False, True)):
        if matches_results(eps, offset, promotes):
            return {"eps": eps, "offset": offset, "promotes": promotes, "settings": settings}
    return None


def _create_distinct_values(shape: torch.Size, index: int) -> Tensor:
    """Numbers that no other channel or tensor has, without drawing from a generator."""
    steps = torch.arange(shape.numel(), dtype=torch.float64, device="cpu")
    return (0.3 + steps / (len(steps) + 1) - 0.45 * index).reshape(shape)


def find_activation(module: nn.Module) -> Activation | None:
    """The activation of the catalog that `module` computes, if any."""
    return match.activation if (match := match_activation(module)) else None
