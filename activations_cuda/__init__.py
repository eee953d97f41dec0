"""Accurate, fast and frugal activations, softmax and cross-entropy for PyTorch."""

from . import functional, nn
from .conversion import convert, revert
from .diagnostics import monitor, plot
from .dispatch.backends import backend_for, use_backend
from .nn import *  # noqa: F403
from .options import TokenStats

__all__ = [
    "TokenStats",
    "backend_for",
    "convert",
    "functional",
    "monitor",
    "nn",
    "plot",
    "revert",
    "use_backend",
]
__all__ += nn.__all__
