"""The softmaxes and cross-entropy in extended precision, with the contract's bounds."""

import numpy as np

from . import oracle
from .activations import BY_NAME
from .bounds import Exact, widen


def _product(weight, other):
    """Zero wherever `weight` is, even against an infinity."""
    return np.where(weight == 0, 0, weight * other)


class Rows:
    """The contract's `p`, `d`, `K` and `H` for an array of logits."""

    @np.errstate(all="ignore")
    def __init__(self, x, dim):
        self.dim = dim
        self.peak = x.max(dim, keepdims=True)
        self.d = self.peak - x
        others = np.exp(-self.d)
        np.put_along_axis(others, x.argmax(dim, keepdims=True), 0, dim)
        self.log_sum = np.log1p(self.sum(others))
        self.log_p = -self.d - self.log_sum
        self.p = np.exp(self.log_p)
        self.K = _product(self.p, 1 + self.d)
        self.H = np.minimum(1, self.sum(_product(self.p, self.d)))

    def sum(self, x):
        return x.sum(self.dim, keepdims=True)

    def value(self, log):
        if log:
            return Exact(self.log_p, 16 * (abs(self.log_p) + self.H))
        return Exact(self.p, 16 * self.K)

    def gradient(self, log, upstream, saved=None):
        """A backward from a `saved` output takes that as exact."""
        g, K = widen(upstream).astype(self.p.dtype), self.K
        p = self.p if saved is None else np.exp(widen(saved)) if log else widen(saved)
        if log:
            return Exact(g - p * self.sum(g), 16 * (abs(g) + K * self.sum(abs(g))))
        return Exact(p * (g - self.sum(p * g)), 16 * K * (abs(g) + self.sum(K * abs(g))))


@np.errstate(all="ignore")
def cross_entropy(
    logits,
    target,
    upstream=None,
    weight=None,
    ignore_index=-100,
    reduction="mean",
    label_smoothing=0.0,
    softcap=None,
    z_loss=0.0,
):
    """The loss and the gradient of the logits, whose classes lie along dimension 1.

    The contract bounds the plain gradient. Smoothing and `z_loss` add terms that get the bound of
    a probability, and a softcap adds the effect of the bound on its own tanh.
    """
    x, classes = widen(logits), logits.shape[1]
    along = (1, classes, *[1] * (x.ndim - 2))
    weight = np.ones(along, x.dtype) if weight is None else widen(weight).reshape(along)
    smoothing = x.dtype.type(label_smoothing)
    spread = weight * smoothing / classes + np.zeros_like(x)
    if target.is_floating_point():
        counted, onehot = np.ones_like(x[:, :1], bool), np.zeros_like(x, bool)
        spread, shares = spread + weight * (1 - smoothing) * widen(target), counted
    else:
        labels = target.unsqueeze(1).cpu().numpy()
        counted, onehot = labels != ignore_index, labels == np.arange(classes).reshape(along)
        shares = (weight * onehot * counted).sum(1, keepdims=True)
    hard = (1 - smoothing) * (weight * onehot).sum(1, keepdims=True)
    x = np.where(counted, x, 0)
    if softcap:
        inner = np.clip(x / softcap, -1e4, 1e4)
        capped, slope, curvature = oracle.curves(BY_NAME["tanh"], inner)
        x, drift = softcap * capped, 4 * softcap * (abs(capped) + abs(inner * slope))

    rows = Rows(x, 1)
    p, mass = rows.p, spread + hard * onehot
    logsumexp, reach = rows.peak + rows.log_sum, abs(rows.peak) + rows.log_sum + rows.H
    loss = rows.sum(_product(mass, -rows.log_p))
    loss_slack = 16 * (loss + rows.sum(mass) * rows.H + _product(z_loss, 2 * reach**2))
    loss = loss + _product(z_loss, logsumexp**2)
    miss = np.where(onehot, np.expm1(rows.log_p), p)
    gradient = hard * miss + (rows.sum(spread) + 2 * z_loss * logsumexp) * p - spread
    factor = rows.sum(spread) + 2 * z_loss * reach
    slack = _product(hard * abs(miss), 1 + rows.d) + hard * p * rows.H
    slack = 16 * (slack + factor * (rows.K + p * rows.H) + spread)
    if softcap:
        loss_slack = loss_slack + rows.sum(abs(gradient) * drift)
        slack = slack + (hard + factor + 2 * z_loss) * p * (drift + rows.sum(p * drift))
        slack = slack * slope + 8 * abs(gradient) * (slope + abs(inner * curvature))
        gradient = gradient * slope

    g = np.ones(()) if upstream is None else widen(upstream)
    loss = Exact(*(np.where(counted, part, 0)[:, 0] for part in (loss, loss_slack)))
    if reduction != "none":
        share = 1 / x.dtype.type(shares.sum()) if reduction == "mean" else 1
        loss, g = Exact(loss.value.sum(), loss.slack.sum()).times(share), g * share
    g = np.expand_dims(g, 1) if np.ndim(g) else g
    return loss, Exact(*(np.where(counted, part, 0) for part in Exact(gradient, slack).times(g)))
