"""Layers for post-training: log-probabilities of chosen tokens, and distillation."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import functional as AF
from ..ops.log_probs.scaling import multiply_scales
from .loss import changed_options


class _Configured(nn.Module):
    """Keeps a function's options as attributes."""

    #: The options, with their defaults.
    _DEFAULTS: ClassVar[dict[str, Any]]

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._DEFAULTS}

    def extra_repr(self) -> str:
        return ", ".join(changed_options(self, **self._DEFAULTS))


class _LogProbs(_Configured):
    _DEFAULTS: ClassVar = {
        "logit_scale": 1.0,
        "softcap": None,
        "ignore_index": -100,
        "return_entropy": False,
        "logits_dtype": None,
    }
    #: The default for layers that were pickled without it.
    logits_dtype: torch.dtype | None = None

    def __init__(
        self,
        *,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        ignore_index: int = -100,
        return_entropy: bool = False,
        logits_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.logit_scale, self.softcap = logit_scale, softcap
        self.ignore_index, self.return_entropy = ignore_index, return_entropy
        self.logits_dtype = logits_dtype

    def _get_call_options(
        self, support_ids: Tensor | None, logit_scale: float | Tensor | None
    ) -> dict[str, Any]:
        """A call's `logit_scale` multiplies the layer's."""
        scale: Any = self.logit_scale
        if logit_scale is not None:
            scale = multiply_scales(logit_scale, scale)
        return self._options() | {"support_ids": support_ids, "logit_scale": scale}


class TokenLogProbs(_LogProbs):
    """The log-probabilities of chosen tokens. See `functional.token_log_probs`.

    A call takes what changes with each batch: `support_ids`, and a `logit_scale` that multiplies
    the layer's.
    """

    def forward(
        self,
        logits: Tensor,
        index: Tensor,
        *,
        support_ids: Tensor | None = None,
        logit_scale: float | Tensor | None = None,
    ) -> Any:
        return AF.token_log_probs(logits, index, **self._get_call_options(support_ids, logit_scale))


class LinearTokenLogProbs(_LogProbs):
    """An output layer, `linear`, and then `TokenLogProbs` with these `options`, with no logits."""

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)

    def forward(
        self,
        input: Tensor,
        index: Tensor,
        *,
        support_ids: Tensor | None = None,
        logit_scale: float | Tensor | None = None,
    ) -> Any:
        weight, bias = self.linear.weight, self.linear.bias
        options = self._get_call_options(support_ids, logit_scale)
        return AF.linear_token_log_probs(input, weight, index, linear_bias=bias, **options)


class _Distillation(_Configured):
    _DEFAULTS: ClassVar = {
        "beta": 0.0,
        "temperature": 1.0,
        "reduction": "mean",
        "logit_scale": 1.0,
        "softcap": None,
        "teacher_logit_scale": 1.0,
        "teacher_softcap": None,
    }

    def __init__(
        self,
        *,
        beta: float = 0.0,
        temperature: float = 1.0,
        reduction: str = "mean",
        logit_scale: float = 1.0,
        softcap: float | None = None,
        teacher_logit_scale: float = 1.0,
        teacher_softcap: float | None = None,
    ) -> None:
        super().__init__()
        self.beta, self.temperature, self.reduction = beta, temperature, reduction
        self.logit_scale, self.softcap = logit_scale, softcap
        self.teacher_logit_scale, self.teacher_softcap = teacher_logit_scale, teacher_softcap


class DistillationLoss(_Distillation):
    """A student's divergence from its teacher. See `functional.distillation_loss`."""

    def forward(self, logits: Tensor, teacher_logits: Tensor, mask: Tensor | None = None) -> Tensor:
        return AF.distillation_loss(logits, teacher_logits, mask=mask, **self._options())


class LinearDistillationLoss(_Distillation):
    """The student's output layer, `linear`, and then `DistillationLoss` with these `options`.

    The teacher's output layer is given to each call, so that it is no part of the student's
    parameters or checkpoints.
    """

    _DEFAULTS: ClassVar = _Distillation._DEFAULTS | {"logits_dtype": None}
    #: The default for layers that were pickled without it.
    logits_dtype: torch.dtype | None = None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        logits_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)
        self.logits_dtype = logits_dtype

    def forward(
        self,
        input: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        return AF.linear_distillation_loss(
            input,
            self.linear.weight,
            teacher_input,
            teacher_weight,
            linear_bias=self.linear.bias,
            teacher_bias=teacher_bias,
            mask=mask,
            **self._options(),
        )
