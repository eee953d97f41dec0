"""Pictures of activations, and the health of those in a model."""

from .health import Health
from .monitoring import monitor
from .plotting import plot
from .statistics import LayerHealth

__all__ = ["Health", "LayerHealth", "monitor", "plot"]
