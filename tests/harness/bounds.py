"""Exact results, and the error that the contract allows around them."""

from typing import NamedTuple

import numpy as np
import torch


def widen(x):
    """A tensor as an array, in a type with at least 11 more bits than its kernels use."""
    array = x.detach().cpu().double().numpy()
    return array.astype(np.longdouble) if x.dtype == torch.float64 else array


def eps_and_floor(dtype):
    """The unit of the bounds, and their constant term."""
    return (2.0**-52, 1e-300) if dtype == torch.float64 else (2.0**-23, 1e-35)


class Exact(NamedTuple):
    value: np.ndarray
    #: The error allowed, in units of the compute type's `eps`.
    slack: np.ndarray

    def times(self, factor):
        """Bounds scale with any other factor."""
        with np.errstate(all="ignore"):
            return Exact(self.value * factor, self.slack * abs(factor))


def _last_place(value, dtype):
    info = torch.finfo(dtype)
    return np.ldexp(info.eps / 2, np.frexp(np.clip(abs(value), info.tiny, info.max))[1])


@np.errstate(all="ignore")
def assert_within(actual, exact, what="result", at=None, computed=None):
    """`actual` keeps the contract's bound. It was `computed` in its own compute type by default.

    `at` is the input, for the message.
    """
    eps, floor = eps_and_floor(computed or actual.dtype)[0], eps_and_floor(actual.dtype)[1]
    actual_values, value = widen(actual), np.asarray(exact.value)
    assert actual_values.shape == value.shape, (
        f"{what} has shape {actual_values.shape}, not {value.shape}"
    )
    allowed = floor + eps * np.broadcast_to(exact.slack, value.shape)
    if torch.finfo(actual.dtype).eps > eps:
        allowed = allowed + _last_place(value, actual.dtype)
    good = (
        (np.isfinite(value) & (abs(actual_values - value) <= allowed))
        | (actual_values == value)
        | (np.isnan(actual_values) & np.isnan(value))
        | (
            np.isinf(actual_values)
            & (np.sign(actual_values) * value + allowed > torch.finfo(actual.dtype).max)
        )
    )
    if not good.all():
        excess = np.nan_to_num(abs(actual_values - value) / allowed, nan=np.inf, posinf=np.inf)
        index = np.unravel_index(np.where(good, -1, excess).argmax(), good.shape)
        where = f"index {tuple(map(int, index))}"
        where += "" if at is None else f", input {at[index].item()!r}"
        raise AssertionError(
            f"{what}: {(~good).sum()} of {good.size} are out of bounds. The worst, at {where}, is "
            f"{actual_values[index]} for {value[index]}: {excess[index]:.3g} times the bound"
        )
