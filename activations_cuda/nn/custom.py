"""The layer for a user's own activation."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..ops.custom.function import CustomFunction, get_label, resolve_custom
from ..ops.custom.functional import activate_custom, check_activation
from ..ops.pointwise import catalog
from ..ops.pointwise.catalog import Activation


class CustomActivation(nn.Module):
    """An elementwise function as a layer that saves only its input, and recomputes in backward.

    Half types are computed in float32 and rounded once. A function that is not elementwise, or
    that draws random numbers, raises ValueError.

    Args:
        function: A callable or a module. One that we have a kernel for runs that kernel.
        compile: Generate one kernel for forward and one for backward, with `torch.compile`. A
            fusion that takes this layer as `activation=` puts its gate or bias in those kernels.
        parameters: Initial values of learned parameters, which `function` takes as keywords.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        *,
        compile: bool = False,
        **parameters: Tensor | float,
    ) -> None:
        super().__init__()
        catalog.check_callable(function, "function")
        self.function, self.is_compiled = function, compile
        self.parameter_names = tuple(parameters)
        for name, value in parameters.items():
            if not isinstance(value, nn.Parameter):
                initial = value if isinstance(value, Tensor) else torch.tensor(float(value))
                value = nn.Parameter(initial.detach().clone())
            self.register_parameter(name, value)
        if not parameters:
            check_activation(function, "function")

    def as_activation(self) -> Activation | None:
        return None if self.parameter_names else catalog.resolve(self.function, "function")

    def as_custom_function(self) -> tuple[CustomFunction, list[Tensor]]:
        return resolve_custom(self.function, self._get_keywords(), self.is_compiled)

    def _get_keywords(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.parameter_names}

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, torch.fx.Proxy):  # A graph cannot hold a callable as an argument.
            return self.function(input, **self._get_keywords())
        return activate_custom(input, self.function, self._get_keywords(), self.is_compiled)

    def extra_repr(self) -> str:
        parts = [] if isinstance(self.function, nn.Module) else [get_label(self.function)]
        return ", ".join([*parts, *self.parameter_names, *["compile=True"] * self.is_compiled])
