"""Log-probabilities, entropy and divergences in extended precision, with docs/heads.md's bounds."""

import numpy as np
import torch

from .bounds import Exact, widen
from .row_oracle import Rows, _product


class Side:
    """The distribution of some logits, whose classes lie along the last dimension."""

    @np.errstate(all="ignore")
    def __init__(self, logits, counted, scale=1.0, softcap=None, temperature=1.0):
        x = np.where(counted, widen(logits), 0).astype(np.longdouble) * scale
        self.slope = self.reach = scale / temperature
        if softcap:
            inner = np.clip(x / softcap, -1e3, 1e3)
            x, self.slope = softcap * np.tanh(inner), self.slope / np.cosh(inner) ** 2
            self.reach = self.slope * (1 + abs(inner))
        rows = Rows(x / temperature, -1)
        self.p, self.log_p = rows.p, rows.log_p
        self.P = _product(self.p, 1 - self.log_p)
        self.H = rows.H + (softcap or 0) / temperature
        if softcap:
            self.P = self.P + self.p * softcap / temperature

    def chain(self, gradient, slack, counted):
        """From the gradient of the scores to that of the logits."""
        parts = gradient * self.slope, 16 * _product(self.reach, slack)
        return Exact(*(np.where(counted, part, 0) for part in parts))


def _sum(x):
    return x.sum(-1, keepdims=True)


def _per_token(value, slack, counted):
    return Exact(*(np.where(counted, part, 0)[..., 0] for part in (value, 16 * slack)))


@np.errstate(all="ignore")
def token_log_probs(logits, index, upstream, logit_scale=1.0, softcap=None, ignore_index=-100):
    """The log-probabilities of `index[..., k]`, the entropy, and the gradient of the logits.

    `upstream` holds the gradient of the first, and perhaps that of the second.
    """
    ids = index.cpu().numpy()
    valid = ids != ignore_index
    counted = valid.any(-1, keepdims=True)
    side = Side(logits, counted, logit_scale, softcap)
    p, log_p, P, H = side.p, side.log_p, side.P, side.H
    chosen = np.take_along_axis(log_p, np.where(valid, ids, 0), -1)
    log_probs = Exact(np.where(valid, chosen, 0), np.where(valid, 16 * (H - chosen), 0))
    entropy, entropy_slack = _sum(_product(p, -log_p)), _sum(_product(P, H - log_p))

    g, gradient, slack = np.where(valid, widen(upstream[0]), 0), 0 * p, 0 * p
    for j in range(ids.shape[-1]):
        own = ids[..., j, None] == np.arange(p.shape[-1])
        miss = np.where(own, -np.expm1(log_p), -p)
        gradient = gradient + g[..., j, None] * miss
        slack = slack + abs(g[..., j, None]) * (np.where(own, miss, P) + p * H)
    if ids.shape[-1] > 1:
        slack = slack + P * _sum(abs(g))
    if len(upstream) > 1:
        h = widen(upstream[1])[..., None]
        gradient = gradient - h * _product(p, log_p + entropy)
        slack = slack + abs(h) * _product(P, H - log_p + entropy_slack)
    entropy = _per_token(entropy, entropy_slack, counted)
    return log_probs, entropy, side.chain(gradient, slack, counted)


def compute_sampler_log_probs(
    logits, index, upstream, support_ids=None, logit_scale=1.0, softcap=None
):
    """`token_log_probs` for a matrix, token by token, on each token's own set and scale."""
    token_count, class_count = logits.shape
    scales = torch.as_tensor(logit_scale, dtype=torch.float64).expand(token_count).tolist()
    shapes = index.shape, (token_count,), logits.shape
    results = [Exact(*np.zeros((2, *shape), np.longdouble)) for shape in shapes]
    for token, ids in enumerate(index.tolist()):
        members = range(class_count) if support_ids is None else support_ids[token].tolist()
        members = sorted({member for member in members if member >= 0})
        # An id outside the support acts as a member with no upstream gradient, but gives -inf.
        is_outside = [value != -100 and value not in members for value in ids]
        if members:
            positions = [
                -100 if value == -100 else members.index(value) if value in members else 0
                for value in ids
            ]
            dlog_probs, *dentropy = (gradient[token] for gradient in upstream)
            dlog_probs = dlog_probs.cpu().masked_fill(torch.tensor(is_outside), 0)
            arguments = torch.tensor(positions), [dlog_probs, *dentropy], scales[token], softcap
            parts = token_log_probs(logits[token, members], *arguments)
            for result, part, key in zip(
                results, parts, (token, token, (token, members)), strict=True
            ):
                result.value[key], result.slack[key] = part
        results[0].value[token, is_outside] = -np.inf
    return results


@np.errstate(all="ignore")
def distillation(
    logits,
    teacher_logits,
    upstream,
    beta=0.0,
    temperature=1.0,
    mask=None,
    reduction="mean",
    logit_scale=1.0,
    softcap=None,
    teacher_logit_scale=1.0,
    teacher_softcap=None,
):
    """The loss, and the gradient of the student's logits."""
    counted = np.ones(logits.shape[:-1], bool) if mask is None else mask.cpu().numpy() != 0
    counted = counted[..., None]
    s = Side(logits, counted, logit_scale, softcap, temperature)
    t = Side(teacher_logits, counted, teacher_logit_scale, teacher_softcap, temperature)
    H, share = s.H + t.H, np.longdouble(beta)
    # `logaddexp` would lose the digits of a mixture that is nearly 1.
    near_one = np.log1p(share * np.expm1(t.log_p) + (1 - share) * np.expm1(s.log_p))
    far = np.logaddexp(np.log(share) + t.log_p, np.log1p(-share) + s.log_p)
    log_m = np.where(far > -0.5, near_one, far)

    def from_mixture(side):
        value = _sum(_product(side.p, side.log_p - log_m))
        return np.stack([value, _sum(_product(side.P, H - side.log_p - log_m))])

    if beta == 0:
        loss, slack = from_mixture(t)
        sure = (s.p > 0.5) & (t.p > 0.5)
        gradient = np.where(sure, np.expm1(s.log_p) - np.expm1(t.log_p), s.p - t.p)
        gradient_slack = abs(gradient) + _product(s.P, H - s.log_p) + _product(t.P, H - t.log_p)
    else:
        own, weight = from_mixture(s), 1 if beta == 1 else 1 - share
        loss, slack = own if beta == 1 else share * from_mixture(t) + weight * own
        gradient = weight * _product(s.p, s.log_p - log_m - own[0])
        gradient_slack = _product(s.P, H - s.log_p - log_m + own[1])

    loss, g = _per_token(loss, slack, counted), widen(upstream)[..., None]
    if reduction != "none":
        factor = 1 / np.longdouble(counted.sum()) if reduction == "mean" else 1
        loss, g = Exact(loss.value.sum(), loss.slack.sum()).times(factor), g * factor
    return loss, s.chain(gradient * g, gradient_slack * abs(g), counted)
