"""Layers of the fusions. Their `activation=` is a name, or any elementwise function or layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import functional as AF
from ..linear_layers import is_hooked
from ..ops import checks
from ..ops.custom.function import get_label
from ..ops.custom.functional import check_activation
from ..ops.pointwise.catalog import ActivationLike, get_gelu_name, resolve_fusable
from ..tiled_mlp import check_tile_size, run_in_tiles
from .loss import changed_options
from .pointwise import Swish


class GLU(nn.GLU):
    """`torch.nn.GLU` on our kernels."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.glu(input, self.dim)
        return AF.glu(input, self.dim)


class Fused(nn.Module):
    """A layer that has an activation inside its kernel."""

    def __init__(self, activation: ActivationLike) -> None:
        super().__init__()
        if resolve_fusable(activation) is None:
            check_activation(activation)
        self.activation = activation

    def extra_repr(self) -> str:
        if isinstance(self.activation, str):
            return f"activation={self.activation!r}"
        is_child = isinstance(self.activation, nn.Module)
        return "" if is_child else f"activation={get_label(self.activation)}"

    def _describe(self, *options: str) -> str:
        return ", ".join(filter(None, [Fused.extra_repr(self), *options]))


class Gated(Fused):
    """`functional.gated` as a layer. Call it with a gate and `up`, or with both packed."""

    def __init__(
        self,
        activation: ActivationLike = "silu",
        *,
        limit: float | None = None,
        up_offset: float = 0.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__(activation)
        self.limit, self.up_offset, self.interleaved = limit, up_offset, interleaved

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return AF.gated(
            gate,
            up,
            activation=self.activation,
            limit=self.limit,
            up_offset=self.up_offset,
            interleaved=self.interleaved,
        )

    def extra_repr(self) -> str:
        return self._describe(*changed_options(self, limit=None, up_offset=0.0, interleaved=False))


class SwiGLU(Gated):
    """`functional.swiglu` as a layer."""

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        limit: float | None = None,
        up_offset: float = 0.0,
        interleaved: bool = False,
    ) -> None:
        activation = "silu" if alpha == 1 else Swish(alpha)
        super().__init__(activation, limit=limit, up_offset=up_offset, interleaved=interleaved)


class GeGLU(Gated):
    """`functional.geglu` as a layer."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__(get_gelu_name(approximate))


class ReGLU(Gated):
    """`functional.reglu` as a layer."""

    def __init__(self) -> None:
        super().__init__("relu")


class BiasActivation(Fused):
    """A learned bias over the last dimension, an activation and dropout, in one kernel.

    The bias starts at zero. With `features=None` there is none.
    """

    def __init__(
        self,
        features: int | None = None,
        *,
        activation: ActivationLike,
        dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation)
        checks.check_probability("dropout", dropout)
        self.features, self.dropout = features, dropout
        self.bias = None
        if features is not None:
            self.bias = nn.Parameter(torch.zeros(features, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return AF.bias_activation(
            input,
            self.bias,
            activation=self.activation,
            dropout=self.dropout,
            training=self.training,
        )

    def extra_repr(self) -> str:
        return self._describe(*changed_options(self, features=None, dropout=0.0))


def activate_into(
    linear: nn.Module, x: Tensor, activation: ActivationLike, up: Tensor | None = None
) -> Tensor:
    """`linear(activation(x) * up)`, recomputing the activation if `linear` need not be called.

    One that is wrapped, quantised, sharded or hooked must be.
    """
    if type(linear) is nn.Linear and type(linear.weight) is nn.Parameter and not is_hooked(linear):
        return AF.activation_linear(x, linear.weight, linear.bias, activation=activation, up=up)
    if up is None:
        return linear(AF.bias_activation(x, activation=activation))
    return linear(AF.gated(x, up, activation=activation))


class Tiled(Fused):
    """An MLP. With a `tile_size` it runs that many tokens at a time, and saves only its input."""

    #: The default is for pickles of earlier releases.
    tile_size: int | None = None

    def __init__(self, activation: ActivationLike, tile_size: int | None) -> None:
        super().__init__(activation)
        if tile_size is not None:
            check_tile_size("tile_size", tile_size)
            if resolve_fusable(activation) is None:
                raise ValueError(f"tile_size needs a built-in activation, got {activation!r}")
        self.tile_size = tile_size

    def extra_repr(self) -> str:
        return self._describe(*changed_options(self, tile_size=None))

    def _run_in_tiles(self, x: Tensor, *layers: nn.Module) -> Tensor | None:
        if self.tile_size is None or (activation := resolve_fusable(self.activation)) is None:
            return None
        y = run_in_tiles(x, layers, activation, self.tile_size)
        return None if isinstance(y, str) else y


class MLP(Tiled):
    """`down_proj(activation(up_proj(x)))`, keeping one hidden tensor for backward, not two."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: ActivationLike = "gelu",
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        tile_size: int | None = None,
    ) -> None:
        super().__init__(activation, tile_size)
        out_features = in_features if out_features is None else out_features
        self.up_proj = nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.down_proj = nn.Linear(hidden_features, out_features, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        if (y := self._run_in_tiles(input, self.up_proj, self.down_proj)) is not None:
            return y
        return activate_into(self.down_proj, self.up_proj(input), self.activation)


class GatedMLP(Tiled):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, keeping two hidden tensors, not four."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: ActivationLike = "silu",
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        tile_size: int | None = None,
    ) -> None:
        super().__init__(activation, tile_size)
        out_features = in_features if out_features is None else out_features
        self.gate_proj = nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.up_proj = nn.Linear(in_features, hidden_features, bias, device, dtype)
        self.down_proj = nn.Linear(hidden_features, out_features, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        layers = self.gate_proj, self.up_proj, self.down_proj
        if (y := self._run_in_tiles(input, *layers)) is not None:
            return y
        gate, up = self.gate_proj(input), self.up_proj(input)
        return activate_into(self.down_proj, gate, self.activation, up)
