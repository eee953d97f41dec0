"""Loss layers."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import functional as AF
from ..dispatch.torch_private import WeightedLoss
from ..ops import checks


def changed_options(layer: nn.Module, **defaults: object) -> list[str]:
    """`name=value` for each of these attributes that is not at its default, for a `repr`."""
    values = {name: getattr(layer, name) for name in defaults}
    return [
        f"{name}={value!r}"
        for name, value in values.items()
        if isinstance(value, Tensor) or value != defaults[name]
    ]


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` on our kernels. See `functional.cross_entropy`."""

    softcap: float | None
    z_loss: float
    loss_dtype: torch.dtype | None

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        softcap: float | None = None,
        z_loss: float = 0.0,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.softcap = softcap
        self.z_loss = z_loss
        self.loss_dtype = dtype

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            if self.softcap is not None or self.z_loss != 0 or self.loss_dtype is not None:
                raise RuntimeError("TorchScript supports none of softcap, z_loss and dtype")
            return F.cross_entropy(
                input,
                target,
                self.weight,
                ignore_index=self.ignore_index,
                reduction=self.reduction,
                label_smoothing=self.label_smoothing,
            )
        return AF.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            softcap=self.softcap,
            z_loss=self.z_loss,
            dtype=self.loss_dtype,
        )

    def extra_repr(self) -> str:
        return ", ".join(changed_options(self, softcap=None, z_loss=0.0, loss_dtype=None))


class BCEWithLogitsLoss(nn.BCEWithLogitsLoss):
    """`torch.nn.BCEWithLogitsLoss` on our kernels."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.binary_cross_entropy_with_logits(
                input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
            )
        return AF.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


# Older releases of torch have no such layer to subclass.
_StockLinearLoss: Any = getattr(nn, "LinearCrossEntropyLoss", WeightedLoss)


class LinearCrossEntropyLoss(_StockLinearLoss):
    """An output layer and its loss, with no logits tensor. See `functional.linear_cross_entropy`.

    As in `torch.nn.LinearCrossEntropyLoss`, `dtype` is the type of the parameters. `loss_dtype` is
    the type of the loss.
    """

    #: The default for layers that were pickled without it.
    logits_dtype: torch.dtype | None = None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: Any = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        loss_dtype: torch.dtype | None = None,
        logits_dtype: torch.dtype | None = None,
    ) -> None:
        if weight is not None:
            checks.check_shape("weight", weight, (num_classes,))
        checks.check_probability("label_smoothing", label_smoothing, RuntimeError)
        WeightedLoss.__init__(self, weight, reduction=reduction)
        outputs = num_classes * math.prod(out_features)
        self.linear = nn.Linear(in_features, outputs, bias, device, dtype)
        self.num_classes, self.out_features = num_classes, out_features
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing
        self.options, self.loss_dtype, self.logits_dtype = options, loss_dtype, logits_dtype
        self.logit_scale, self.softcap, self.z_loss = logit_scale, softcap, z_loss

    def forward(self, input: Tensor, target: Tensor, *, return_stats: bool = False) -> Any:
        shape, bias = (self.num_classes, *self.out_features), self.linear.bias
        return AF.linear_cross_entropy(
            input,
            self.linear.weight.unflatten(0, shape),
            target,
            linear_bias=None if bias is None else bias.unflatten(0, shape),
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            options=self.options,
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            z_loss=self.z_loss,
            dtype=self.loss_dtype,
            return_stats=return_stats,
            logits_dtype=self.logits_dtype,
        )

    def extra_repr(self) -> str:
        ours = changed_options(
            self, logit_scale=1.0, softcap=None, z_loss=0.0, loss_dtype=None, logits_dtype=None
        )
        return ", ".join(filter(None, [super().extra_repr(), *ours]))
