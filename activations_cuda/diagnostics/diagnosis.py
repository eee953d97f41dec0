"""The thresholds at which a layer's statistics are reported as a problem, and the remedies."""

from collections.abc import Sequence

from .statistics import LayerHealth, LayerStatistics

REMEDIES = {
    "non-finite": "infinities or NaNs reach these layers. Look just before the first one, lower "
    "the learning rate, and prefer bfloat16 to float16. In a custom activation, clamp the argument "
    "of exp.",
    "dead": "most units pass no gradient, so cannot recover. Lower the learning rate or warm it "
    "up, or use leaky_relu or elu.",
    "saturated": "most inputs lie where the activation is flat. Normalise them, start from "
    "smaller weights, or lower the learning rate.",
    "vanishing": "these layers get under 1/10,000 of a later layer's gradient. Mend any later "
    "trouble first; then use relu, gelu or silu with He initialisation, or add normalisation or "
    "residual connections.",
}

#: With fewer examples, a unit that is not dead may have had a zero derivative for all.
_MIN_EXAMPLE_COUNT = 64
_VANISHING_RATIO = 1e-4


def _is_saturating(statistics: LayerStatistics) -> bool:
    """Whether it is flat in both tails and only there. A healthy rectifier is mostly flat."""
    return statistics.flat_regions.tolist() == [True, False, False, True]


def _classify_layer(layer: LayerHealth, saturation_limit: float, later_norm: float) -> str | None:
    # Loss scaling overflows a gradient now and then by design.
    if layer.nonfinite > 0 or layer.nonfinite_gradients > 0.5:
        return "non-finite"
    if layer.examples >= _MIN_EXAMPLE_COUNT:
        if layer.dead_lately > 0.5:
            return "dead"
        if layer.saturated > saturation_limit:
            return "saturated"
    if layer.gradient_norm is not None and layer.gradient_norm < _VANISHING_RATIO * later_norm:
        return "vanishing"
    return None


def diagnose(layer_statistics: Sequence[LayerStatistics]) -> list[LayerHealth]:
    """Reads statistics that are in order of depth, and sets each layer's `trouble`."""
    layers: list[LayerHealth] = []
    later_norm = 0.0
    for statistics in reversed(layer_statistics):
        layer = statistics.read()
        saturation_limit = 0.5 if _is_saturating(statistics) else 0.995
        # An output saturates whenever the model is confident.
        if statistics.trailing and not layers:
            saturation_limit = 1.0
        layers.append(layer._replace(trouble=_classify_layer(layer, saturation_limit, later_norm)))
        later_norm = max(later_norm, layer.gradient_norm or 0.0)
    return layers[::-1]
