"""The chunked heads that TRL's trainers install: Triton on a GPU, and PyTorch elsewhere."""

from torch import Tensor

from ..case import Case
from ..operations import DENSE_OPS, OPERATIONS, REDUCTIONS, TEMPERATURE
from .contender import (
    NO_SUCH_OP,
    Contender,
    Differentiable,
    import_rival,
    require,
    require_first_order,
)

#: The classes in a tile, as its trainers set it in release 1.21.
_CLASSES = 32768


def adapt(case: Case) -> Contender:
    # Its temperature is one number, and it rounds logits to the input's dtype.
    is_linear_head = OPERATIONS[case.op].family == "linear_heads"
    require(is_linear_head or case.op in (*REDUCTIONS, *DENSE_OPS), NO_SUCH_OP)
    require_first_order(case)
    if "distillation" in case.op:
        divergence = import_rival("trl.kernels.chunked_divergence", "trl").ChunkedDivergenceFunction

        def distill(x: Tensor, weight: Tensor, *teacher: Tensor) -> Tensor:
            return divergence.apply(x, weight, None, *teacher, None, 0.0)[0].mean()

        return Differentiable(case, distill)

    head = import_rival("trl.kernels", "trl").ChunkedLogProbFunction
    if case.op in DENSE_OPS:

        def score_support(x: Tensor, weight: Tensor, support_ids: Tensor) -> Tensor:
            labels = support_ids[:, 0].contiguous()
            return head.apply(
                x, weight, None, labels, TEMPERATURE, _CLASSES, None, 1.0, (), support_ids
            )[0]

        return Differentiable(case, score_support)

    outputs = ("entropy",) if "log_probs_entropy" in case.op else ()

    def score(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        log_probs, entropy, *_ = head.apply(
            x, weight, None, labels, 1.0, _CLASSES, None, 1.0, outputs
        )
        if case.op in REDUCTIONS:
            return -log_probs.mean() if REDUCTIONS[case.op] == "mean" else -log_probs
        return log_probs + entropy if outputs else log_probs

    return Differentiable(case, score)
