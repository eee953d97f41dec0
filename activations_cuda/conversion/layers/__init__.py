"""Recognised activation layers and RMS norms as one kernel, in training and in inference."""

from ..migration import migrate_forward
from .plans import create_plan, describe_plan, has_settings, run_plan, should_use_kernel

__all__ = ["create_plan", "describe_plan", "has_settings", "run_plan", "should_use_kernel"]

# The names of a converted layer's `forward` in pickles of format 1.
ActivationForward = LayerForward = migrate_forward
