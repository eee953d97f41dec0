"""Selects the backend and the mode of each call, and derives from each `Operation` what runs it.

docs/architecture.md has the table of modes and routes.
"""

from .eager import call_cached
from .operation import Backend, Operation
from .registry import kernel, kernels

__all__ = ["Backend", "Operation", "call_cached", "kernel", "kernels"]
